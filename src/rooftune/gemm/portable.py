"""The matrix product for every shape, alignment, type and GPU."""

import triton
import triton.language as tl

from rooftune.core import toolchain
from rooftune.core.device import await_previous_kernel, sum_parts
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.gemm.arguments import shared_constants, shared_leading
from rooftune.gemm.blocks import along, block, opened, view_of
from rooftune.gemm.epilogue import activated, row_of, summed
from rooftune.gemm.halves import LOW, low_offset, unscaled
from rooftune.gemm.problem import Problem, form_of
from rooftune.gemm.space import portable_warps, schedule, slice_of
from rooftune.gemm.tiling import leave, meet, tile_position

_INTERPRETING = tl.constexpr(toolchain.INTERPRETING)


@triton.jit
def _dot(x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETING:  # which has no bfloat16 arithmetic
        x, y = x.to(total.dtype), y.to(total.dtype)
    return tl.dot(x, y, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def accumulate(
    a: tl.tuple,
    b: tl.tuple,
    lows: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    steps: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Some rows of a times some columns of b, over a range of steps. For halves, `lows` leads to the low ones."""
    depth = steps[0].to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
    a_block, b_block = block(a, rows, depth, A)[0], block(b, depth, columns, B)[0]
    rows_inside, columns_inside = along(a, rows, 0, A)[1][:, None], along(b, columns, 1, B)[1][None, :]
    one_step = tl.full((), BLOCK_K, tl.int64)
    a_step, b_step = along(a, one_step, 1, A)[0], along(b, one_step, 0, B)[0]
    # With one row or column, the products are kept apart along K until the end, and so need no matrix instruction.
    M: tl.constexpr = rows.shape[0]
    N: tl.constexpr = columns.shape[0]
    SHAPE: tl.constexpr = (BLOCK_K, N) if M == 1 else (M, BLOCK_K) if N == 1 else (M, N)
    total = tl.zeros(SHAPE, tl.float64 if a[0].dtype.element_ty == tl.float64 or PRECISION == "widened" else tl.float32)
    small = tl.zeros_like(total)
    for step in range(steps[0], steps[1]):
        reached = step * BLOCK_K + tl.arange(0, BLOCK_K)
        a_inside = rows_inside & along(a, reached, 1, A)[1][None, :]
        b_inside = along(b, reached, 0, B)[1][:, None] & columns_inside
        x, y = tl.load(a_block, a_inside, 0.0), tl.load(b_block, b_inside, 0.0)
        if M == 1:
            total += tl.trans(x).to(total.dtype) * y.to(total.dtype)
        elif N == 1:
            total += x.to(total.dtype) * tl.trans(y).to(total.dtype)
        elif PRECISION == "widened":
            total = _dot(x.to(tl.float64), y.to(tl.float64), total, "ieee")
        elif PRECISION == "halves":
            small = _dot(x, tl.load(b_block + lows[1], b_inside, 0.0), small, None)
            small = _dot(tl.load(a_block + lows[0], a_inside, 0.0), y, small, None)
            # A fused multiply-add, since the compiler would fold a plain sum back into the tensor cores.
            total = tl.fma(_dot(x, y, tl.zeros_like(total), None), 1.0, total)
        else:
            total = _dot(x, y, total, PRECISION)
        a_block += a_step
        b_block += b_step
    if PRECISION == "halves":
        total += small * LOW
    if M == 1 or N == 1:
        total = tl.sum(total, 0 if M == 1 else 1, keep_dims=True)
    return total.to(tl.float32) if PRECISION == "widened" else total


@triton.jit
def _finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ending: tl.tuple,
    C: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    out, bias, factors = ending
    total = summed(total, rows, columns, out, (bias, row_of(bias, columns, EPILOGUE)), factors, C, EPILOGUE)
    pointers, inside = block(out, rows, columns, C)
    tl.store(pointers, activated(total, ACTIVATION), inside)


@triton.jit
def _sum_slice(
    slots: tl.tensor, index: tl.tensor, parts: tl.tensor, TILE: tl.constexpr, SLICE: tl.constexpr
) -> tl.tuple:
    """One slice of a tile summed over the parts, and its rows and columns in the tile."""
    SIZE: tl.constexpr = SLICE[1] * SLICE[2]
    part = tl.arange(0, SLICE[0])[:, None]
    cells = part * (TILE[0] * TILE[1]) + (index * SIZE + tl.arange(0, SIZE))[None, :]
    total = tl.sum(tl.load(slots + cells, part < parts, 0.0), 0)
    across: tl.constexpr = TILE[1] // SLICE[2]
    rows, columns = (
        index // across * SLICE[1] + tl.arange(0, SLICE[1]),
        index % across * SLICE[2] + tl.arange(0, SLICE[2]),
    )
    return total.reshape(SLICE[1], SLICE[2]), rows, columns


@triton.jit(do_not_specialize=["m", "n", "k", "tiles_m", "tiles_n", "group", "parts", "a_batched", "b_batched"])
def portable_matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    bias: tl.tensor,
    counters: tl.tensor,
    partials: tl.tensor,
    a_summary: tl.tensor,
    b_summary: tl.tensor,
    doubts: tl.tensor,
    alpha: tl.float64,
    beta: tl.float64,
    c_view: tl.tuple,
    bias_view: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_batched: tl.tensor,
    b_batched: tl.tensor,
    C: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    a_view: tl.tuple,
    b_view: tl.tuple,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    parts: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    SPLIT: tl.constexpr,
    SLICE: tl.constexpr,
    ONLY_DOUBTFUL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """TILE holds a tile's rows and columns, a step's depth, and the warps. For SLICE, see `slice_of`."""
    tile, part = tl.program_id(0), 0
    steps = (tl.cdiv(k, TILE[2]) * 0, tl.cdiv(k, TILE[2]))
    if SPLIT:
        tile, part = tile // parts, tile % parts
        steps = (
            (steps[1].to(tl.int64) * part // parts).to(k.dtype),
            (steps[1].to(tl.int64) * (part + 1) // parts).to(k.dtype),
        )
    item, row, column = tile_position(tile, tiles_m, tiles_n, group)
    rows = row.to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])
    columns = column.to(tl.int64) * TILE[1] + tl.arange(0, TILE[1])
    doubt = doubts + (item * tiles_m + row) * tiles_n + column
    if PRECISION == "halves":
        left, right = opened(a, a_view, 2 * item * a_batched, A[0]), opened(b, b_view, 2 * item * b_batched, B[0])
        lows = low_offset(a_view, A), low_offset(b_view, B)
    else:
        left, right, lows = opened(a, a_view, item, A[0]), opened(b, b_view, item, B[0]), (0, 0)
    await_previous_kernel(OVERLAP)
    if ONLY_DOUBTFUL:  # noqa: SIM102  (one test is for the compiler, and one for the GPU)
        if tl.load(doubt) == 0:
            return

    total = accumulate(left, right, lows, rows, columns, steps, A, B, TILE[2], PRECISION)
    ending = opened(c, c_view, item, C[0]), opened(bias, bias_view, item, 1), (alpha, beta)
    slots, counter = partials + tile * parts * (TILE[0] * TILE[1]), counters + tile
    cells = tl.arange(0, TILE[0])[:, None] * TILE[1] + tl.arange(0, TILE[1])[None, :]
    if SLICE is not None:
        tl.store(slots + part * (TILE[0] * TILE[1]) + cells, total)
        first, stride = meet(counter, part, parts, 64 + steps[1] - steps[0])
        resets = leave(counter, parts, TILE[3])
        for index in range(first, TILE[0] * TILE[1] // (SLICE[1] * SLICE[2]), stride):
            summed_slice, down, across = _sum_slice(slots, index, parts, TILE, SLICE)
            down, across = row.to(tl.int64) * TILE[0] + down, column.to(tl.int64) * TILE[1] + across
            _finish(summed_slice, down, across, ending, C, EPILOGUE, ACTIVATION)
        tl.store(counter + tl.arange(0, resets.shape[0]), 0, resets)
    else:
        ready = True
        if SPLIT:
            total, ready = sum_parts(total, slots + cells, TILE[0] * TILE[1], part, parts, counter, False, 1)
        if PRECISION == "halves":  # noqa: SIM102
            if ready:
                summaries = a_summary, item * a_batched, b_summary, item * b_batched
                total, doubtful = unscaled(total, rows, columns, summaries, (m, n, k))
                tl.store(doubt, doubtful)
                ready = doubtful == 0
        if ready:
            _finish(total, rows, columns, ending, C, EPILOGUE, ACTIVATION)


def portable_launch(problem: Problem, gpu: Gpu, config: Config, only_doubtful: bool = False) -> Launch:
    """A launch that takes the addresses of a, b and c, and then the shared arguments."""
    a_form, b_form = (form_of(x, problem.operand_dtype.itemsize) for x in (problem.a, problem.b))
    block_m, block_n, warps = config["block_m"], config["block_n"], portable_warps(config, problem)
    plan, tiles_m = schedule(config, problem), -(-problem.m // block_m)
    a, b = (x._replace(batch_strides=(x.plane,)) if problem.halved else x for x in (problem.a, problem.b))
    return bind(
        portable_matmul,
        gpu,
        plan.programs,
        [*(Pointer(problem.operand_dtype, x.aligned) for x in (problem.a, problem.b)), *shared_leading(problem)],
        *shared_constants(problem),
        *(view_of(a, problem.batch, a_form), view_of(b, problem.batch, b_form)),
        *(tiles_m, -(-problem.n // block_n), min(config["group"], tiles_m), plan.parts),
        *(a_form, b_form, (block_m, block_n, config["block_k"], warps)),
        config["operands"]
        if config["operands"] in ("halves", "widened")
        else "tf32"
        if problem.precision == "tf32"
        else "ieee",
        *(plan.parts > 1, slice_of(config, problem), only_doubtful, gpu.hopper),
        num_warps=warps,
        num_stages=config["stages"],
        launch_pdl=gpu.hopper,
    )
