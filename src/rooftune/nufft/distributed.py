"""One transform over several processes of `torch.distributed`. Each rank holds a share of the points.

The modes, or type 3's targets, are the same on every rank, and so are their gradients. Going to them is a local
transform and a sum over the ranks. Coming from them is local, and the sum falls to the backward pass.
"""

from typing import Any

import torch
import torch.distributed as dist

from rooftune.core.arrays import as_tensor
from rooftune.core.views import is_lazy
from rooftune.nufft import plan

__all__ = ["Plan"]

Tensor = torch.Tensor


def _add_up(values: Tensor, group: Any) -> Tensor:
    dist.all_reduce(torch.view_as_real(values) if values.is_complex() else values, group=group)
    return values


class _Sum(torch.autograd.Function):
    """From each rank's part to the whole on all."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _add_up(part.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Share.apply(gradient, ctx.group), None


class _Share(torch.autograd.Function):
    """From the whole on all to each rank's own use of it."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


class Plan(plan.Plan):
    """A `rooftune.nufft.Plan` whose `setpts` takes this rank's points. Every rank of `group` makes the same calls."""

    def __init__(self, *arguments: Any, group: Any = None, **options: Any) -> None:
        if not dist.is_initialized():
            raise RuntimeError("start the program with torchrun, and call torch.distributed.init_process_group first")
        if dist.get_rank(group) < 0:
            raise ValueError("this rank is not in the plan's group")
        super().__init__(*arguments, **options)
        self._group = group

    def _set_points(self, given_points: tuple, given_targets: tuple, check: bool) -> None:
        targets = (x if x is None else _Share.apply(as_tensor(x, "a target"), self._group) for x in given_targets)
        super()._set_points(given_points, tuple(targets), check)

    def _apply(self, data: Tensor, out: Tensor | None, adjoint: bool, real: bool) -> Tensor:
        if self._problem.reverses(adjoint):
            return super()._apply(_Share.apply(data, self._group), out, adjoint, real)
        if data.ndim == 1 and self.n_trans > 1 and self._counts:
            # cuFINUFFT's flat batch. A rank with no points cannot tell it from a single transform.
            flat = _add_up(data.new_full((1,), len(data) > self._counts[1], dtype=torch.int32), self._group)
            data = data.view(self.n_trans, 0) if not len(data) and flat.item() else data
        part = super()._apply(data, out, adjoint, real)
        if part.is_contiguous() and not (part.requires_grad or is_lazy(part)):
            return _add_up(part, self._group)
        whole = _Sum.apply(part, self._group)
        return whole if out is None else out.copy_(whole)

    def _sibling(self, modes: tuple[int, ...], eps: float, isign: int, dtype: torch.dtype, **options: Any) -> "Plan":
        options |= {"deterministic": self._problem.deterministic, "group": self._group}
        return Plan(1, modes, 1, eps, isign, dtype, **options)
