"""The portable kernel of `grouped_matmul`.

The table of matrices travels in the launch's own arguments. So nothing is copied to the GPU beforehand, and a
captured graph holds all that it needs.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.gemm.blocks import block, matrix_of
from rooftune.gemm.portable import accumulate
from rooftune.gemm.problem import Form, Operand, form_of
from rooftune.gemm.space import PER_LAUNCH, table_length
from rooftune.gemm.tiling import tile_position

_WIDE = tl.constexpr((1 << 62) + 3)
"""Added to each number in a table, so that Triton compiles for one type and assumes nothing of the value."""


@triton.jit
def _pick(table: tl.tuple, which: tl.tensor, FIELD: tl.constexpr, FIELDS: tl.constexpr) -> tl.tensor:
    value = table[FIELD]
    for entry in tl.static_range(1, len(table) // FIELDS):
        value = tl.where(which == entry, table[entry * FIELDS + FIELD], value)
    return (value - _WIDE) >> 1


@triton.jit
def _address(
    like: tl.tensor, addresses: tl.tuple, which: tl.tensor, SIDE: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    base = _pick(addresses, which, SIDE, 3).to(like.dtype)
    if VECTOR > 1:
        base = tl.multiple_of(base, VECTOR * like.dtype.element_ty.primitive_bitwidth // 8)
    return base


@triton.jit
def _matrix(
    like: tl.tensor, addresses: tl.tuple, views: tl.tuple, which: tl.tensor, SIDE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    base = _address(like, addresses, which, SIDE, FORM[0])
    rows, columns = _pick(views, which, 4 * SIDE, 9), _pick(views, which, 4 * SIDE + 1, 9)
    down, across = _pick(views, which, 4 * SIDE + 2, 9), _pick(views, which, 4 * SIDE + 3, 9)
    return base, rows.to(tl.int32), columns.to(tl.int32), down, across


@triton.jit
def grouped_products(
    c: tl.tensor,
    addresses: tl.tuple,
    views: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A product has three addresses and nine numbers: two views and its first tile. c only gives the type."""
    which = tl.program_id(0) * 0
    for entry in tl.static_range(1, len(views) // 9):
        which += (2 * tl.program_id(0).to(tl.int64) + _WIDE >= views[9 * entry + 8]).to(tl.int32)
    a, b = _matrix(c, addresses, views, which, 0, A), _matrix(c, addresses, views, which, 1, B)
    m, k = a[1] * (A[0] if A[1] == "columns" else 1), a[2] * (A[0] if A[1] == "rows" else 1)
    n = b[2] * (B[0] if B[1] == "rows" else 1)
    tile = tl.program_id(0) - _pick(views, which, 8, 9).to(tl.int32)
    _, row, column = tile_position(tile, tl.cdiv(m, TILE[0]), tl.cdiv(n, TILE[1]), 8)
    rows = row.to(tl.int64) * TILE[0] + tl.arange(0, TILE[0])
    columns = column.to(tl.int64) * TILE[1] + tl.arange(0, TILE[1])
    total = accumulate(a, b, (0, 0), rows, columns, (k * 0, tl.cdiv(k, TILE[2])), A, B, TILE[2], "ieee")
    out = _address(c, addresses, which, 2, C[0]), m, n // C[0], n // C[0], 1
    pointers, inside = block(out, rows, columns, C)
    tl.store(pointers, total, inside)


def _common_form(operands: Sequence[Operand], itemsize: int) -> Form:
    forms = [form_of(x, itemsize) for x in operands]
    alike = len({run for _, run in forms}) == 1
    return (math.gcd(*(vector for vector, _ in forms)), forms[0][1]) if alike else (1, "neither")


def portable_products(pairs: Sequence[tuple[Operand, Operand]], dtype: torch.dtype, gpu: Gpu, config: Config) -> Launch:
    """A launch that takes the lists of the addresses of a, b and c."""
    tile, wide = config["tile"], _WIDE.value
    shapes = [(a.rows, b.columns) for a, b in pairs]
    c_form = math.gcd(16 // dtype.itemsize, *(n for _, n in shapes)), "rows"
    live, launches = [i for i, shape in enumerate(shapes) if all(shape)], []
    a_form, b_form = (_common_form([pairs[i][side] for i in live], dtype.itemsize) for side in (0, 1))
    for start in range(0, len(live), PER_LAUNCH):
        members, tiles = live[start : start + PER_LAUNCH], 0
        views: list[int] = []
        for i in members:
            views += *matrix_of(pairs[i][0], a_form), *matrix_of(pairs[i][1], b_form), tiles
            tiles += -(-shapes[i][0] // tile[0]) * -(-shapes[i][1] // tile[1])
        spare = table_length(len(members)) - len(members)
        table = tuple(2 * number + wide for number in (*views, *[tiles] * 9 * spare))
        launch = bind(
            grouped_products,
            gpu,
            tiles,
            [Pointer(dtype), (wide,) * (len(table) // 3)],
            *(table, a_form, b_form, c_form, tile),
            num_warps=8 if tile[0] * tile[1] >= 128 * 128 else 4,
            num_stages=config["stages"],
        )
        launches.append((launch, members, [wide] * 3 * spare))

    def run(a: Sequence[int], b: Sequence[int], c: Sequence[int]) -> None:
        for launch, members, padding in launches:
            launch(0, (*[2 * address + wide for i in members for address in (a[i], b[i], c[i])], *padding))

    return run
