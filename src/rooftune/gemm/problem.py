"""A matrix product in the form that kernels see: one batch shape, M, N, K and strided operands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, dtype_name, same_device, same_dtype
from rooftune.core.declaration import Cost
from rooftune.core.gpu import Gpu, gpu_of
from rooftune.core.keys import bucket
from rooftune.core.views import Shape, check_output, collapse
from rooftune.gemm.activations import Activation, find

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Form = tuple[int, str]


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

    @property
    def plane(self) -> int:
        """The elements of one matrix of a padded copy."""
        return self.rows * self.row_stride if self.column_stride == 1 else self.columns * self.column_stride

    def padded(self) -> "Operand":
        """A dense float16 or bfloat16 copy, whose stored rows start on cache lines unless they are short."""
        stored = self.stored
        unit = 64 if stored.columns >= 1024 else 8
        pitch = -(-stored.columns // unit) * unit
        copy = Operand(stored.rows, stored.columns, pitch, 1, (stored.rows * pitch * any(self.batch_strides),), True)
        return copy.T if self.column_major else copy

    def vector(self, itemsize: int) -> int:
        """The most elements that every stored row can be read in at once, given where the rows start."""
        stored = self.stored
        if not self.aligned or (stored.columns > 1 and stored.column_stride != 1):
            return 1
        return math.gcd(16 // itemsize, stored.row_stride if stored.rows > 1 else 0, *self.batch_strides)


def form_of(x: Operand, itemsize: int) -> Form:
    """The widest access, and the axis along which memory runs. See blocks.py."""
    stored = x.stored
    run = "neither" if stored.columns > 1 and stored.column_stride != 1 else "columns" if x.column_major else "rows"
    vector = math.gcd(x.vector(itemsize), stored.columns)
    while stored.columns >= 1 << 31 and stored.columns // vector < 1 << 30:  # it would travel in 32 bits, and overflow
        vector //= 2
    return vector, run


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
    out_dtype: torch.dtype
    precision: str | None = None
    """For float32: "ieee", "tf32", or None for any way that is as accurate as "ieee"."""
    bias: Operand | None = None
    bias_dtype: torch.dtype | None = None
    activation: Activation | None = None
    scaled: bool = False
    accumulating: bool = False
    """Whether alpha is not 1, and whether beta is not 0."""
    halved: bool = False
    """Whether a and b are no longer the caller's float32 operands, but their float16 halves."""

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

    @property
    def operand_dtype(self) -> torch.dtype:
        return torch.float16 if self.halved else self.dtype

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def elements(self, x: Operand) -> int:
        """How many different ones an operand has."""
        sizes, strides = (*self.batch, x.rows, x.columns), (*x.batch_strides, x.row_stride, x.column_stride)
        return math.prod(size if step else min(size, 1) for size, step in zip(sizes, strides, strict=True))

    def count(self, x: Operand) -> int:
        """How many matrices a copy of an operand has."""
        return self.batches if any(x.batch_strides) else 1

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.batches * -(-self.m // block_m) * -(-self.n // block_n)

    def key(self) -> str:
        words = [
            dtype_name(self.dtype),
            "x".join(str(bucket(size, per_octave=4)) for size in (self.batches, self.m, self.n, self.k)),
            "".join("t" if operand.column_major else "n" for operand in (self.a, self.b)),
            f"align{min(x.vector(self.dtype.itemsize) for x in (self.a, self.b)) * self.dtype.itemsize}",
            f"out={dtype_name(self.out_dtype)}" * (self.out_dtype != self.dtype),
            self.precision,
            self.activation and self.activation.name,
        ]
        return " ".join(filter(None, words))

    def cost(self) -> Cost:
        """The roof of float32 by halves is a third of float16's."""
        moved = (self.elements(self.a) + self.elements(self.b)) * self.dtype.itemsize
        moved += self.elements(self.c) * self.out_dtype.itemsize * (1 + self.accumulating)
        flops = 2 * self.batches * self.m * self.n * self.k
        if self.dtype != torch.float32 or self.precision == "ieee":
            return Cost(moved, flops, self.dtype)
        return Cost(moved, flops, torch.float16, slowdown=2 if self.precision == "tf32" else 3)

    def tolerance(self) -> float:
        return tolerance(self.dtype, self.out_dtype, self.k) + (2e-3 if self.precision == "tf32" else 0)


def tolerance(dtype: torch.dtype, out_dtype: torch.dtype, k: int) -> float:
    """One rounding of the result, and K roundings in the accumulator, which tensor cores all make one way."""
    drift = math.sqrt(k) + (k / 32 if dtype.itemsize == 2 else 0)
    return torch.finfo(out_dtype).eps + torch.finfo(torch.promote_types(dtype, torch.float32)).eps * (drift + 4)


def tf32_is_on() -> bool:
    """What `torch.backends.cuda.matmul.fp32_precision` says, without the microsecond that its look-up takes."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def _result_type(dtype: torch.dtype, out: torch.Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None and out_dtype not in DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; the supported types are {', '.join(map(str, DTYPES))}")
    if out is not None and out.dtype != (out_dtype or dtype):
        raise TypeError(
            f"out is {dtype_name(out.dtype)}, and the result is {dtype_name(out_dtype or dtype)}; see out_dtype="
        )
    return out_dtype or dtype


def result_shape(a: Sequence[int], b: Sequence[int]) -> tuple[Shape, Shape]:
    """The batch shape and the whole shape of `torch.matmul`'s result."""
    mismatch = f"cannot multiply shapes {tuple(a)} and {tuple(b)}"
    if not (a and b):
        raise ValueError(f"{mismatch}: both need at least one dimension")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"{mismatch}: the inner dimensions are {a[-1]} and {b[-2 if len(b) > 1 else 0]}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{mismatch}: the batch dimensions do not broadcast") from None
    return batch, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def describe(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: torch.dtype | None = None,
    bias: Any = None,
    activation: Any = None,
    alpha: float = 1,
    beta: float = 0,
    precision: str | None = None,
) -> Problem:
    """Check a call as `torch.matmul` would, and reduce it to a `Problem`."""
    a, b = as_tensor(a, "a"), as_tensor(b, "b")
    more = {name: as_tensor(x, name) for name, x in (("out", out), ("bias", bias)) if x is not None}
    out, bias = more.get("out"), more.get("bias")
    device, dtype = same_device({"a": a, "b": b, **more}), same_dtype({"a": a, "b": b}, DTYPES)
    out_dtype = _result_type(dtype, out, out_dtype)
    if precision not in (None, "ieee", "tf32"):
        raise ValueError(f'precision must be None, "ieee" or "tf32"; got {precision!r}')
    if beta != 0 and out is None:
        raise ValueError("beta scales the existing out, and needs one")
    batch, shape = result_shape(a.shape, b.shape)
    if out is not None:
        check_output(out, shape)
    results = [torch.empty(shape, device="meta") if out is None else out]
    if bias is not None:
        same_dtype({"bias": bias}, DTYPES)
        if bias.ndim > len(shape) or any(x not in (1, y) for x, y in zip(bias.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(f"bias has shape {tuple(bias.shape)}, which does not broadcast to the result's {shape}")
        results.append(bias.expand(shape))
    results = [x.unsqueeze(-1) if b.ndim == 1 else x for x in results]
    results = [x.unsqueeze(-2) if a.ndim == 1 else x for x in results]
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b

    views = left.expand(*batch, *left.shape[-2:]), right.expand(*batch, *right.shape[-2:]), *results
    batch, steps = collapse(batch, *(view.stride()[:-2] for view in views))
    x, y, *ends = (
        Operand(*view.shape[-2:], *view.stride()[-2:], step if batch != (1,) else (0,), view.data_ptr() % 16 == 0)  # type: ignore[call-arg]
        for view, step in zip(views, steps, strict=True)
    )
    swapped = ends[0].column_major and (ends[0].columns > 1 or ends[0].rows > 1)
    if swapped:
        x, y, ends = y.T, x.T, [end.T for end in ends]
    batch, x, y, ends = _fold_batch(batch, x, y, ends)
    return Problem(
        *(gpu_of(device), dtype, shape, batch, x, y, ends[0], swapped, out_dtype),
        precision=(precision or ("tf32" if tf32_is_on() else None)) if dtype == torch.float32 else None,
        bias=ends[1] if bias is not None else None,
        bias_dtype=bias.dtype if bias is not None else None,
        activation=find(activation),
        scaled=alpha != 1,
        accumulating=beta != 0,
    )


def _fold_batch(
    batch: Shape, a: Operand, b: Operand, ends: list[Operand]
) -> tuple[Shape, Operand, Operand, list[Operand]]:
    """Matrices of A that follow each other in memory and share one B are one taller matrix."""
    *outer, count = batch
    stacked = a.rows == 1 or all(x.batch_strides[-1] == x.rows * x.row_stride for x in (a, *ends))
    if count <= 1 or not a.rows or b.batch_strides[-1] or not stacked:
        return batch, a, b, ends
    taller = [x._replace(rows=x.rows * count, row_stride=x.batch_strides[-1] // x.rows) for x in (a, *ends)]
    b, a, *ends = (x._replace(batch_strides=x.batch_strides[:-1] or (0,)) for x in (b, *taller))
    return tuple(outer) or (1,), a, b, ends
