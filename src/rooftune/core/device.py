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


@triton.jit
def sum_parts(
    total: tl.tensor,
    slots: tl.tensor,
    pitch: tl.constexpr,
    mine: tl.tensor,
    parts: tl.tensor,
    counter: tl.tensor,
    staggered: tl.tensor,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """Hand in one part of a tile. The last to do so gets the sum, and True.

    `slots` points to the first part's elements. Nobody waits, so no order of scheduling can deadlock. The parts are
    added in their own order whoever comes last, so the bits never vary. Where they are `staggered`, the first is often
    finished last, and then need not leave its registers. AT_ONCE parts are loaded before any is waited for.
    """
    last = False
    if staggered & (mine == 0):
        last = tl.atomic_add(counter, 0, sem="acquire") == parts - 1
    if not last:
        tl.store(slots + mine * pitch, total)
        tl.debug_barrier()
        last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
        if last and mine != 0:
            total = tl.load(slots)
    if last:
        tl.store(counter, 0)
        for part in range(1, parts, AT_ONCE):
            total += tl.load(slots + part * pitch)
            for more in tl.static_range(1, AT_ONCE):
                total += tl.load(slots + (part + more) * pitch, part + more < parts, 0.0)
    return total, last
