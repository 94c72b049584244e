"""What happens to a tile between its last product and its store, in Triton and Gluon alike."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from rooftune.core import toolchain
from rooftune.core.device import polynomial
from rooftune.gemm.blocks import along, block

PLAIN = tl.constexpr((1, "neither"))
DENSE = tl.constexpr((1, "rows"))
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
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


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
def summed(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tuple,
    bias: tl.tuple,
    factors: tl.tuple,
    OUT: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """alpha·total + bias + beta·out. EPILOGUE says whether alpha and beta count, and how the bias varies."""
    if EPILOGUE[0]:
        total *= tl.cast(factors[0], total.dtype) if not _INTERPRETING else factors[0]
    if EPILOGUE[2] == "by column" or EPILOGUE[2] == "dense row":
        # With a known stride of 1, a lane's 64 loads share one address. Without, each has 64-bit arithmetic of its own.
        offsets, inside = along(bias, columns, 1, DENSE if EPILOGUE[2] == "dense row" else PLAIN)
        total += tl.load(bias[0] + offsets, inside, 0.0).to(total.dtype)[None, :]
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
