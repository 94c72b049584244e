"""What happens to a tile between its last product and its store, in Triton and Gluon alike."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from rooftune.core import toolchain
from rooftune.core.device import polynomial
from rooftune.gemm.blocks import along, block

PLAIN = tl.constexpr((1, "neither"))
_INTERPRETING = tl.constexpr(toolchain.INTERPRETING)
_TAIL = tl.constexpr(
    (
        -1.0,
        -1.15110612,
        -0.459197283,
        -0.0525400005,
        0.00714297034,
        -2.10896556e-4,
        -1.49880274e-4,
        3.04847235e-5,
        -1.98304747e-6,
    )
)
"""A minimax fit on [0, 6.5], weighted by the tail itself. It falls for ever beyond."""


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.0, 0.0, x)  # unlike a maximum, this keeps NaN


@triton.jit
def _logistic(x: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^x) in three instructions. A division would spend as many again on results below 2^-126."""
    if _INTERPRETING:
        return 1.0 / (1.0 + tl.exp2(x))
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [1.0 + tl.exp2(x)], tl.float32, True, 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x)) if x.dtype == tl.float64 else _logistic(x * -1.4426950408889634)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2.0 * sigmoid(2.0 * x) - 1.0 if _INTERPRETING else libdevice.tanh(x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """In float32, the normal distribution's tail is 2 to the power of a fitted polynomial: to 2e-8, with no branch."""
    if x.dtype == tl.float64:
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    else:
        tail = tl.exp2(polynomial(tl.abs(x), _TAIL.value if _INTERPRETING else _TAIL, 0, 1.0))
        return x * tl.where(x > 0.0, 1.0 - tail, tail)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def row_of(bias: tl.tuple, columns: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    """A bias that varies by column only, at these columns. For any other, something of the same shape."""
    if EPILOGUE[2] == "by column":
        offsets, inside = along(bias, columns, 1, PLAIN)
        return tl.load(bias[0] + offsets, inside, 0.0)
    else:
        return columns


@triton.jit
def summed(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tuple,
    biases: tl.tuple,
    factors: tl.tuple,
    OUT: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """alpha·total + bias + beta·out. EPILOGUE says whether alpha and beta count, and how the bias varies.

    `biases` holds the bias as a matrix, and what `row_of` gave for it.
    """
    bias, bias_row = biases
    if EPILOGUE[0]:
        total *= tl.cast(factors[0], total.dtype) if not _INTERPRETING else factors[0]
    if EPILOGUE[2] == "by column":
        total += bias_row.to(total.dtype)[None, :]
    elif EPILOGUE[2] == "by row":
        offsets, inside = along(bias, rows, 0, PLAIN)
        total += tl.load(bias[0] + offsets, inside, 0.0).to(total.dtype)[:, None]
    elif EPILOGUE[2] == "by element":
        pointers, within = block(bias, rows, columns, PLAIN)
        total += tl.load(pointers, within, 0.0).to(total.dtype)
    if EPILOGUE[1]:
        old, present = block(out, rows, columns, OUT)
        total += tl.load(old, present, 0.0).to(total.dtype) * (
            tl.cast(factors[1], total.dtype) if not _INTERPRETING else factors[1]
        )
    return total


@triton.jit
def activated(total: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION is not None:
        total = ACTIVATION(total)
    return total
