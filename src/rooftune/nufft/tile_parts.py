"""What the two tile kernels share: addressing a tile, reading records, and handing the window to the lanes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftune.nufft.device import window, wrapped
from rooftune.nufft.halves import pieces

LIFT = gl.constexpr(128.0)
"""The window's scale in float16: a product of two values still fits, and low pieces do not underflow."""

UNSPECIALISED = ["job_count", "transforms", "stride", "cells", "nz", "ny", "nx", "side_count"]


@gluon.jit
def tile_offsets(
    bin: gl.tensor, sizes: gl.tuple, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, WIDE: gl.constexpr
) -> gl.tensor:
    """Where the cells [x, zy] of a bin's tile lie in the grid. SHAPE holds DIM, the tile's sides, and the bin's."""
    nz, ny, nx = sizes
    Y: gl.constexpr = SHAPE[2]
    bins_x = gl.cdiv(nx, SHAPE[6])
    x = wrapped(bin % bins_x * SHAPE[6] + gl.arange(0, SHAPE[3], gl.SliceLayout(1, LAYOUT)), nx)
    zy = gl.arange(0, SHAPE[1] * Y, gl.SliceLayout(0, LAYOUT))
    row = zy * 0
    if SHAPE[0] == 2:
        row = wrapped(bin // bins_x * SHAPE[5] + zy, ny)
    if SHAPE[0] == 3:
        bins_y = gl.cdiv(ny, SHAPE[5])
        row = wrapped(bin // bins_x // bins_y * SHAPE[4] + zy // Y, nz) * ny
        row += wrapped(bin // bins_x % bins_y * SHAPE[5] + zy % Y, ny)
    return (row.to(gl.int64 if WIDE else gl.int32) * nx)[None, :] + x[:, None]


@gluon.jit
def for_both_parts(x: gl.tensor) -> gl.tensor:
    """`x` with a last axis of 1, to go with the real and imaginary parts of values in the same layout."""
    AXIS: gl.constexpr = len(x.shape)
    return gl.expand_dims(gl.convert_layout(x, gl.SliceLayout(AXIS, gl.join(x, x).type.layout)), AXIS)


@gluon.jit
def with_parts(offsets: gl.tensor) -> gl.tensor:
    """Offsets of complex numbers as offsets of their two parts, which one instruction then moves."""
    doubled = 2 * for_both_parts(offsets)
    LAYOUT: gl.constexpr = doubled.type.layout
    if len(offsets.shape) == 1:
        return doubled + gl.arange(0, 2, gl.SliceLayout(0, LAYOUT))[None, :]
    elif len(offsets.shape) == 2:
        return doubled + gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    else:
        parts = gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))))
        return doubled + parts[None, None, None, :]


@gluon.jit
def read_records(records: gl.tensor, place: gl.tensor, end: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    """Some points' coordinates, the last axis first, and their indices. Past the end, the last point repeats."""
    records += gl.minimum(place, end - 1).to(gl.int64) * (DIM + 1)
    coordinates: gl.tuple = ()
    for axis in gl.static_range(DIM):
        coordinates += (gl.load(records + (DIM - 1 - axis)),)
    return coordinates, gl.load((records + DIM).to(gl.pointer_type(gl.int32)))


@gluon.jit
def poison_of(coordinates: gl.tuple) -> gl.tensor:
    """Zero, or NaN for a point that has a NaN coordinate. The window alone would drop such a point."""
    total = coordinates[0]
    for axis in gl.static_range(1, len(coordinates)):
        total += coordinates[axis]
    return total * 0.0


@gluon.jit
def publish(values: gl.tuple) -> gl.tuple:
    """Put [n, p] tensors in shared memory, for every lane to read in its own layout."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    buffers: gl.tuple = ()
    for i in gl.static_range(len(values)):
        buffers += (gl.allocate_shared_memory(values[i].dtype, values[i].shape, LAYOUT, values[i]),)
    return buffers


@gluon.jit
def read(buffers: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    values: gl.tuple = ()
    for i in gl.static_range(len(buffers)):
        values += (buffers[i].load(LAYOUT),)
    return values


@gluon.jit
def evaluate(coordinate: gl.tensor, SIDE: gl.constexpr, WINDOW: gl.constexpr, PRECISION: gl.constexpr) -> gl.tuple:
    """The window [cell, p] along one side of the tile, for coordinates [1, p]: in pieces, or whole for None."""
    SCALE: gl.constexpr = 1.0 if PRECISION is None or PRECISION == "float64" else LIFT
    cell = gl.arange(0, SIDE, gl.SliceLayout(1, coordinate.type.layout))
    if SIDE == 16 and WINDOW[0] <= 8:
        # Of two cells eight apart, at most one is inside the window. A lane holds both, and evaluates it once.
        upper = (cell % 8).to(coordinate.dtype)[:, None]
        lower = coordinate < upper - 4.0
        values = window(coordinate - gl.where(lower, upper - 8.0, upper), WINDOW, SCALE)
        values = gl.where(lower == (cell < 8)[:, None], values, 0.0)
    else:
        values = window(coordinate - (cell - SIDE // 2).to(coordinate.dtype)[:, None], WINDOW, SCALE)
    if PRECISION is None:
        return (values,)
    else:
        return pieces(values, PRECISION)


@gluon.jit
def stage(coordinate: gl.tensor, SIDE: gl.constexpr, WINDOW: gl.constexpr, PRECISION: gl.constexpr) -> gl.tuple:
    """A lone warp publishes coordinates, and evaluates each value where it is used. Several share the work."""
    if gl.num_warps() == 1:
        return publish((coordinate[None, :],))
    else:
        return publish(evaluate(coordinate[None, :], SIDE, WINDOW, PRECISION))


@gluon.jit
def staged(
    buffers: gl.tuple, SIDE: gl.constexpr, WINDOW: gl.constexpr, PRECISION: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The window that `stage` prepared, in this layout."""
    if gl.num_warps() == 1:
        return evaluate(buffers[0].load(LAYOUT), SIDE, WINDOW, PRECISION)
    else:
        return read(buffers, LAYOUT)


@gluon.jit
def transposed(values: gl.tuple, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Pieces whose last axis is the points, as an operand of this shape. No value moves between lanes."""
    operand: gl.tuple = ()
    for i in gl.static_range(len(values)):
        operand += (gl.convert_layout(values[i].reshape(SHAPE[1], SHAPE[0]).permute(1, 0), LAYOUT),)
    return operand
