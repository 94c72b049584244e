"""float32 products from three float16 ones, as accurate as float32's own.

Each row of A and column of B is scaled by a power of two, so that its largest value lies just below 2^15. A value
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
from rooftune.gemm.blocks import block, opened

LOW = tl.constexpr(2.0**-11)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((tl.minimum(tl.maximum(exponent, -126), 127) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _shift(largest: tl.tensor) -> tl.tensor:
    """A line was divided by 2 to this power."""
    return tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 141, -126)


@triton.jit
def _split_lines(
    source: tl.tensor,
    target: tl.tensor,
    summary: tl.tensor,
    views: tl.tuple,
    program: tl.tensor,
    FORM: tl.constexpr,
    TO: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Split some lines of a batch of [line, k] matrices, and note each line's largest value and its loss."""
    sizes = opened(source, views[0], program * 0, FORM[0])
    count, k = sizes[1] * (FORM[0] if FORM[1] == "columns" else 1), sizes[2] * (FORM[0] if FORM[1] == "rows" else 1)
    item, blocks = program // tl.cdiv(count, LINES), tl.cdiv(count, LINES)
    lines = program % blocks * LINES + tl.arange(0, LINES)
    matrix = opened(source, views[0], item, FORM[0])
    high, low = opened(target, views[1], 2 * item, FORM[0]), opened(target, views[1], 2 * item + 1, FORM[0])

    bits = tl.zeros((LINES, DEPTH), tl.int32)  # as integers, NaN is the largest of all
    for first in range(0, k, DEPTH):
        pointers, inside = block(matrix, lines, first + tl.arange(0, DEPTH), FORM)
        bits = tl.maximum(bits, tl.load(pointers, inside, 0.0).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    largest = tl.max(bits, 1).to(tl.float32, bitcast=True)
    scale = _power_of_two(-_shift(largest))[:, None]
    lost = tl.zeros((LINES, DEPTH), tl.float32)
    for step in range(tl.cdiv(k, DEPTH)):
        depth = (tl.cdiv(k, DEPTH) - 1 - step) * DEPTH + tl.arange(0, DEPTH)  # backwards, while the end is in the cache
        pointers, inside = block(matrix, lines, depth, FORM)
        values = tl.load(pointers, inside, 0.0)
        scaled = values * scale
        rounded = scaled.to(tl.float16)
        tl.store(block(high, lines, depth, TO)[0], rounded, inside)
        tl.store(block(low, lines, depth, TO)[0], (scaled - rounded.to(tl.float32)) * (1 / LOW), inside)
        tiny = (tl.abs(scaled) < 2.0**-13) & (values != 0.0)
        lost += tl.where(tiny, tl.minimum(tl.abs(scaled), 2.0**-36) + 2.0**-100, 0.0)
    summary += 2 * (item.to(tl.int64) * count + lines)
    tl.store(summary, largest, lines < count)
    tl.store(summary + 1, tl.sum(lost, 1) + largest * 0.0, lines < count)


@triton.jit(do_not_specialize=["a_programs"])
def split_operands(
    a: tl.tensor,
    b: tl.tensor,
    a_halves: tl.tensor,
    b_halves: tl.tensor,
    a_summary: tl.tensor,
    b_summary: tl.tensor,
    a_programs: tl.tensor,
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
    if tl.program_id(0) < a_programs:
        _split_lines(a, a_halves, a_summary, a_views, tl.program_id(0), A, A_TO, A_BLOCK[0], A_BLOCK[1])
    else:
        _split_lines(b, b_halves, b_summary, b_views, tl.program_id(0) - a_programs, B, B_TO, B_BLOCK[0], B_BLOCK[1])


@triton.jit
def _line_facts(summary: tl.tensor, item: tl.tensor, lines: tl.tensor, count: tl.tensor) -> tl.tuple:
    summary += 2 * (item.to(tl.int64) * count + lines)
    largest = tl.load(summary, lines < count, 0.0)
    return _shift(largest), tl.where(largest == 0.0, 0.0, 2.0**15), tl.load(summary + 1, lines < count, 0.0)


@triton.jit
def unscaled(total: tl.tensor, rows: tl.tensor, columns: tl.tensor, summaries: tl.tuple, sizes: tl.tuple) -> tl.tuple:
    """A tile of scaled sums as the true products, and whether any of them is in doubt.

    `summaries` holds A's address and batch item, then B's. |A||B| is at least the product's own size.
    """
    m, n, k = sizes
    row_shift, row_largest, row_lost = _line_facts(summaries[0], summaries[1], rows, m)
    column_shift, column_largest, column_lost = _line_facts(summaries[2], summaries[3], columns, n)
    error = row_lost[:, None] * column_largest[None, :] + column_lost[None, :] * row_largest[:, None]
    shift = row_shift[:, None] + column_shift[None, :]
    sure = (error <= tl.abs(total) * (k * 2.0**-26)) & (shift < 64)
    doubtful = tl.max(tl.max(tl.where(sure, 0, 1), 1), 0)
    return total * _power_of_two(shift >> 1) * _power_of_two(shift - (shift >> 1)), doubtful
