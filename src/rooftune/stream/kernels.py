"""The streaming kernels. Each reads and writes every element once."""

import triton
import triton.language as tl

from rooftune.core.device import await_previous_kernel, offset_of


@triton.jit
def _load(view: tl.tuple, sizes: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Elements of a (pointer, strides) view, in the type that arithmetic is done in."""
    pointers = view[0] + offset_of(index, sizes, view[1])
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)
    return values.to(tl.float64 if values.dtype == tl.float64 else tl.float32)


@triton.jit
def _apply(
    out: tl.tuple,
    x: tl.tuple,
    y: tl.tuple,
    scalar: tl.tensor,
    sizes: tl.tuple,
    index: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    if KIND == "copy":  # not through `_load`: a copy keeps every bit, a NaN's payload too
        result = tl.load(x[0] + offset_of(index, sizes, x[1]), mask)
    else:
        result = _load(x, sizes, index, mask)
        s = tl.full((), scalar, result.dtype)
        if KIND == "mul":
            result *= s
        elif KIND == "add":
            result += _load(y, sizes, index, mask)
        else:
            result += s * _load(y, sizes, index, mask)
        if KIND == "nstream":
            result += _load(out, sizes, index, mask)
    tl.store(out[0] + offset_of(index, sizes, out[1]), result, mask)


@triton.jit
def elementwise(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    scalar: tl.float64,
    count: tl.tensor,
    sizes: tl.tuple,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    y_strides: tl.tuple,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = x, s·x, x + y, x + s·y or out + x + s·y."""
    first = tl.program_id(0).to(tl.int64 if WIDE else tl.int32) * BLOCK
    index = first + tl.arange(0, BLOCK)
    await_previous_kernel(OVERLAP)
    # A mask would forbid 16-byte accesses unless the count were a multiple of 16, so only the last block has one.
    if first + BLOCK <= count:
        _apply((out, out_strides), (x, x_strides), (y, y_strides), scalar, sizes, index, None, KIND)
    else:
        _apply((out, out_strides), (x, x_strides), (y, y_strides), scalar, sizes, index, index < count, KIND)


@triton.jit
def dot(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    arrived: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    y_strides: tl.tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program sums its share. The last to finish adds the shares in a fixed order, so the bits never vary."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    lane = tl.arange(0, BLOCK)
    left, right = (x, x_strides), (y, y_strides)
    lanes = tl.zeros((BLOCK,), out.dtype.element_ty)
    whole = count // BLOCK
    await_previous_kernel(OVERLAP)
    for block in range(program, whole, programs):
        index = tl.cast(block, tl.int64 if WIDE else tl.int32) * BLOCK + lane
        lanes += _load(left, sizes, index, None) * _load(right, sizes, index, None)
    if program == programs - 1:
        rest = tl.cast(whole, tl.int64 if WIDE else tl.int32) * BLOCK + lane
        lanes += _load(left, sizes, rest, rest < count) * _load(right, sizes, rest, rest < count)
    share = tl.sum(lanes.to(tl.float64))
    if programs == 1:
        tl.store(out, share)
    else:
        tl.store(partials + program, share)
        tl.debug_barrier()
        if tl.atomic_add(arrived, 1, sem="acq_rel") == programs - 1:
            shares = tl.zeros((1024,), tl.float64)
            for first in range(0, programs, 1024):
                slot = first + tl.arange(0, 1024)
                shares += tl.load(partials + slot, slot < programs, 0.0, cache_modifier=".cg")
            tl.store(out, tl.sum(shares))
            tl.store(arrived, 0)
