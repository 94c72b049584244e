"""A plan's points: one set for all transforms, or a set for each item of a batch."""

import weakref
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

from rooftune.nufft.arguments import make_point_set
from rooftune.nufft.batch import Batch
from rooftune.nufft.problem import Problem
from rooftune.nufft.transform import Transform

Tensor = torch.Tensor


def _present_checkpoint() -> weakref.ref | None:
    """Each call of `torch.utils.checkpoint` has a function of its own for saving tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return weakref.ref(hooks[0]) if hooks and isinstance(hooks[0], FunctionType) else None


class Placement:
    lent = False
    """Whether an operator has used it since it got its points, so that a backward pass may still need them."""

    _checkpoint: weakref.ref | None = None

    def __init__(self, config: Mapping[str, Any] | None) -> None:
        self._single, self._batch = Transform(config), Batch(config)
        self.target: Transform | Batch = self._single

    @property
    def items(self) -> list[Transform]:
        return self.target.items if isinstance(self.target, Batch) else [self.target]

    def set_points(self, problem: Problem, points: Sequence[Tensor], targets: Sequence[Tensor], check: bool) -> None:
        """The coordinates have been checked. Where points or targets have one dimension, all sets share them."""
        sets = max(len(side[0]) if side and side[0].ndim == 2 else 0 for side in (points, targets))
        if sets:
            sides = [[x.expand(sets, -1) for x in side] for side in (points, targets)]
            items = ([[x[index] for x in side] for side in sides] for index in range(sets))
            self._batch.set_points([make_point_set(problem, *item) for item in items], check)
        else:
            self._single.set_points(make_point_set(problem, points, targets), check)
        self.target, self._checkpoint = self._batch if sets else self._single, _present_checkpoint()

    def is_from_this_checkpoint(self) -> bool:
        """If so, running the checkpoint's function again sets the same points again."""
        return self._checkpoint is not None and self._checkpoint == _present_checkpoint()

    def snapshot(self) -> "Placement":
        copy = Placement(None)
        copy.target = self.target.snapshot()
        return copy
