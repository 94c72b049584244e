"""The tile kernel that interpolates. tiles.py describes the method."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftune.nufft.device import range_scale
from rooftune.nufft.halves import magnitude, matmul, normalising, pieces
from rooftune.nufft.tile_parts import (
    LIFT,
    UNSPECIALISED,
    evaluate,
    for_both_parts,
    poison_of,
    publish,
    read_records,
    stage,
    staged,
    tile_offsets,
    transposed,
    with_parts,
)


@gluon.jit(do_not_specialize=UNSPECIALISED)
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
    nz: gl.tensor,
    ny: gl.tensor,
    nx: gl.tensor,
    SHAPE: gl.constexpr,
    WINDOW: gl.constexpr,
    PRECISION: gl.constexpr,
    PASS: gl.constexpr,
    STEP: gl.constexpr,
    WIDE: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    DIM: gl.constexpr = SHAPE[0]
    Z: gl.constexpr = SHAPE[1]
    Y: gl.constexpr = SHAPE[2]
    X: gl.constexpr = SHAPE[3]
    DOUBLE: gl.constexpr = PRECISION == "float64"
    real: gl.constexpr = records.dtype.element_ty
    LINES: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, LINES, 1 if DOUBLE else 2)
    B: gl.constexpr = gl.DotOperandLayout(1, LINES, 1 if DOUBLE else 2)
    BY_POINT: gl.constexpr = gl.SliceLayout(
        0, gl.BlockedLayout([1, 1], [32 // STEP, STEP], [gl.num_warps(), 1], [1, 0])
    )
    A_BY_CELL: gl.constexpr = gl.zeros([STEP, X], real, A).permute(1, 0).type.layout
    PLANES: gl.constexpr = gl.zeros([STEP, Z * Y], real, LINES).permute(1, 0).reshape(Z, Y, STEP).type.layout
    ABREAST: gl.constexpr = max(1, 8 * gl.num_warps() // Y)  # planes that lie side by side across the warps

    first = gl.program_id(0) // job_count * PASS
    jobs += 4 * (gl.program_id(0) % job_count).to(gl.int64)
    bin, start, end = gl.load(jobs), gl.load(jobs + 1), gl.load(jobs + 2)
    if start >= end:
        return
    lane = gl.arange(0, STEP, BY_POINT)
    coordinates, index = read_records(records, start + lane, end, DIM)
    where = tile_offsets(bin, (nz, ny, nx), SHAPE, B, WIDE)
    where = with_parts(where) if PARTS == 2 else 2 * where
    loaded: gl.tuple = ()
    for t in gl.static_range(PASS):
        loaded += (gl.load(grid + 2 * gl.minimum(first + t, transforms - 1) * cells + where),)
    tiles: gl.tuple = ()
    scales: gl.tuple = ()
    for t in gl.static_range(PASS):
        tile = loaded[t]
        if not DOUBLE:  # each tile has its own scale, so a faint part of a field is as accurate as a bright one
            sizes = gl.max(magnitude(tile), 2) if PARTS == 2 else magnitude(tile)
            scale, inverse = normalising(gl.max(gl.max(sizes, 1), 0), 15)
            tile *= scale
            inverse *= 1.0 / LIFT
            if values.dtype.element_ty == gl.float64:
                peak = gl.load(peaks + gl.minimum(first + t, transforms - 1))
                inverse = inverse.to(gl.float64) * range_scale(peak, False)
            scales += (inverse,)
        if PARTS == 2:
            re, im = gl.split(tile)
            tiles += (pieces(gl.convert_layout(re, B), PRECISION), pieces(gl.convert_layout(im, B), PRECISION))
        else:
            tiles += (pieces(tile, PRECISION),)

    for place in range(start, end, STEP):
        along_x = stage(coordinates[0], X, WINDOW, PRECISION)
        if DIM > 1:
            along_y = stage(coordinates[1], Y, WINDOW, None)
        if DIM > 2:
            along_z = publish(evaluate(coordinates[2][None, :], Z, WINDOW, None))
        target, poison = index, poison_of(coordinates)
        coordinates, index = read_records(records, place + STEP + lane, end, DIM)

        kx = transposed(staged(along_x, X, WINDOW, PRECISION, A_BY_CELL), [STEP, X], A)
        if DIM > 1:
            ky = staged(along_y, Y, WINDOW, None, gl.SliceLayout(0, PLANES))[0]
        if DIM > 2:
            kz = along_z[0].load(gl.SliceLayout(1, PLANES))
        for t in gl.static_range(PASS):
            parts: gl.tuple = ()
            for part in gl.static_range(PARTS):
                lines = matmul(kx, tiles[PARTS * t + part], gl.zeros([STEP, Z * Y], real, LINES))
                planes = lines.permute(1, 0).reshape(Z, Y, STEP)
                if DIM > 2:
                    planes *= kz[:, None, :]
                # First the planes that a lane holds itself, so that lanes and warps meet in one reduction.
                rows = gl.sum(planes.reshape(Z // ABREAST, ABREAST, Y, STEP), 0)
                if DIM > 1:
                    rows *= gl.convert_layout(ky, gl.SliceLayout(0, rows.type.layout))[None, :, :]
                parts += (rows.reshape(ABREAST * Y, STEP),)
            result = gl.sum(gl.join(parts[0], parts[1]) if PARTS == 2 else parts[0], 0)
            if DIM == 1:
                result *= 0.125  # the eight columns are all the same row
            offsets, wanted = (first + t) * stride + target, (place + lane < end) & (first + t < transforms)
            if PARTS == 2:
                offsets, wanted = with_parts(offsets), for_both_parts(wanted)
            result = gl.convert_layout(result, offsets.type.layout) + (for_both_parts(poison) if PARTS == 2 else poison)
            if not DOUBLE:
                result *= scales[t]
            gl.store(values + offsets, result.to(values.dtype.element_ty), wanted)
