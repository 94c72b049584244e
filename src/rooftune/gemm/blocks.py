"""Addressing blocks of a strided matrix, for the plain Triton kernels.

A matrix reaches a kernel as a view, (rows, columns, row stride, column stride, batch sizes, batch strides), and a
form, (vector, run). The run says along which axis the stride is 1. Sizes along it and all other strides are
multiples of the vector, and arrive divided by it. Multiplying in the kernel tells the compiler how wide it may load.
"""

import triton
import triton.language as tl

from rooftune.gemm.problem import Form, Operand


def matrix_of(x: Operand, form: Form) -> tuple[int, int, int, int]:
    vector, run = form
    rows, columns = x.rows // (vector if run == "columns" else 1), x.columns // (vector if run == "rows" else 1)
    return rows, columns, x.row_stride // vector, x.column_stride // vector


def view_of(x: Operand, batch: tuple[int, ...], form: Form = (1, "neither")) -> tuple:
    """Triton compiles anew for each integer in a tuple that is 1 or a multiple of 16. So each goes as 2n + 3."""
    groups = matrix_of(x, form), batch, [step // form[0] for step in x.batch_strides]
    matrix, *batches = (tuple(2 * n + 3 for n in group) for group in groups)
    return (*matrix, *batches)


@triton.jit
def opened(base: tl.tensor, view: tl.tuple, item: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """One matrix of a batch: its address, and its sizes and strides."""
    sizes, strides = view[4], view[5]
    item = item.to(tl.int64)
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += item % ((sizes[axis] >> 1) - 1) * ((strides[axis] >> 1) - 1)
        item //= (sizes[axis] >> 1) - 1
    offset += item * ((strides[0] >> 1) - 1)
    return base + offset * VECTOR, (view[0] >> 1) - 1, (view[1] >> 1) - 1, (view[2] >> 1) - 1, (view[3] >> 1) - 1


@triton.jit
def along(matrix: tl.tuple, index: tl.tensor, AXIS: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The offsets of some rows (axis 0) or columns (axis 1), and which lie inside."""
    if FORM[1] == ("rows" if AXIS == 1 else "columns"):
        return index, index < matrix[1 + AXIS] * FORM[0]
    else:
        return index.to(tl.int64) * matrix[3 + AXIS] * FORM[0], index < matrix[1 + AXIS]


@triton.jit
def block(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Pointers to a block, and which lie inside."""
    down, row_inside = along(matrix, rows, 0, FORM)
    across, column_inside = along(matrix, columns, 1, FORM)
    return matrix[0] + down[:, None] + across[None, :], row_inside[:, None] & column_inside[None, :]
