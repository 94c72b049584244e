"""Which data and outputs a plan takes. It is plain Python on shapes and types, which `torch.compile` can follow."""

import math
from collections.abc import Sequence

import torch

from rooftune.core.arrays import dtype_name
from rooftune.nufft.problem import Problem, Shape


def _batch_axes(shape: Sequence[int], item: Shape, planned: int) -> Shape:
    """The axes before the item's. As in cuFINUFFT, data with the planned number of elements may have any shape."""
    batch = tuple(shape[: -len(item)])
    if tuple(shape[-len(item) :]) == item:
        return batch
    if math.prod(shape) != planned * math.prod(item):
        raise TypeError(f"data must have shape {item}, with any batch axes in front; got {tuple(shape)}")
    return batch if math.prod(batch) == planned else () if planned == 1 else (planned,)


def check_sets(sets: int, data: torch.Tensor, out: torch.Tensor | None) -> None:
    for name, tensor in (("data", data), ("out", out)):
        if tensor is not None and (tensor.ndim < 2 or len(tensor) != sets):
            raise TypeError(f"{name} needs a first axis for the {sets} sets of points; got shape {tuple(tensor.shape)}")


def result_type(problem: Problem, data: torch.Tensor, out: torch.Tensor | None, real: bool) -> torch.dtype:
    part = problem.real
    if data.dtype not in (problem.dtype, part):
        raise TypeError(f"data is {dtype_name(data.dtype)}, and the plan is {dtype_name(problem.dtype)}")
    dtype = part if real else problem.dtype
    if out is not None and out.dtype != dtype:
        hint = "; real=True asks for its real part" if out.dtype == part else ""
        raise TypeError(f"out is {dtype_name(out.dtype)}, and the result is {dtype_name(dtype)}{hint}")
    return dtype


def batch_and_shape(
    problem: Problem, item: Shape, result: Shape, sets: int, data: torch.Tensor, out: torch.Tensor | None
) -> tuple[Shape, Shape]:
    """The batch axes of each set of points, and the whole result's shape. 0 sets means a single one, with no axis."""
    if sets:
        check_sets(sets, data, out)
    batch = _batch_axes(data.shape[1:] if sets else data.shape, item, problem.transforms)
    shape = (sets, *batch, *result) if sets else (*batch, *result)
    if out is not None and out.shape != shape:
        raise TypeError(f"out must have shape {shape}; got {tuple(out.shape)}")
    return batch, shape
