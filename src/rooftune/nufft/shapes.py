"""Which data and outputs a plan takes. It is plain Python on shapes and types, which `torch.compile` can follow."""

import math
from collections.abc import Sequence

import torch

from rooftune.core.arrays import dtype_name
from rooftune.nufft.problem import Problem, Shape


def batch_axes(shape: Sequence[int], item: Shape, planned: int) -> Shape:
    """The axes before the item's. As in cuFINUFFT, data with the planned number of elements may have any shape."""
    batch = tuple(shape[: -len(item)])
    if tuple(shape[-len(item) :]) == item:
        return batch
    if math.prod(shape) != planned * math.prod(item):
        wanted = ", ".join(map(str, item))
        raise TypeError(f"data must have shape {(planned, *item)}, or (any batch, {wanted}); got {tuple(shape)}")
    return batch if math.prod(batch) == planned else (planned,) * (planned != 1)


def check_sets(sets: int, data: torch.Tensor, out: torch.Tensor | None) -> None:
    for name, tensor in (("data", data), ("out", out)):
        if tensor is not None and (tensor.ndim < 2 or len(tensor) != sets):
            raise TypeError(f"{name} needs a first axis for the {sets} sets of points; got shape {tuple(tensor.shape)}")


def result_type(problem: Problem, data: torch.Tensor, out: torch.Tensor | None, real: bool) -> torch.dtype:
    part = torch.float32 if problem.dtype == torch.complex64 else torch.float64
    if data.dtype not in (problem.dtype, part):
        raise TypeError(f"data is {dtype_name(data.dtype)}, and the plan is {dtype_name(problem.dtype)}")
    dtype = part if real else problem.dtype
    if out is not None and out.dtype != dtype:
        hint = "; real=True asks for its real part" if out.dtype == part else ""
        raise TypeError(f"out is {dtype_name(out.dtype)}, and the result is {dtype_name(dtype)}{hint}")
    return dtype


def check_out(out: torch.Tensor | None, shape: Shape) -> None:
    if out is not None and out.shape != shape:
        raise TypeError(f"out must have shape {shape}; got {tuple(out.shape)}")
