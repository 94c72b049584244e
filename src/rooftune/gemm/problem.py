"""A matrix product in the form that kernels see: one batch shape, M, N, K and three strided operands."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, dtype_name, same_device, same_dtype
from rooftune.core.declaration import Cost
from rooftune.core.gpu import Gpu, gpu_of
from rooftune.core.keys import bucket
from rooftune.core.views import Shape, check_output, collapse

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Operand(NamedTuple):
    """A batch of matrices. Strides count elements."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: Shape
    aligned: bool
    """Whether it starts on a multiple of 16 bytes."""

    @property
    def T(self) -> "Operand":
        return Operand(self.columns, self.rows, self.column_stride, self.row_stride, self.batch_strides, self.aligned)

    @property
    def column_major(self) -> bool:
        """Whether neighbours in a column are closer in memory than neighbours in a row."""
        if self.rows == 1 or self.columns == 1:
            return self.rows > 1 and self.row_stride == 1 and self.column_stride != 1
        return self.row_stride < self.column_stride

    @property
    def stored(self) -> "Operand":
        """The matrix as it lies in memory: this one or its transpose."""
        return self.T if self.column_major else self

    def vector(self, itemsize: int) -> int:
        """The most elements that every stored row can be read in at once, given where the rows start."""
        stored = self.stored
        if not self.aligned or (stored.columns > 1 and stored.column_stride != 1):
            return 1
        return math.gcd(16 // itemsize, stored.row_stride if stored.rows > 1 else 0, *self.batch_strides)


class Problem(NamedTuple):
    gpu: Gpu | None
    dtype: torch.dtype
    shape: Shape
    """The result's, as the caller sees it."""
    batch: Shape
    a: Operand
    b: Operand
    c: Operand
    swapped: bool
    """Whether this is Cᵀ = Bᵀ·Aᵀ of the caller's product, so that the kernels write along rows."""

    @property
    def m(self) -> int:
        return self.c.rows

    @property
    def n(self) -> int:
        return self.c.columns

    @property
    def k(self) -> int:
        return self.a.columns

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batches * -(-self.m // block_m) * -(-self.n // block_n)

    def key(self) -> str:
        sizes = "x".join(str(bucket(size)) for size in (self.batches, self.m, self.n, self.k))
        layout = "".join("t" if operand.column_major else "n" for operand in (self.a, self.b))
        vector = min(operand.vector(self.dtype.itemsize) for operand in (self.a, self.b, self.c))
        return f"{dtype_name(self.dtype)} {sizes} {layout} align{vector * self.dtype.itemsize}"

    def cost(self) -> Cost:
        elements = sum(
            x.rows * x.columns * math.prod(size for size, step in zip(self.batch, x.batch_strides, strict=True) if step)
            for x in (self.a, self.b, self.c)
        )
        return Cost(elements * self.dtype.itemsize, 2 * self.batches * self.m * self.n * self.k, self.dtype)

    def tolerance(self) -> float:
        """One rounding of the result, and a random walk of K roundings in the accumulator."""
        accumulator = torch.finfo(torch.promote_types(self.dtype, torch.float32))
        return torch.finfo(self.dtype).eps + accumulator.eps * math.sqrt(self.k)


def describe(a: Any, b: Any, *, out: Any = None) -> Problem:
    """Check a call as `torch.matmul` would, and reduce it to a `Problem`."""
    named = {
        name: as_tensor(x, name) for name, x in (("a", a), ("b", b), ("out", out)) if name != "out" or x is not None
    }
    device, dtype = same_device(named), same_dtype(named, DTYPES)
    a, b, out = named["a"], named["b"], named.get("out")
    mismatch = f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{mismatch}: both need at least one dimension")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), (depth, n) = left.shape[-2:], right.shape[-2:]
    if k != depth:
        raise ValueError(f"{mismatch}: the inner dimensions are {k} and {depth}")
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise ValueError(f"{mismatch}: the batch dimensions do not broadcast") from None
    shape = (*batch, *([m] if a.ndim > 1 else []), *([n] if b.ndim > 1 else []))
    if out is None:
        result = torch.empty((*batch, m, n), dtype=dtype, device="meta")
    else:
        check_output(out, shape)
        result = out.unsqueeze(-1) if b.ndim == 1 else out
        result = result.unsqueeze(-2) if a.ndim == 1 else result

    views = left.expand(*batch, m, k), right.expand(*batch, k, n), result
    batch, steps = collapse(batch, *(view.stride()[:-2] for view in views))
    if batch == (1,):
        steps = ((0,),) * 3
    x, y, z = (
        Operand(view.shape[-2], view.shape[-1], view.stride(-2), view.stride(-1), step, view.data_ptr() % 16 == 0)
        for view, step in zip(views, steps, strict=True)
    )
    swapped = z.column_major and n > 1
    if swapped:
        x, y, z = y.T, x.T, z.T
    return _fold_batch(Problem(gpu_of(device), dtype, shape, batch, x, y, z, swapped))


def _fold_batch(problem: Problem) -> Problem:
    """Matrices of A that follow each other in memory and share one B are one taller matrix."""
    *outer, count = problem.batch
    a, b, c = problem.a, problem.b, problem.c
    stacked = problem.m == 1 or all(x.batch_strides[-1] == x.rows * x.row_stride for x in (a, c))
    if count <= 1 or not problem.m or b.batch_strides[-1] or not stacked:
        return problem
    a, c = (x._replace(rows=x.rows * count, row_stride=x.batch_strides[-1] // x.rows) for x in (a, c))
    a, b, c = (x._replace(batch_strides=x.batch_strides[:-1] or (0,)) for x in (a, b, c))
    return problem._replace(batch=tuple(outer) or (1,), a=a, b=b, c=c)
