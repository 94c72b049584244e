"""Device functions that the NUFFT's kernels share, in Triton and Gluon alike."""

import triton
import triton.language as tl

from rooftune.core.device import polynomial


@triton.jit
def window(t: tl.tensor, WINDOW: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """SCALE times the window at `t` cells from its centre. WINDOW holds the width, then the coefficients."""
    u = 1.0 - (t * (4.0 / (WINDOW[0] * WINDOW[0]))) * t
    u = tl.maximum(u, 0.0) if t.dtype == tl.float32 else tl.where(u > 0.0, u, 0.0)
    return polynomial(u, WINDOW, 1, SCALE) * u


@triton.jit
def wrapped(cell: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A cell below twice the size, folded into the grid."""
    return tl.where(cell >= size, cell - size, cell)


@triton.jit
def quantised(value: tl.tensor, rounder: tl.tensor) -> tl.tensor:
    """The nearest multiple of the last bit of a much larger number."""
    return (value + rounder) - rounder


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def range_scale(peak: tl.tensor, DOWN: tl.constexpr) -> tl.tensor:
    """What brings float64 data into float32's range, or back. `peak` is the largest value's exponent bits."""
    exponent = tl.minimum(tl.maximum(peak, 1), 2045) - 1023
    return power_of_two(-exponent if DOWN else exponent)
