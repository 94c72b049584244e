"""Strided views: fewest axes, extent in memory, and overlap."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

Shape = tuple[int, ...]

mark_changed = torch._C._increment_version
"""Tell autograd that these tensors were written in place."""


def guard(example: torch.Tensor | None) -> Callable[[Any], bool]:
    """A test that a value is like the example in all but its address and contents.

    That is type, shape, strides, dtype, device, lazy conjugation and `requires_grad`. PyTorch's compiler has
    this test in C++, at a third of the cost of reading those attributes.
    """
    if example is None:
        return functools.partial(operator.is_, None)
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(example, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values are not those in its memory: a conjugate or negated view, or autograd's stand-in for zeros."""
    return tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()


def materialised(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a copy if it is lazy."""
    return tensor.clone() if is_lazy(tensor) else tensor


def collapse(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Shape, tuple[Shape, ...]]:
    """Merge neighbouring axes that are one run in every view. At least one axis is left."""
    axes: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and all(outer == size * inner for outer, inner in zip(axes[-1][1:], steps, strict=True)):
            size *= axes.pop()[0]
        axes.append((size, *steps))
    sizes, *merged = zip(*(axes or [(1,) * (1 + len(strides))]), strict=True)
    return sizes, tuple(merged)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def extent_bytes(tensor: torch.Tensor) -> int:
    return extent(tensor.shape, tensor.stride()) * tensor.element_size()


def overlaps(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether two views' address ranges meet. Interleaved views do, though they share no element."""
    return x.data_ptr() < y.data_ptr() + extent_bytes(y) and y.data_ptr() < x.data_ptr() + extent_bytes(x)


def check_output(out: torch.Tensor, shape: Sequence[int], name: str = "out") -> None:
    """Refuse an output of the wrong shape, or one whose elements share memory."""
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(out.shape)}, and the result has shape {tuple(shape)}")
    reach = 0
    for step, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
        if size > 1 and step <= reach:
            raise ValueError(f"{name} has elements that share memory (strides {out.stride()}); pass a plain array")
        reach += (size - 1) * step
