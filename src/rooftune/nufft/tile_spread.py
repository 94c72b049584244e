"""The tile kernel that spreads. tiles.py describes the method."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftune.nufft.device import quantised, range_scale
from rooftune.nufft.halves import magnitude, matmul, multiply, normalising, pieces
from rooftune.nufft.tile_parts import (
    LIFT,
    UNSPECIALISED,
    evaluate,
    for_both_parts,
    poison_of,
    publish,
    read,
    read_records,
    stage,
    staged,
    tile_offsets,
    transposed,
    with_parts,
)


@gluon.jit
def _expanded(values: gl.tuple, AXIS: gl.constexpr) -> gl.tuple:
    expanded: gl.tuple = ()
    for i in gl.static_range(len(values)):
        expanded += (gl.expand_dims(values[i], AXIS),)
    return expanded


@gluon.jit
def _strengths(
    values: gl.tensor,
    index: gl.tensor,
    wanted: gl.tensor,
    left: gl.tensor,
    stride: gl.tensor,
    PASS: gl.constexpr,
    PARTS: gl.constexpr,
) -> gl.tuple:
    """Some points' strengths, [p] or [p, part], in each transform of this pass. `left` may be fewer than PASS."""
    found: gl.tuple = ()
    for t in gl.static_range(PASS):
        if PARTS == 1:
            found += (gl.load(values + t * stride + index, wanted & (t < left), 0.0),)
        else:
            found += (gl.load(values + with_parts(t * stride + index), for_both_parts(wanted & (t < left)), 0.0),)
    return found


@gluon.jit
def _add(pointers: gl.tensor, tile: gl.tensor, DIM: gl.constexpr) -> None:
    """Add a tile [x, zy, part] to memory."""
    wanted = None
    if DIM == 1:
        column = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(2, tile.type.layout)))
        wanted = gl.broadcast((column == 0)[None, :, None], tile)[0]
    gl.atomic_add(pointers, tile.to(pointers.dtype.element_ty), wanted, sem="relaxed")


