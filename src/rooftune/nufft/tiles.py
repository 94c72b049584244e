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

_LIFT = gl.constexpr(128.0)
"""The window's scale in float16: a product of two values still fits, and low pieces do not underflow."""

_UNSPECIALISED = ["job_count", "transforms", "stride", "cells", "side_count", "nz", "ny", "nx"]


@gluon.jit
def _offsets(
    bin: gl.tensor, sizes: gl.tuple, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, WIDE: gl.constexpr
) -> gl.tensor:
    """Where the cells [x, zy] of a bin's tile lie in the grid. SHAPE holds DIM, the tile's sides and the width."""
    nz, ny, nx = sizes
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    HALO: gl.constexpr = SHAPE[4] - 1
    bins_x = gl.cdiv(nx, X - HALO)
    x = wrapped(bin % bins_x * (X - HALO) + gl.arange(0, X, gl.SliceLayout(1, LAYOUT)), nx)
    zy = gl.arange(0, Z * Y, gl.SliceLayout(0, LAYOUT))
    row = zy * 0
    if SHAPE[0] == 2:
        row = wrapped(bin // bins_x * (Y - HALO) + zy, ny)
    if SHAPE[0] == 3:
        bins_y = gl.cdiv(ny, Y - HALO)
        row = wrapped(bin // bins_x // bins_y * (Z - HALO) + zy // Y, nz) * ny
        row += wrapped(bin // bins_x % bins_y * (Y - HALO) + zy % Y, ny)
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
def _publish(values: gl.tuple, POINTS_FIRST: gl.constexpr) -> gl.tuple:
    """Put [n, p] tensors in shared memory, for every lane to read in its own layout."""
    ORDER: gl.constexpr = [0, 1] if POINTS_FIRST else [1, 0]
    buffers = ()
    for i in gl.static_range(len(values)):
        value = values[i]
        buffers += (gl.allocate_shared_memory(value.dtype, value.shape, gl.SwizzledSharedLayout(1, 1, 1, ORDER), value),)
    return buffers


@gluon.jit
def _read(buffers: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    values = ()
    for i in gl.static_range(len(buffers)):
        values += (buffers[i].load(LAYOUT),)
    return values


@gluon.jit
def _evaluate(coordinate: gl.tensor, SIDE: gl.constexpr, WINDOW: gl.constexpr, PRECISION: gl.constexpr) -> gl.tuple:
    """The pieces of the window [cell, p] along one side of the tile, for coordinates [1, p]. No precision, no pieces."""
    cell = (gl.arange(0, SIDE, gl.SliceLayout(1, coordinate.type.layout)) - SIDE // 2).to(coordinate.dtype)
    if PRECISION is None:
        return (window(coordinate - cell[:, None], WINDOW, 1.0),)
    else:
        return pieces(window(coordinate - cell[:, None], WINDOW, 1.0 if PRECISION == "float64" else _LIFT), PRECISION)


@gluon.jit
def _stage(
    coordinate: gl.tensor, SIDE: gl.constexpr, WINDOW: gl.constexpr, PRECISION: gl.constexpr, POINTS_FIRST: gl.constexpr
) -> gl.tuple:
    """A lone warp publishes coordinates, and evaluates each value where it is used. Several share the work."""
    if gl.num_warps() == 1:
        return _publish((coordinate[None, :],), False)
    else:
        return _publish(_evaluate(coordinate[None, :], SIDE, WINDOW, PRECISION), POINTS_FIRST)


@gluon.jit
def _staged(
    buffers: gl.tuple, SIDE: gl.constexpr, WINDOW: gl.constexpr, PRECISION: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    if gl.num_warps() == 1:
        return _evaluate(buffers[0].load(LAYOUT), SIDE, WINDOW, PRECISION)
    else:
        return _read(buffers, LAYOUT)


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
) -> None:
    DIM: gl.constexpr = SHAPE[0]
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    DOUBLE: gl.constexpr = PRECISION == "float64"
    SCALED: gl.constexpr = not DOUBLE and values.dtype.element_ty == gl.float64
    real: gl.constexpr = records.dtype.element_ty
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
        along_x = _stage(coordinates[0], X, WINDOW, PRECISION, False)
        if DIM > 1:
            along_y = _stage(coordinates[1], Y, WINDOW, PRECISION, False)
        if DIM > 2:
            along_z = _publish(_evaluate(coordinates[2][None, :], Z, WINDOW, PRECISION), False)
        factors, scales = (), ()
        for t in gl.static_range(PASS):
            strength = strengths[t]
            if SCALED:
                strength *= ranges[t]
            re, im = gl.split(strength.to(real))
            re, im = gl.convert_layout(re, lane.type.layout) + _poison(coordinates), gl.convert_layout(im, lane.type.layout)
            if not DOUBLE:
                scale, inverse = normalising(gl.max(gl.maximum(magnitude(re), magnitude(im)), 0), 8)
                re, im = re * scale, im * scale
                scales += (inverse * (1.0 / _LIFT**DIM),)
            factors += (_publish(pieces(re[None, :], PRECISION), False), _publish(pieces(im[None, :], PRECISION), False))
        coordinates = next_coordinates
        strengths = _strengths(values, next_index, place + STEP + lane < end, transforms - first, stride, PASS)
        next_coordinates, next_index = _records(records, place + 2 * STEP + lane, end, DIM)

        kx = _staged(along_x, X, WINDOW, PRECISION, A)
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

    ALONG_ROWS: gl.constexpr = gl.SliceLayout(2, gl.BlockedLayout([1, 1, 1], [16, 1, 2], [1, gl.num_warps(), 1], [2, 0, 1]))
    offsets = _offsets(bin, (nz, ny, nx), SHAPE, ALONG_ROWS if DOUBLE else TILE, WIDE)
    for t in gl.static_range(PASS):
        if first + t < transforms:
            if DOUBLE:
                _add_rows(grid + 2 * (first + t) * cells, offsets, totals[2 * t], totals[2 * t + 1], DIM)
            elif SIDES and side >= 0:
                target = sides + ((first + t) * side_count + side).to(gl.int64) * (2 * X * Z * Y)
                _add_tile(target, _own_offsets(X, Z * Y, TILE), totals[2 * t], totals[2 * t + 1], DIM)
            else:
                _add_tile(grid + 2 * (first + t) * cells, offsets, totals[2 * t], totals[2 * t + 1], DIM)


@gluon.jit
def _own_offsets(X: gl.constexpr, ZY: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, X, gl.SliceLayout(1, LAYOUT))[:, None] + X * gl.arange(0, ZY, gl.SliceLayout(0, LAYOUT))[None, :]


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
                inverse = inverse.to(gl.float64) * range_scale(gl.load(peaks + gl.minimum(first + t, transforms - 1)), False)
            scales += (inverse,)
        re, im = gl.split(tile)
        tiles += (pieces(gl.convert_layout(re, B), PRECISION), pieces(gl.convert_layout(im, B), PRECISION))

    for place in range(start, end, STEP):
        along_x = _stage(coordinates[0], X, WINDOW, PRECISION, False)
        if DIM > 1:
            along_y = _stage(coordinates[1], Y, WINDOW, None, False)
        if DIM > 2:
            along_z = _publish(_evaluate(coordinates[2][None, :], Z, WINDOW, None), False)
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
                rows = gl.sum(planes, 0)
                if DIM > 1:
                    rows *= ky
                parts += (rows,)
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
    shape = (dim, *(1, 8)[: 3 - dim], *grid.tile, width)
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
        num_warps=config["warps"],
        maxnreg=config["regs"] or None,
    )
    if not (spread and layout.sides):
        return launch
    leading = pointers[0], pointers[5], pointers[3]
    drain = bind(drain_sides, gpu, layout.sides * transforms, leading, grid.cells, layout.sides, *sizes, shape, wide)

    def spread_and_drain(grid: int, values: int, records: int, jobs: int, peaks: int, sides: int) -> None:
        launch(grid, values, records, jobs, peaks, sides)
        drain(grid, sides, jobs + 16 * layout.jobs)

    return spread_and_drain
