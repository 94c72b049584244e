"""float32 products from three float16 ones, as accurate as float32's own.

Each row of A and column of B is scaled by a power of four, so that its largest value lies just below 2^15. A value
is then a float16 `high` plus 2^-11 times a float16 `low`, to within 2^-23, and

    A·B ≈ high·high + 2^-11 (high·low + low·high)

That errs by 9·2^-24·|A||B|. Tensor cores round toward zero, by up to 42·2^-24 over the 64 terms that they add before
the sum moves to ordinary registers. With K ≥ 128 this leaves K/4·2^-24·|A||B| for values so far below their row's
largest that they underflow. Each row counts what it lost so, and a tile where that may matter is marked as
doubtful and done again with plain float32 products. Inf, NaN and the risk of overflow go the same way.
"""

import triton
import triton.language as tl

from rooftune.core.device import await_previous_kernel
from rooftune.gemm.blocks import along, block, opened

LOW = tl.constexpr(2.0**-11)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def low_offset(view: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """Each matrix's low halves follow its high ones, as the next matrix of the batch."""
    return ((view[5][0] >> 1) - 1).to(tl.int64) * FORM[0]


@triton.jit
def _stretch(matrix: tl.tuple, lines: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Pointers to a stretch's first piece, the step to the next, which lines exist, the piece's places, and K.

    The compiler's time grows with the square of the operations, so the pieces share what they can.
    """
    depth = start + tl.arange(0, DEPTH)
    k = matrix[2] * (FORM[0] if FORM[1] == "rows" else 1)
    step = along(matrix, tl.full((), DEPTH, tl.int32), 1, FORM)[0]
    return block(matrix, lines, depth, FORM)[0], step, along(matrix, lines, 0, FORM)[1][:, None], depth[None, :], k


@triton.jit
def _read(
    matrix: tl.tuple, lines: tl.tensor, start: tl.tensor, largest: tl.tensor, FORM: tl.constexpr, PIECES: tl.constexpr
) -> tl.tuple:
    """A stretch of some lines as pieces in the shape of `largest`, and that raised to their sizes.

    Those are taken as integers, among which NaN is the largest of all.
    """
    DEPTH: tl.constexpr = largest.shape[1]
    pieces: tl.tuple = ()
    pointers, step, inside, depth, k = _stretch(matrix, lines, start, DEPTH, FORM)
    for i in tl.static_range(PIECES):
        pieces += (tl.load(pointers + i * step, inside & (depth < k - i * DEPTH), 0.0),)
    for i in tl.static_range(PIECES):
        largest = tl.maximum(largest, pieces[i].to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return pieces, largest


@triton.jit
def _write(
    pieces: tl.tuple,
    shift: tl.tensor,
    targets: tl.tuple,
    lines: tl.tensor,
    start: tl.tensor,
    lost: tl.tensor,
    TO: tl.constexpr,
) -> tl.tensor:
    """Write the halves of a stretch over 2^shift, and add to `lost` a bound on what underflows."""
    DEPTH: tl.constexpr = lost.shape[1]
    unit, scale = _power_of_two(shift)[:, None], _power_of_two(-shift)[:, None]
    pointers, step, inside, depth, k = _stretch(targets[0], lines, start, DEPTH, TO)
    lows = pointers + targets[1]
    for i in tl.static_range(len(pieces)):
        sizes, scaled = tl.abs(pieces[i]), pieces[i] * scale
        lost += tl.where(sizes < unit * 2.0**-13, tl.minimum(sizes, unit * 2.0**-36), 0.0)
        rounded = scaled.to(tl.float16)
        wanted = inside & (depth < k - i * DEPTH)
        tl.store(pointers + i * step, rounded, wanted)
        tl.store(lows + i * step, (scaled - rounded.to(tl.float32)) * (1 / LOW), wanted)
    return lost


@triton.jit
def _split_lines(
    source: tl.tensor,
    target: tl.tensor,
    summary: tl.tensor,
    views: tl.tuple,
    program: tl.tensor,
    FORM: tl.constexpr,
    TO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Split some lines of a batch of [line, k] matrices, and note the root of each line's scale, and its loss.

    BLOCK holds a piece's lines and depth, the pieces of a stretch, and whether one stretch is all.
    """
    LINES: tl.constexpr = BLOCK[0]
    DEPTH: tl.constexpr = BLOCK[1]
    STRETCH: tl.constexpr = DEPTH * BLOCK[2]
    first = opened(source, views[0], program * 0, FORM[0])
    count, k = first[1] * (FORM[0] if FORM[1] == "columns" else 1), first[2] * (FORM[0] if FORM[1] == "rows" else 1)
    item, blocks = program // tl.cdiv(count, LINES), tl.cdiv(count, LINES)
    lines = program % blocks * LINES + tl.arange(0, LINES)
    matrix = opened(source, views[0], item, FORM[0])
    targets = opened(target, views[1], 2 * item, TO[0]), low_offset(views[1], TO)

    # The first stretch is read last and stays in registers. The others are read again, from the cache.
    sizes, stretches = tl.zeros((LINES, DEPTH), tl.int32), tl.cdiv(k, STRETCH)
    if not BLOCK[3]:
        for stretch in range(1, stretches):
            sizes = _read(matrix, lines, (stretches - stretch) * STRETCH, sizes, FORM, BLOCK[2])[1]
    pieces, sizes = _read(matrix, lines, 0, sizes, FORM, BLOCK[2])
    largest = tl.max(sizes, 1)
    shift = tl.maximum((largest >> 23) - 140, -126) & -2
    lost = _write(pieces, shift, targets, lines, 0, tl.zeros((LINES, DEPTH), tl.float32), TO)
    if not BLOCK[3]:
        for stretch in range(1, stretches):
            again = _read(matrix, lines, stretch * STRETCH, sizes, FORM, BLOCK[2])[0]
            lost = _write(again, shift, targets, lines, stretch * STRETCH, lost, TO)
    loss = tl.sum(lost, 1)
    loss = tl.where(loss > 0.0, loss * _power_of_two(-shift) + 2.0**-100, 0.0)
    summary += 2 * (item.to(tl.int64) * count + lines)
    tl.store(summary, tl.where(largest == 0, 0.0, _power_of_two(shift >> 1)), lines < count)
    tl.store(summary + 1, loss + largest.to(tl.float32, bitcast=True) * 0.0, lines < count)


@triton.jit(do_not_specialize=["b_programs"])
def split_operands(
    a: tl.tensor,
    b: tl.tensor,
    a_halves: tl.tensor,
    b_halves: tl.tensor,
    a_summary: tl.tensor,
    b_summary: tl.tensor,
    b_programs: tl.tensor,
    a_views: tl.tuple,
    b_views: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    A_TO: tl.constexpr,
    B_TO: tl.constexpr,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    if tl.program_id(0) < b_programs:
        _split_lines(b, b_halves, b_summary, b_views, tl.program_id(0), B, B_TO, B_BLOCK)
    else:
        program = tl.program_id(0) - b_programs
        _split_lines(a, a_halves, a_summary, a_views, program, A, A_TO, A_BLOCK)


@triton.jit
def _line_facts(summary: tl.tensor, item: tl.tensor, lines: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The root of the scale, a bound on the scaled values, and the loss."""
    summary += 2 * (item.to(tl.int64) * count + lines)
    root = tl.load(summary, lines < count, 0.0)
    return root, tl.where(root == 0.0, 0.0, 2.0**15), tl.load(summary + 1, lines < count, 0.0)


@triton.jit
def unscaled(total: tl.tensor, rows: tl.tensor, columns: tl.tensor, summaries: tl.tuple, sizes: tl.tuple) -> tl.tuple:
    """A tile of scaled sums as the true products, and whether any of them is in doubt.

    `summaries` holds A's address and batch item, then B's. |A||B| is at least the product's own size.
    """
    m, n, k = sizes
    row_root, row_largest, row_lost = _line_facts(summaries[0], summaries[1], rows, m)
    column_root, column_largest, column_lost = _line_facts(summaries[2], summaries[3], columns, n)
    error = row_lost[:, None] * column_largest[None, :] + column_lost[None, :] * row_largest[:, None]
    root = row_root[:, None] * column_root[None, :]  # unlike the whole scale, this is always a normal number
    sure = (error <= tl.abs(total) * (k * 2.0**-26)) & (root < 2.0**32)
    return total * root * root, tl.max(tl.max(tl.where(sure, 0, 1), 1), 0)
