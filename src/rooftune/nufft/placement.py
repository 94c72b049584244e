"""A plan's points: one set for all transforms, or a set for each item of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rooftune.nufft.arguments import make_point_set
from rooftune.nufft.batch import Batch
from rooftune.nufft.problem import Problem
from rooftune.nufft.transform import Transform

Tensor = torch.Tensor


class Placement:
    lent = False
    """Whether an operator has used it since it got its points, so that a backward pass may still need them."""

    spoilt = False
    """Whether the last `set_points` was cut short, when it may have overwritten some of the old points."""

    hooked = recomputed = False
    """Whether it got its points under hooks on saved tensors, and during a backward pass. A checkpoint that sets
    points does the first when it runs, and the second when it runs again."""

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
            given: Any = [make_point_set(problem, *item) for item in items]
        else:
            given = make_point_set(problem, points, targets)
        target = self._batch if sets else self._single
        try:
            target.set_points(given, check)
        except BaseException as error:
            self.spoilt |= not isinstance(error, ValueError)
            raise
        self.target, self.spoilt, self.recomputed = target, False, torch._C._current_graph_task_id() >= 0
        self.hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None

    def snapshot(self) -> "Placement":
        copy = Placement(None)
        copy.target, copy.hooked, copy.recomputed = self.target.snapshot(), self.hooked, self.recomputed
        return copy
