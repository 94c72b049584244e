"""Transforms whose items each have their own points."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rooftune.core.views import check_output, overlaps
from rooftune.core.workspace import capture_id
from rooftune.nufft.problem import PointSet, unusable, usable
from rooftune.nufft.shapes import batch_and_shape, result_type
from rooftune.nufft.transform import Transform, pipeline_for

Tensor = torch.Tensor


class Batch:
    """A `Transform` for each set of points. They share one pipeline, and take turns on the stream."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.wanted_config = config
        self.items: list[Transform] = []
        self._made: list[Transform] = []
        """Those beyond the present sets too, whose memory a CUDA graph may read."""

    def set_points(self, sets: Sequence[PointSet], check: bool) -> None:
        """If any set is refused, all keep their old points."""
        gpu, farthest = sets[0].problem.gpu, sets[0].problem.farthest
        if check and not (gpu and capture_id(gpu.index)):
            axes = tuple(map(torch.stack, zip(*(given.points for given in sets), strict=True)))
            if not all(usable(values, farthest).all() for values in axes):
                raise unusable(axes, farthest)
        self._made += [Transform(self.wanted_config) for _ in sets[len(self._made) :]]
        for given in sets if gpu else ():
            pipeline_for(given, self.wanted_config)  # which may refuse the config, or a type 3's size
        self.items = [item.set_points(given, check=False) for item, given in zip(self._made, sets, strict=False)]

    def snapshot(self) -> "Batch":
        copy = Batch(self.wanted_config)
        copy.items = [item.snapshot() for item in self.items]
        return copy

    def coordinates(self) -> Tensor:
        return torch.stack([item.coordinates() for item in self.items], 1)

    def execute(self, data: Tensor, out: Tensor | None = None, adjoint: bool = False, real: bool = False) -> Tensor:
        given = self.items[0].given
        assert given is not None
        problem = given.problem
        (item, result), dtype = given.shapes(adjoint), result_type(problem, data, out, real)
        _, shape = batch_and_shape(problem, item, result, len(self.items), data, out)
        if out is None:
            out = data.new_empty(shape, dtype=dtype)
        elif overlaps(data, out):
            data = data.clone()
        check_output(out, shape)
        for transform, source, target in zip(self.items, data, out, strict=True):
            transform.execute(source, target, adjoint, real)
        return out