@gluon.jit
def _side_offsets(SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    x = gl.arange(0, SHAPE[3], gl.SliceLayout(1, LAYOUT))
    return with_parts(x[:, None] + SHAPE[3] * gl.arange(0, SHAPE[1] * SHAPE[2], gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit(do_not_specialize=UNSPECIALISED)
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
    nz: gl.tensor,
    ny: gl.tensor,
    nx: gl.tensor,
    side_count: gl.tensor,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    PASS: gl.constexpr,
    STEP: gl.constexpr,
    WIDE: gl.constexpr,
    PARTS: gl.constexpr,
    SIDES: gl.constexpr,
    LIMBS: gl.constexpr,
) -> None:
    DIM: gl.constexpr = SHAPE[0]
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    DOUBLE: gl.constexpr = PRECISION == "float64"
    SCALED: gl.constexpr = not DOUBLE and values.dtype.element_ty == gl.float64
    real: gl.constexpr = records.dtype.element_ty
    TILE: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, TILE, 1 if DOUBLE else 2)
    B: gl.constexpr = gl.DotOperandLayout(1, TILE, 1 if DOUBLE else 2)
    BY_POINT: gl.constexpr = gl.SliceLayout(
        0, gl.BlockedLayout([1, 1], [32 // STEP, STEP], [gl.num_warps(), 1], [1, 0])
    )
    PLANES: gl.constexpr = gl.zeros([STEP, Z * Y], real, B).permute(1, 0).reshape(Z, Y, STEP).type.layout

    first = gl.program_id(0) // job_count * PASS
    jobs += 4 * (gl.program_id(0) % job_count).to(gl.int64)
    bin, start, end, side = gl.load(jobs), gl.load(jobs + 1), gl.load(jobs + 2), gl.load(jobs + 3)
    if start >= end:
        return
    values += PARTS * first * stride
    lane = gl.arange(0, STEP, BY_POINT)
    totals: gl.tuple = ()
    ranges: gl.tuple = ()
    for t in gl.static_range(PASS):
        for _ in gl.static_range(PARTS):
            totals += (gl.zeros([X, Z * Y], real, TILE),)
        if SCALED:
            ranges += (range_scale(gl.load(peaks + gl.minimum(first + t, transforms - 1)), True),)

    # Records are fetched two steps ahead, and the strengths that they point to one step ahead.
    coordinates, index = read_records(records, start + lane, end, DIM)
    next_coordinates, next_index = read_records(records, start + STEP + lane, end, DIM)
    strengths = _strengths(values, index, start + lane < end, transforms - first, stride, PASS, PARTS)
    for place in range(start, end, STEP):
        along_x = stage(coordinates[0], X, WINDOW, PRECISION)
        if DIM > 1:
            along_y = stage(coordinates[1], Y, WINDOW, PRECISION)
        if DIM > 2:
            along_z = publish(evaluate(coordinates[2][None, :], Z, WINDOW, PRECISION))
        factors: gl.tuple = ()
        scales: gl.tuple = ()
        for t in gl.static_range(PASS):
            re = (strengths[t] * ranges[t] if SCALED else strengths[t]).to(real)
            im = gl.zeros_like(re)
            if PARTS == 2:
                re, im = gl.split(re)
            re, im = gl.convert_layout(re, BY_POINT) + poison_of(coordinates), gl.convert_layout(im, BY_POINT)
            if not DOUBLE:
                scale, inverse = normalising(gl.max(gl.maximum(magnitude(re), magnitude(im)), 0), 8)
                re, im = re * scale, im * scale
                scales += (inverse * (1.0 / LIFT**DIM),)
            factors += (publish(pieces(re[None, :], PRECISION)),)
            if PARTS == 2:
                factors += (publish(pieces(im[None, :], PRECISION)),)
        coordinates = next_coordinates
        strengths = _strengths(values, next_index, place + STEP + lane < end, transforms - first, stride, PASS, PARTS)
        next_coordinates, next_index = read_records(records, place + 2 * STEP + lane, end, DIM)

        kx = staged(along_x, X, WINDOW, PRECISION, A)
        if DIM == 1:
            across = (gl.full([STEP, 8], 1.0, kx[0].dtype, B), gl.zeros([STEP, 8], kx[0].dtype, B))[: len(kx)]
        else:
            planes = _expanded(staged(along_y, Y, WINDOW, PRECISION, gl.SliceLayout(0, PLANES)), 0)
            if DIM > 2:
                planes = multiply(_expanded(read(along_z, gl.SliceLayout(1, PLANES)), 1), planes)
            across = transposed(planes, [STEP, Z * Y], B)
        sums: gl.tuple = ()
        for i in gl.static_range(PARTS * PASS):
            weighted = multiply(kx, read(factors[i], A))
            if DOUBLE:
                sums += (matmul(weighted, across, totals[i]),)
            else:  # each step is added outside the tensor cores, whose rounding would add up to a bias
                sums += (totals[i] + matmul(weighted, across, gl.zeros_like(totals[i])) * scales[i // PARTS],)
        totals = sums

    if DOUBLE:  # there is no two-part float64 atomic, so neighbouring lanes take the parts, and whole rows go at once
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, 1, 1], [16, 1, 2], [1, gl.num_warps(), 1], [2, 0, 1])
        part = gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, BY_ROW)))[None, None, :]
        where = 2 * tile_offsets(bin, (nz, ny, nx), SHAPE, gl.SliceLayout(2, BY_ROW), WIDE)[:, :, None] + part
    else:
        where = with_parts(tile_offsets(bin, (nz, ny, nx), SHAPE, TILE, WIDE))
    for t in gl.static_range(PASS):
        if first + t < transforms:
            imaginary = totals[2 * t + 1] if PARTS == 2 else gl.zeros_like(totals[t])
            tile = gl.convert_layout(gl.join(totals[PARTS * t], imaginary), where.type.layout)
            if LIMBS:
                rest = tile.to(gl.float64)
                for limb in gl.static_range(LIMBS):
                    rounder = gl.load(sides + (first + t) * LIMBS + limb)
                    term = quantised(rest, rounder * ranges[t] if SCALED else rounder)
                    _add(grid + 2 * ((first + t) * LIMBS + limb) * cells + where, term, DIM)
                    rest -= term
            elif SIDES and side >= 0:
                own = sides + ((first + t) * side_count + side).to(gl.int64) * (2 * X * Z * Y)
                _add(own + _side_offsets(SHAPE, TILE), tile, DIM)
            else:
                _add(grid + 2 * (first + t) * cells + where, tile, DIM)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def drain_sides(
    grid: gl.tensor,
    sides: gl.tensor,
    crowded_bins: gl.tensor,
    cells: gl.int64,
    nz: gl.tensor,
    ny: gl.tensor,
    nx: gl.tensor,
    side_count: gl.tensor,
    SHAPE: gl.constexpr,
    WIDE: gl.constexpr,
) -> None:
    """Add each crowded bin's float64 side tile to the float32 grid, and leave the side tile zero."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [1, gl.num_warps()], [0, 1])
    bin = gl.load(crowded_bins + gl.program_id(0) % side_count) - 1
    if bin >= 0:
        own = (
            sides + gl.program_id(0).to(gl.int64) * (2 * SHAPE[1] * SHAPE[2] * SHAPE[3]) + _side_offsets(SHAPE, LAYOUT)
        )
        tile = gl.load(own)
        gl.store(own, 0.0)
        where = with_parts(tile_offsets(bin, (nz, ny, nx), SHAPE, LAYOUT, WIDE))
        _add(grid + 2 * (gl.program_id(0) // side_count) * cells + where, tile, SHAPE[0])
