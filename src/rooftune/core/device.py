"""Device functions that kernels of several ops share."""

import triton
import triton.language as tl


@triton.jit
def offset_of(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where the element with this C-order index lies in a strided view."""
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % sizes[axis] * strides[axis]
        index //= sizes[axis]
    return offset + index * strides[0]


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call before the first access to global memory, in a kernel launched with `launch_pdl=OVERLAP`.

    Such a kernel starts while the one before it drains, which hides the launch and the set-up.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;",
            "=r",
            [],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def polynomial(v: tl.tensor, COEFFICIENTS: tl.constexpr, FIRST: tl.constexpr, SCALE: tl.constexpr) -> tl.tensor:
    """SCALE times a polynomial of at least two terms, whose coefficients start at index FIRST with the lowest power."""
    LAST: tl.constexpr = len(COEFFICIENTS) - 1
    value = v * (COEFFICIENTS[LAST] * SCALE) + COEFFICIENTS[LAST - 1] * SCALE
    for power in tl.static_range(LAST - 2, FIRST - 1, -1):
        value = value * v + COEFFICIENTS[power] * SCALE
    return value
