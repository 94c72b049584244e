"""Matrix products in a working precision, for Gluon kernels.

A number goes to the tensor cores as a tuple of pieces. float64 and float16 have one. float32 has two, a high and
a low float16, and takes three products. float16's range is small, so values are first scaled by a power of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from rooftune.core.float64_cores import multiply_add


@gluon.jit
def pieces(x: gl.tensor, PRECISION: gl.constexpr) -> gl.tuple:
    if PRECISION == "float64":
        return (x,)
    elif PRECISION == "float16":
        return (gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, True, 2),)
    else:  # written with casts, the high pieces are converted one by one and packed again at each use
        return gl.inline_asm_elementwise(
            """{ .reg .b32 high; .reg .f16 h<2>; .reg .f32 f<2>;
            cvt.rn.f16x2.f32 high, $3, $2; mov.b32 {h0, h1}, high; cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1;
            sub.f32 f0, $2, f0; sub.f32 f1, $3, f1; cvt.rn.f16x2.f32 $1, f1, f0; mov.b32 $0, high; }""",
            "=r,=r,r,r",
            [x],
            (gl.float16, gl.float16),
            True,
            2,
        )


@gluon.jit
def multiply(x: gl.tuple, y: gl.tuple) -> gl.tuple:
    """The pieces of x·y, element by element. float16 goes two to an instruction."""
    if x[0].dtype == gl.float64:
        return (x[0] * y[0],)
    elif len(x) == 1:
        return (gl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [x[0], y[0]], gl.float16, True, 2),)
    else:
        # The first fused multiply-add finds exactly what rounding took from the high product.
        return gl.inline_asm_elementwise(
            """{ .reg .b32 high, low;
            mul.rn.f16x2 high, $2, $4; neg.f16x2 low, high; fma.rn.f16x2 low, $2, $4, low;
            fma.rn.f16x2 low, $2, $5, low; fma.rn.f16x2 $1, $3, $4, low; mov.b32 $0, high; }""",
            "=r,=r,r,r,r,r",
            [x[0], x[1], y[0], y[1]],
            (gl.float16, gl.float16),
            True,
            2,
        )


@gluon.jit
def matmul(a: gl.tuple, b: gl.tuple, total: gl.tensor) -> gl.tensor:
    """`total` plus a·b. The small products go first, since the tensor cores round toward zero."""
    if len(a) == 2:
        total = mma_v2(a[0], b[1], mma_v2(a[1], b[0], total))
    return multiply_add(a[0], b[0], total) if total.dtype == gl.float64 else mma_v2(a[0], b[0], total)


@gluon.jit
def magnitude(x: gl.tensor) -> gl.tensor:
    """Integers that order float32 values by size. A warp finds their largest in one instruction."""
    return x.to(gl.int32, bitcast=True) & 0x7FFFFFFF


@gluon.jit
def normalising(largest: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    """The power of two that brings the value of this magnitude just below 2^BITS, and its inverse."""
    exponent = gl.minimum(gl.maximum(largest >> 23, BITS), 254)
    return ((253 + BITS - exponent) << 23).to(gl.float32, bitcast=True), ((exponent + 1 - BITS) << 23).to(
        gl.float32, bitcast=True
    )
