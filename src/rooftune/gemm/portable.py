"""The matrix product for every shape, alignment and GPU."""

import math

import triton
import triton.language as tl

from rooftune.core import toolchain
from rooftune.core.device import await_previous_kernel, offset_of
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.gemm.problem import Operand, Problem
from rooftune.gemm.space import portable_warps
from rooftune.gemm.tiling import tile_position


@triton.jit
def _along(index: tl.tensor, size: tl.tensor, stride: tl.tensor, RUN: tl.constexpr, VECTOR: tl.constexpr) -> tl.tuple:
    """Offsets along one axis, and which lie inside. `RUN` marks the axis whose stride is 1.

    Sizes and strides arrive divided by `VECTOR`. Multiplying here tells the compiler how wide it may load.
    """
    if RUN:
        return index, index < size * VECTOR
    else:
        return index * stride * VECTOR, index < size


@triton.jit
def _block(base: tl.tensor, matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Pointers to a block of a matrix, and which rows and columns lie inside."""
    down, row_inside = _along(rows, matrix[0], matrix[2], FORM[1] == "columns", FORM[0])
    across, column_inside = _along(columns, matrix[1], matrix[3], FORM[1] == "rows", FORM[0])
    return base + down[:, None] + across[None, :], row_inside[:, None], column_inside[None, :]


@triton.jit(do_not_specialize=["tiles_m", "tiles_n", "group", "k"])
def portable_matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    k: tl.tensor,
    batch: tl.tuple,
    batch_strides: tl.tuple,
    a_matrix: tl.tuple,
    b_matrix: tl.tuple,
    c_matrix: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    item, row, column = tile_position(tl.program_id(0), tiles_m, tiles_n, group)
    item = item.to(tl.int64)
    rows = row.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = column.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    a += offset_of(item, batch, batch_strides[0]) * A[0]
    b += offset_of(item, batch, batch_strides[1]) * B[0]
    c += offset_of(item, batch, batch_strides[2]) * C[0]
    a_block, rows_inside, _ = _block(a, a_matrix, rows, depth.to(tl.int64), A)
    b_block, _, columns_inside = _block(b, b_matrix, depth.to(tl.int64), columns, B)
    a_step, _ = _along(tl.full((), BLOCK_K, tl.int64), 0, a_matrix[3], A[1] == "rows", A[0])
    b_step, _ = _along(tl.full((), BLOCK_K, tl.int64), 0, b_matrix[2], B[1] == "columns", B[0])

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float64 if c.dtype.element_ty == tl.float64 else tl.float32)
    await_previous_kernel(OVERLAP)
    for step in range(tl.cdiv(k, BLOCK_K)):
        reached = step * BLOCK_K + depth
        a_inside = _along(reached, a_matrix[1], 0, A[1] == "rows", A[0])[1]
        b_inside = _along(reached, b_matrix[0], 0, B[1] == "columns", B[0])[1]
        x = tl.load(a_block, rows_inside & a_inside[None, :], 0.0)
        y = tl.load(b_block, b_inside[:, None] & columns_inside, 0.0)
        if WIDEN:
            x, y = x.to(total.dtype), y.to(total.dtype)
        total = tl.dot(x, y, total, input_precision="ieee", out_dtype=total.dtype)
        a_block += a_step
        b_block += b_step

    c_block, c_rows, c_columns = _block(c, c_matrix, rows, columns, C)
    tl.store(c_block, total, c_rows & c_columns)


def _arguments(x: Operand, itemsize: int) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, str]]:
    """An operand's batch strides, matrix and form, in the units that `_along` expects."""
    stored = x.stored
    vector = math.gcd(x.vector(itemsize), stored.columns)
    run = "neither" if stored.columns > 1 and stored.column_stride != 1 else "columns" if x.column_major else "rows"
    matrix = (
        x.rows // (vector if run == "columns" else 1),
        x.columns // (vector if run == "rows" else 1),
        x.row_stride // vector,
        x.column_stride // vector,
    )
    return tuple(step // vector for step in x.batch_strides), matrix, (vector, run)


def portable_launch(problem: Problem, gpu: Gpu, config: Config) -> Launch:
    operands = problem.a, problem.b, problem.c
    batch_strides, matrices, forms = zip(*(_arguments(x, problem.dtype.itemsize) for x in operands), strict=True)
    block_m, block_n = config["block_m"], config["block_n"]
    return bind(
        portable_matmul,
        gpu,
        problem.tiles(block_m, block_n),
        [Pointer(problem.dtype, x.aligned) for x in operands],
        *(-(-problem.m // block_m), -(-problem.n // block_n), config["group"], problem.k),
        *(problem.batch, batch_strides, *matrices, *forms),
        *(block_m, block_n, config["block_k"]),
        toolchain.INTERPRETING,  # the interpreter has no bfloat16 arithmetic
        gpu.hopper,
        num_warps=portable_warps(config, problem),
        num_stages=config["stages"],
        launch_pdl=gpu.hopper,
    )
