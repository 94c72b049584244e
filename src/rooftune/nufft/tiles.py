"""Spreading and interpolation as matrix products on the tensor cores.

A job is some points of one bin, whose stencils all lie in one small tile of the grid. The window is separable,
so with `kx`, `ky` and `kz` its values along each axis and `c` the strengths,

    spreading is      tile[x, zy] += (kx · c)[x, p] @ (kz ⊗ ky)[p, zy]
    interpolation is  c[p] = Σ (kx[p, x] @ tile[x, zy]) · (kz ⊗ ky)[p, zy]

The tile stays in registers for the whole job. Several transforms share one evaluation of the window.
In 2D the tile has one plane. In 1D it has one row too, repeated to the instruction's eight columns.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftune.core import toolchain
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.nufft.device import range_scale, window, wrapped
from rooftune.nufft.halves import magnitude, matmul, multiply, normalising, pieces
from rooftune.nufft.sorting import Arrangement
from rooftune.nufft.space import tile_warps, tile_words

_LIFT = gl.constexpr(128.0)
"""The window's scale in float16: a product of two values still fits, and low pieces do not underflow."""

_UNSPECIALISED = ["job_count", "transforms", "stride", "cells", "side_count", "nz", "ny", "nx"]


@gluon.jit
def _offsets(
    bin: gl.tensor,
    sizes: gl.tuple,
    SHAPE: gl.constexpr,
    LAYOUT: gl.constexpr,
    WIDE: gl.constexpr,
    CELLS: gl.constexpr = 1,
) -> gl.tensor:
    """Where the cells [x, zy] of a bin's tile lie in the grid. SHAPE holds DIM, the tile's sides, and the bin's."""
    nz, ny, nx = sizes
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    bins_x = gl.cdiv(nx, SHAPE[6])
    x = wrapped(bin % bins_x * SHAPE[6] + CELLS * gl.arange(0, X // CELLS, gl.SliceLayout(1, LAYOUT)), nx)
    zy = gl.arange(0, Z * Y, gl.SliceLayout(0, LAYOUT))
    row = zy * 0
    if SHAPE[0] == 2:
        row = wrapped(bin // bins_x * SHAPE[5] + zy, ny)
    if SHAPE[0] == 3:
        bins_y = gl.cdiv(ny, SHAPE[5])
        row = wrapped(bin // bins_x // bins_y * SHAPE[4] + zy // Y, nz) * ny
        row += wrapped(bin // bins_x % bins_y * SHAPE[5] + zy % Y, ny)
    return (row.to(gl.int64 if WIDE else gl.int32) * nx)[None, :] + x[:, None]


@gluon.jit
def _for_both_parts(x: gl.tensor) -> gl.tensor:
    """`x` with a last axis of 1, to go with the real and imaginary parts of values in the same layout."""
    AXIS: gl.constexpr = len(x.shape)
    return gl.expand_dims(gl.convert_layout(x, gl.SliceLayout(AXIS, gl.join(x, x).type.layout)), AXIS)


@gluon.jit
def _with_parts(offsets: gl.tensor) -> gl.tensor:
    """Offsets of complex numbers as offsets of their two parts, which one instruction then moves."""
    doubled = 2 * _for_both_parts(offsets)
    if len(offsets.shape) == 1:
        return doubled + gl.arange(0, 2, gl.SliceLayout(0, doubled.type.layout))[None, :]
    else:
        return doubled + gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, doubled.type.layout)))[None, None, :]


@gluon.jit
def _records(records: gl.tensor, place: gl.tensor, end: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    """The coordinates of some points, the last axis first, and their indices. Past the end, the last point repeats."""
    records += gl.minimum(place, end - 1).to(gl.int64) * (DIM + 1)
    coordinates = ()
    for axis in gl.static_range(DIM):
        coordinates += (gl.load(records + (DIM - 1 - axis)),)
    return coordinates, gl.load((records + DIM).to(gl.pointer_type(gl.int32)))


@gluon.jit
def _poison(coordinates: gl.tuple) -> gl.tensor:
    """Zero, or NaN for a point that has a NaN coordinate. The window alone would drop such a point."""
    total = coordinates[0]
    for axis in gl.static_range(1, len(coordinates)):
        total += coordinates[axis]
    return total * 0.0


@gluon.jit
def _publish(values: gl.tuple) -> gl.tuple:
    """Put [n, p] tensors in shared memory, for every lane to read in its own layout."""
    buffers = ()
    for i in gl.static_range(len(values)):
        value = values[i]
        buffers += (
            gl.allocate_shared_memory(value.dtype, value.shape, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), value),
        )
    return buffers


@gluon.jit
def _read(buffers: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    values = ()
    for i in gl.static_range(len(buffers)):
        values += (buffers[i].load(LAYOUT),)
    return values


@gluon.jit
def _evaluate(
    coordinate: gl.tensor,
    SIDE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    PAIRED: gl.constexpr = False,
) -> gl.tuple:
    """The pieces of the window [cell, p] along one side of the tile, for coordinates [1, p].

    With no precision it comes whole. PAIRED takes the cells in the order 0, 2, … 14, 1, 3, … 15 (see `_add_pairs`).
    """
    SCALE: gl.constexpr = 1.0 if PRECISION is None or PRECISION == "float64" else _LIFT
    cell = gl.arange(0, SIDE, gl.SliceLayout(1, coordinate.type.layout))
    if PAIRED:
        cell = cell // 16 * 16 + cell % 8 * 2 + cell // 8 % 2
    if SIDE == 16 and WINDOW[0] <= 8 and not PAIRED:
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
def _stage(
    coordinate: gl.tensor,
    SIDE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    PAIRED: gl.constexpr = False,
) -> gl.tuple:
    """A lone warp publishes coordinates, and evaluates each value where it is used. Several share the work."""
    if gl.num_warps() == 1:
        return _publish((coordinate[None, :],))
    else:
        return _publish(_evaluate(coordinate[None, :], SIDE, WINDOW, PRECISION, PAIRED))


@gluon.jit
def _staged(
    buffers: gl.tuple,
    SIDE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    LAYOUT: gl.constexpr,
    PAIRED: gl.constexpr = False,
) -> gl.tuple:
    if gl.num_warps() == 1:
        return _evaluate(buffers[0].load(LAYOUT), SIDE, WINDOW, PRECISION, PAIRED)
    else:
        return _read(buffers, LAYOUT)


@gluon.jit
def _add_pairs(
    grid: gl.tensor,
    bin: gl.tensor,
    sizes: gl.tuple,
    real: gl.tensor,
    imaginary: gl.tensor,
    SHAPE: gl.constexpr,
    WIDE: gl.constexpr,
) -> None:
    """Add a tile whose rows g and g + 8, which one lane holds, are neighbouring cells: 16 bytes to an atomic."""
    X: gl.constexpr = real.shape[0]
    ZY: gl.constexpr = real.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2, 4], [8, 4, 1], [1, gl.num_warps(), 1], [2, 1, 0])
    tile = gl.join(real, imaginary).reshape(X // 16, 2, 8, ZY, 2).permute(0, 2, 3, 1, 4).reshape(X // 2, ZY, 4)
    tile = gl.convert_layout(tile, LAYOUT)
    offsets = gl.multiple_of(2 * _offsets(bin, sizes, SHAPE, gl.SliceLayout(2, LAYOUT), WIDE, 2), [4, 4])
    where = offsets[:, :, None] + gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    gl.atomic_add(
        gl.multiple_of(grid + where, [16, 16, 16]), tile, _first_column(tile) if SHAPE[0] == 1 else None, sem="relaxed"
    )


@gluon.jit
def _expanded(values: gl.tuple, AXIS: gl.constexpr) -> gl.tuple:
    expanded = ()
    for i in gl.static_range(len(values)):
        expanded += (gl.expand_dims(values[i], AXIS),)
    return expanded


@gluon.jit
def _transposed(values: gl.tuple, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Pieces whose last axis is the points, as an operand of this shape. No value moves between lanes."""
    operand = ()
    for i in gl.static_range(len(values)):
        operand += (gl.convert_layout(values[i].reshape(SHAPE[1], SHAPE[0]).permute(1, 0), LAYOUT),)
    return operand


@gluon.jit
def _strengths(
    values: gl.tensor, index: gl.tensor, wanted: gl.tensor, left: gl.tensor, stride: gl.tensor, PASS: gl.constexpr
) -> gl.tuple:
    """Some points' strengths [p, part] in each transform of this pass, of which `left` may be fewer than PASS."""
    found = ()
    for t in gl.static_range(PASS):
        mask = wanted & (t < left)
        found += (gl.load(values + _with_parts(t * stride + index), _for_both_parts(mask), 0.0),)
    return found


@gluon.jit
def _first_column(tile: gl.tensor) -> gl.tensor:
    column = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(2, tile.type.layout)))
    return gl.broadcast((column == 0)[None, :, None], tile)[0]


@gluon.jit
def _add_tile(target: gl.tensor, offsets: gl.tensor, real: gl.tensor, imaginary: gl.tensor, DIM: gl.constexpr) -> None:
    where, tile = _with_parts(offsets), gl.join(real, imaginary)
    mask = _first_column(tile) if DIM == 1 else None
    gl.atomic_add(target + where, tile.to(target.dtype.element_ty), mask, sem="relaxed")


@gluon.jit
def _add_rows(target: gl.tensor, offsets: gl.tensor, real: gl.tensor, imaginary: gl.tensor, DIM: gl.constexpr) -> None:
    """float64 has no two-part atomic, so neighbouring lanes take the parts, and whole rows go at once."""
    ROWS: gl.constexpr = gl.BlockedLayout([1, 1, 1], [16, 1, 2], [1, gl.num_warps(), 1], [2, 0, 1])
    tile = gl.convert_layout(gl.join(real, imaginary), ROWS)
    wanted = _first_column(tile) if DIM == 1 else None
    part = gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, ROWS)))[None, None, :]
    gl.atomic_add(target + (2 * offsets[:, :, None] + part), tile, wanted, sem="relaxed")


@gluon.jit(do_not_specialize=_UNSPECIALISED)
def spread_tiles(
    grid: gl.tensor,
    values: gl.tensor,
    records: gl.tensor,
    jobs: gl.tensor,
    peaks: gl.tensor,
    sides: gl.tensor,
    job_count: gl.tensor,
    transforms: gl.tensor,
    stride: gl.int64,
    cells: gl.int64,
    side_count: gl.tensor,
    nz: gl.tensor,
    ny: gl.tensor,
    nx: gl.tensor,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    PASS: gl.constexpr,
    STEP: gl.constexpr,
    ROWS: gl.constexpr,
    WIDE: gl.constexpr,
    SIDES: gl.constexpr,
    V4: gl.constexpr,
) -> None:
    DIM: gl.constexpr = SHAPE[0]
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    DOUBLE: gl.constexpr = PRECISION == "float64"
    SCALED: gl.constexpr = not DOUBLE and values.dtype.element_ty == gl.float64
    real: gl.constexpr = records.dtype.element_ty
    PAIRED: gl.constexpr = V4 and not DOUBLE
    TILE: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [ROWS, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, TILE, 1 if DOUBLE else 2)
    B: gl.constexpr = gl.DotOperandLayout(1, TILE, 1 if DOUBLE else 2)
    BY_POINT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // STEP, STEP], [gl.num_warps(), 1], [1, 0])
    PLANES: gl.constexpr = gl.zeros([STEP, Z * Y], real, B).permute(1, 0).reshape(Z, Y, STEP).type.layout

    first = gl.program_id(0) // job_count * PASS
    jobs += 4 * (gl.program_id(0) % job_count).to(gl.int64)
    bin, start, end, side = gl.load(jobs), gl.load(jobs + 1), gl.load(jobs + 2), gl.load(jobs + 3)
    if start >= end:
        return
    values += 2 * first * stride
    lane = gl.arange(0, STEP, gl.SliceLayout(0, BY_POINT))
    totals, ranges = (), ()
    for t in gl.static_range(PASS):
        totals += (gl.zeros([X, Z * Y], real, TILE), gl.zeros([X, Z * Y], real, TILE))
        if SCALED:
            ranges += (range_scale(gl.load(peaks + gl.minimum(first + t, transforms - 1)), True),)

    # Records are fetched two steps ahead, and the strengths that they point to one step ahead.
    coordinates, index = _records(records, start + lane, end, DIM)
    next_coordinates, next_index = _records(records, start + STEP + lane, end, DIM)
    strengths = _strengths(values, index, start + lane < end, transforms - first, stride, PASS)
    for place in range(start, end, STEP):
        along_x = _stage(coordinates[0], X, WINDOW, PRECISION, PAIRED)
        if DIM > 1:
            along_y = _stage(coordinates[1], Y, WINDOW, PRECISION)
        if DIM > 2:
            along_z = _publish(_evaluate(coordinates[2][None, :], Z, WINDOW, PRECISION))
        factors, scales = (), ()
        for t in gl.static_range(PASS):
            strength = strengths[t]
            if SCALED:
                strength *= ranges[t]
            re, im = gl.split(strength.to(real))
            re, im = (
                gl.convert_layout(re, lane.type.layout) + _poison(coordinates),
                gl.convert_layout(im, lane.type.layout),
            )
            if not DOUBLE:
                scale, inverse = normalising(gl.max(gl.maximum(magnitude(re), magnitude(im)), 0), 8)
                re, im = re * scale, im * scale
                scales += (inverse * (1.0 / _LIFT**DIM),)
            factors += (_publish(pieces(re[None, :], PRECISION)), _publish(pieces(im[None, :], PRECISION)))
        coordinates = next_coordinates
        strengths = _strengths(values, next_index, place + STEP + lane < end, transforms - first, stride, PASS)
        next_coordinates, next_index = _records(records, place + 2 * STEP + lane, end, DIM)

        kx = _staged(along_x, X, WINDOW, PRECISION, A, PAIRED)
        if DIM == 1:
            across = (gl.full([STEP, 8], 1.0, kx[0].dtype, B), gl.zeros([STEP, 8], kx[0].dtype, B))[: len(kx)]
        else:
            planes = _expanded(_staged(along_y, Y, WINDOW, PRECISION, gl.SliceLayout(0, PLANES)), 0)
            if DIM > 2:
                planes = multiply(_expanded(_read(along_z, gl.SliceLayout(1, PLANES)), 1), planes)
            across = _transposed(planes, [STEP, Z * Y], B)
        sums = ()
        for i in gl.static_range(2 * PASS):
            weighted = multiply(kx, _read(factors[i], A))
            if DOUBLE:
                sums += (matmul(weighted, across, totals[i]),)
            else:  # each step is added outside the tensor cores, whose rounding would add up to a bias
                sums += (totals[i] + matmul(weighted, across, gl.zeros_like(totals[i])) * scales[i // 2],)
        totals = sums

    ALONG_ROWS: gl.constexpr = gl.SliceLayout(
        2, gl.BlockedLayout([1, 1, 1], [16, 1, 2], [1, gl.num_warps(), 1], [2, 0, 1])
    )
    offsets = _offsets(bin, (nz, ny, nx), SHAPE, ALONG_ROWS if DOUBLE else TILE, WIDE)
    for t in gl.static_range(PASS):
        if first + t < transforms:
            if DOUBLE:
                _add_rows(grid + 2 * (first + t) * cells, offsets, totals[2 * t], totals[2 * t + 1], DIM)
            elif SIDES and side >= 0:
                target = sides + ((first + t) * side_count + side).to(gl.int64) * (2 * X * Z * Y)
                _add_tile(target, _own_offsets(X, Z * Y, TILE), totals[2 * t], totals[2 * t + 1], DIM)
            elif PAIRED:
                _add_pairs(
                    grid + 2 * (first + t) * cells, bin, (nz, ny, nx), totals[2 * t], totals[2 * t + 1], SHAPE, WIDE
                )
            else:
                _add_tile(grid + 2 * (first + t) * cells, offsets, totals[2 * t], totals[2 * t + 1], DIM)


@gluon.jit
def _own_offsets(X: gl.constexpr, ZY: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return (
        gl.arange(0, X, gl.SliceLayout(1, LAYOUT))[:, None] + X * gl.arange(0, ZY, gl.SliceLayout(0, LAYOUT))[None, :]
    )


@gluon.jit(do_not_specialize=_UNSPECIALISED)
def drain_sides(
    grid: gl.tensor,
    sides: gl.tensor,
    crowded_bins: gl.tensor,
    cells: gl.int64,
    side_count: gl.tensor,
    nz: gl.tensor,
    ny: gl.tensor,
    nx: gl.tensor,
    SHAPE: gl.constexpr,
    WIDE: gl.constexpr,
) -> None:
    """Add each crowded bin's float64 side tile to the float32 grid, and leave the side tile zero."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [1, gl.num_warps()], [0, 1])
    X: gl.constexpr = SHAPE[3]
    ZY: gl.constexpr = SHAPE[1] * SHAPE[2]
    bin = gl.load(crowded_bins + gl.program_id(0) % side_count) - 1
    if bin >= 0:
        source = sides + gl.program_id(0).to(gl.int64) * (2 * X * ZY) + _with_parts(_own_offsets(X, ZY, LAYOUT))
        re, im = gl.split(gl.load(source))
        gl.store(source, 0.0)
        offsets = _offsets(bin, (nz, ny, nx), SHAPE, LAYOUT, WIDE)
        target = grid + 2 * (gl.program_id(0) // side_count) * cells
        _add_tile(target, offsets, gl.convert_layout(re, LAYOUT), gl.convert_layout(im, LAYOUT), SHAPE[0])


@gluon.jit(do_not_specialize=_UNSPECIALISED)
def interpolate_tiles(
    grid: gl.tensor,
    values: gl.tensor,
    records: gl.tensor,
    jobs: gl.tensor,
    peaks: gl.tensor,
    sides: gl.tensor,
    job_count: gl.tensor,
    transforms: gl.tensor,
    stride: gl.int64,
    cells: gl.int64,
    side_count: gl.tensor,
    nz: gl.tensor,
    ny: gl.tensor,
    nx: gl.tensor,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    PASS: gl.constexpr,
    STEP: gl.constexpr,
    ROWS: gl.constexpr,
    WIDE: gl.constexpr,
    SIDES: gl.constexpr,
    V4: gl.constexpr,
) -> None:
    DIM: gl.constexpr = SHAPE[0]
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    DOUBLE: gl.constexpr = PRECISION == "float64"
    SCALED: gl.constexpr = not DOUBLE and values.dtype.element_ty == gl.float64
    real: gl.constexpr = records.dtype.element_ty
    LINES: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [ROWS, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, LINES, 1 if DOUBLE else 2)
    B: gl.constexpr = gl.DotOperandLayout(1, LINES, 1 if DOUBLE else 2)
    BY_POINT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // STEP, STEP], [gl.num_warps(), 1], [1, 0])
    SHARED: gl.constexpr = max(1, 8 * gl.num_warps() // Y)  # planes that lie side by side across the warps
    A_BY_CELL: gl.constexpr = gl.zeros([STEP, X], real, A).permute(1, 0).type.layout
    PLANES: gl.constexpr = gl.zeros([STEP, Z * Y], real, LINES).permute(1, 0).reshape(Z, Y, STEP).type.layout

    first = gl.program_id(0) // job_count * PASS
    jobs += 4 * (gl.program_id(0) % job_count).to(gl.int64)
    bin, start, end = gl.load(jobs), gl.load(jobs + 1), gl.load(jobs + 2)
    if start >= end:
        return
    lane = gl.arange(0, STEP, gl.SliceLayout(0, BY_POINT))
    coordinates, index = _records(records, start + lane, end, DIM)
    where = _with_parts(_offsets(bin, (nz, ny, nx), SHAPE, B, WIDE))
    loaded = ()
    for t in gl.static_range(PASS):
        loaded += (gl.load(grid + 2 * gl.minimum(first + t, transforms - 1) * cells + where),)
    tiles, scales = (), ()
    for t in gl.static_range(PASS):
        tile = loaded[t]
        if not DOUBLE:  # each tile has its own scale, so a faint part of a field is as accurate as a bright one
            scale, inverse = normalising(gl.max(gl.max(gl.max(magnitude(tile), 2), 1), 0), 15)
            tile *= scale
            inverse *= 1.0 / _LIFT
            if SCALED:
                inverse = inverse.to(gl.float64) * range_scale(
                    gl.load(peaks + gl.minimum(first + t, transforms - 1)), False
                )
            scales += (inverse,)
        re, im = gl.split(tile)
        tiles += (pieces(gl.convert_layout(re, B), PRECISION), pieces(gl.convert_layout(im, B), PRECISION))

    for place in range(start, end, STEP):
        along_x = _stage(coordinates[0], X, WINDOW, PRECISION)
        if DIM > 1:
            along_y = _stage(coordinates[1], Y, WINDOW, None)
        if DIM > 2:
            along_z = _publish(_evaluate(coordinates[2][None, :], Z, WINDOW, None))
        target, poison = index, _poison(coordinates)
        coordinates, index = _records(records, place + STEP + lane, end, DIM)

        kx = _transposed(_staged(along_x, X, WINDOW, PRECISION, A_BY_CELL), [STEP, X], A)
        if DIM > 1:
            ky = _staged(along_y, Y, WINDOW, None, gl.SliceLayout(0, PLANES))[0]
        if DIM > 2:
            kz = along_z[0].load(gl.SliceLayout(1, PLANES))
        for t in gl.static_range(PASS):
            parts = ()
            for part in gl.static_range(2):
                lines = matmul(kx, tiles[2 * t + part], gl.zeros([STEP, Z * Y], real, LINES))
                planes = lines.permute(1, 0).reshape(Z, Y, STEP)
                if DIM > 2:
                    planes *= kz[:, None, :]
                # First the planes that a lane holds itself, so that lanes and warps meet in one reduction.
                rows = gl.sum(planes.reshape(Z // SHARED, SHARED, Y, STEP), 0)
                if DIM > 1:
                    rows *= gl.convert_layout(ky, gl.SliceLayout(0, rows.type.layout))[None, :, :]
                parts += (rows.reshape(SHARED * Y, STEP),)
            result = gl.sum(gl.join(parts[0], parts[1]), 0)
            if DIM == 1:
                result *= 0.125  # the eight columns are all the same row
            where_to = _with_parts((first + t) * stride + target)
            result = gl.convert_layout(result, where_to.type.layout) + _for_both_parts(poison)
            if not DOUBLE:
                result *= scales[t]
            wanted = (place + lane < end) & (first + t < transforms)
            gl.store(values + where_to, result.to(values.dtype.element_ty), _for_both_parts(wanted))


def tile_launch(
    gpu: Gpu, layout: Arrangement, config: Config, data: torch.dtype, stride: int, transforms: int, spread: bool
) -> Launch:
    """A launch that takes the addresses of the grid, values, records, jobs, peaks and side tiles."""
    grid, precision, per_pass = layout.grid, config["precision"], min(config["transforms"], transforms)
    dim, width = len(grid.shape), grid.window.width
    sizes, wide = (1, 1, *grid.shape)[-3:], 2 * grid.cells >= 1 << 31
    shape = (dim, *(1, 8)[: 3 - dim], *grid.tile, *(1, 1, *grid.bin_shape)[-3:])
    rows = toolchain.FLOAT64_MMA_ROWS if precision == "float64" else 16
    pointers = [Pointer(kind) for kind in (layout.real, data, layout.real, torch.int32, torch.int32, torch.float64)]
    launch = bind(
        spread_tiles if spread else interpolate_tiles,
        gpu,
        layout.jobs * -(-transforms // per_pass),
        pointers,
        *(layout.jobs, transforms, stride, grid.cells, layout.sides, *sizes),
        *(shape, (width, *grid.window.coefficients), precision, per_pass, config["step"], rows, wide),
        spread and layout.sides > 0,
        config.get("v4", False),
        num_warps=tile_warps(config),
        maxnreg=168
        if spread and precision == "float32" and config["step"] == 16 and tile_words(config) <= 2048
        else None,
    )
    if not (spread and layout.sides):
        return launch
    leading = pointers[0], pointers[5], pointers[3]
    drain = bind(drain_sides, gpu, layout.sides * transforms, leading, grid.cells, layout.sides, *sizes, shape, wide)

    def spread_and_drain(grid: int, values: int, records: int, jobs: int, peaks: int, sides: int) -> None:
        launch(grid, values, records, jobs, peaks, sides)
        drain(grid, sides, jobs + 16 * layout.jobs)

    return spread_and_drain
