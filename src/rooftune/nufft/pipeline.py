"""Placing points and running transforms on the GPU, for one problem and config. It holds no data, so plans share it."""

import ctypes
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch

from rooftune.core import trust
from rooftune.core.gpu import Gpu
from rooftune.core.space import Config, ConfigError
from rooftune.core.workspace import host_flag, wait_for_stream
from rooftune.nufft import records, rule
from rooftune.nufft.phases import Factors
from rooftune.nufft.problem import PointSet, Problem, Way, grids, unusable
from rooftune.nufft.sorting import Arrangement, Axis, Points, split
from rooftune.nufft.space import SPACE
from rooftune.nufft.stage import Stage
from rooftune.nufft.steps import Placed, Step, Steps

Tensor = torch.Tensor

_TURN = 2 * (Fraction(math.pi) + Fraction(1.2246467991473532e-16))
_MOST_WAYS = 16


class Pipeline:
    in_graph = False
    """Whether a CUDA graph may use the FFT plans of its steps, which must then all be kept."""

    def __init__(self, problem: Problem, gpu: Gpu, config: Config, coordinates: torch.dtype | None = None) -> None:
        self.problem, self.gpu, self.config, self.device = problem, gpu, config, gpu.device
        self.data, self.direct = problem.real, config["method"] == "direct"
        counts = problem.points, problem.targets
        self.stages = [
            Stage(gpu, config, grid, count, problem, coordinates or self.data)
            for grid, count in zip(grids(problem, config, short=True) or (), counts, strict=False)
        ]
        first, last = self.stages[0], self.stages[-1]
        self._scales = [split(size / _TURN) for size in last.grid.shape]
        self._factors = [
            Factors(gpu, count, problem.dim, self.data, last.real, window)
            for count, window in zip(counts, (None, first.grid.window), strict=True)
            if problem.type == 3
        ]
        self._steps: dict[Way, dict[str, Step]] = {}
        self._groups: dict[int, int] = {}

    def set_points(self, given: PointSet, check: bool, reuse: Placed | None) -> Placed:
        """Sort the points, over `reuse` if given. If they are refused, `reuse` stays as it was."""
        if self.problem.type == 3:
            return self._set_scattered(given)
        (stage,) = self.stages
        axes = [Axis(values, 0.0, *scale) for values, scale in zip(given.points, self._scales, strict=True)]
        flag = host_flag(self.gpu) if check else None
        tallies = stage.tally(axes, 0 if flag is None else ctypes.addressof(flag))
        if flag is not None:
            wait_for_stream(self.gpu)
            if flag.value:
                raise unusable(given.points, self.problem.farthest)
        return Placed([stage.place(tallies, reuse and reuse.points[0])])

    def _set_scattered(self, given: PointSet) -> Placed:
        first, last = self.stages
        window, sign = first.grid.window, self.problem.sign
        sources, targets, bands = [], [], []
        for axis, span in enumerate(given.spans):
            cells_per_unit = (first.grid.shape[axis] - window.width - 1) / (2 * span.reach)
            sources.append(Axis(given.points[axis], span.centre, cells_per_unit, 0.0))
            scale = last.grid.shape[axis] / _TURN / Fraction(cells_per_unit)
            targets.append(Axis(given.targets[axis], span.target_centre, *split(scale)))
            bands.append(window.upsampling / math.pi / cells_per_unit)
        points = [stage.place(stage.tally(axes), None) for stage, axes in ((first, sources), (last, targets))]
        before = self._factors[0].make(sources, [sign * span.target_centre for span in given.spans], bands)
        return Placed(
            points, (before, self._factors[1].make(targets, [sign * span.centre for span in given.spans], bands))
        )

    def holds(self, placed: Placed, given: PointSet) -> bool:
        """Whether `placed` is what these coordinates give now. The order within a bin varies from sort to sort."""

        def fingerprint(placed: Placed) -> list[int]:
            found = []
            for stage, parts in zip(self.stages, placed.points, strict=True):
                for layout, part in zip(stage.layouts, parts, strict=True):
                    words = part.records.view(torch.int32).view(layout.count, -1)
                    mixed = torch.arange(len(words), device=self.device) * (not layout.sorted)
                    for column in words.T:
                        mixed = (mixed ^ mixed >> 29) * 0x2545F4914F6CDD1D + column
                    found.append(int((mixed * mixed).sum()))
            return found

        return fingerprint(placed) == fingerprint(self.set_points(given, check=False, reuse=None))

    def coordinates(self, placed: Placed) -> Tensor:
        """The points of a type 1 or 2, as [axis, point] in float64. The caller's arrays may have changed since."""
        parts = [records.coordinates(*part) for part in zip(self.stages[0].layouts, placed.points[0], strict=True)]
        return torch.cat([torch.empty(self.problem.dim, 0, dtype=torch.float64, device=self.device), *parts], 1)

    def in_order(self, placed: Placed, in_place: bool) -> Placed:
        """Tiles add up a job's points in their order, so the same bits need the same order."""
        if not self.stages[0].tiled:
            return placed._replace(ordered=True)

        def ordered(layout: Arrangement, part: Points) -> Points:
            found = records.in_order(self.gpu, layout, part)
            return Points(part.records.copy_(found) if in_place else found, part.table)

        stages = zip(self.stages, placed.points, strict=True)
        return Placed([list(map(ordered, stage.layouts, parts)) for stage, parts in stages], placed.factors, True)

    def better_config(self, way: Way) -> Config | None:
        """Another config, if a call gains enough by it to place the points again.

        A call cannot wait for that one's trial, so it is one that needs none.
        """
        try:
            return self._better_config(way)
        except ConfigError:  # the other direction has its own margin of accuracy, and may lack the config
            return None

    def _better_config(self, way: Way) -> Config | None:
        problem, proven = self.problem, trust.proven(self.gpu)
        if self.config["sort"] or problem.type == 3 or problem.spread_only:
            return None
        if self.direct:  # both directions take the same config, and so stay exact adjoints
            asked = problem._replace(type=1, transforms=way.transforms)
            if way.transforms <= problem.transforms or rule.direct_time(asked) < rule.PLACING_AGAIN:
                return None
            other = rule.default(asked, None if proven else {"method": "points"})
            gains = rule.modelled_time(asked, other, self.gpu) < rule.modelled_time(asked, self.config, self.gpu)
            return self._with_passes_for(problem.transforms, other) if gains else None
        if problem.type != 2 or not way.adjoint or not proven:
            return None
        # Spreading wants sorted points. With the same grid and window, the two directions stay exact adjoints.
        config = rule.default(problem._replace(type=1), {x: self.config[x] for x in ("upsampling", "precision")})
        same = [grid[:2] for grid in grids(problem, config, short=True) or ()] == [self.stages[0].grid[:2]]
        return Config(config) if config["sort"] and same else None

    def _config_for(self, transforms: int) -> Config:
        """A call with more transforms than were planned may share the window among more. The sort is the same.

        That is another kernel, and a call cannot wait for its trial, so it is done only where none is needed.
        """
        if transforms <= self.problem.transforms or not (self.stages[0].tiled and trust.proven(self.gpu)):
            return self.config
        return self._with_passes_for(transforms, self.config)

    def _with_passes_for(self, transforms: int, config: Mapping[str, Any]) -> Config:
        kept = {name: value for name, value in config.items() if name not in ("transforms", "step")}
        return Config(rule.default(self.problem._replace(transforms=transforms), kept))

    def steps(self, way: Way) -> dict[str, Step]:
        """The named steps for one group of transforms."""
        steps = self._steps.get(way)
        if steps is None:
            config = self._config_for(way.transforms)
            builder = Steps(self.problem, config, self.stages, self._factors, way)
            if self.problem.type == 3:
                steps = builder.between_points()
            elif self.direct:
                steps = builder.directly()
            else:
                steps = builder.to_modes() if self.problem.spreads(way.adjoint) else builder.to_points()
            if len(self._steps) >= _MOST_WAYS and not self.in_graph:
                self._steps = {}
            self._steps[way] = steps
        return steps

    def _group(self, transforms: int) -> int:
        """How many transforms go together: those whose grids fit in the cache, or that share a pass."""
        if self.direct:
            return 256
        transforms = min(transforms, max(SPACE["transforms"]))
        if transforms not in self._groups:
            last = self.stages[-1]
            fitting = self.gpu.l2_bytes // 2 // (2 * last.real.itemsize * last.grid.cells)
            per_launch = max(1, (1 << 28) // max(1, self.problem.points, self.problem.targets))
            per_pass = self._config_for(transforms)["transforms"]
            self._groups[transforms] = max(per_pass, min(fitting, per_launch) // per_pass * per_pass)
        return self._groups[transforms]

    def groups(self, data: Tensor, out: Tensor, way: Way) -> list[tuple[dict[str, Step], Tensor, Tensor]]:
        """Each group's steps, input and output. Both tensors are contiguous."""
        group = self._group(way.transforms)
        if way.transforms <= group:
            return [(self.steps(way), data, out)]
        inputs, outputs = (x.view(way.transforms, -1).split(group) for x in (data, out))
        return [(self.steps(Way(len(x), *way[1:])), x, y) for x, y in zip(inputs, outputs, strict=True)]

    def execute(self, placed: Placed, data: Tensor, out: Tensor, way: Way) -> None:
        for steps, state, target in self.groups(data, out, way):
            for step in steps.values():
                state = step(placed, state, target)

    def execute_real(self, placed: Placed, data: Tensor, out: Tensor, way: Way) -> None:
        """The same where `data` or `out` is real.

        Modes and type 3's values are converted, and so are all values where the kernels for real ones need a trial.
        """
        problem, spreads = self.problem, self.problem.spreads(way.adjoint)
        able = problem.type != 3 and (trust.proven(self.gpu) or not self.stages[0].tiled)
        real = able and not (data if spreads else out).is_complex()
        direct = out.is_complex() or (real and not spreads)
        result = out if direct else torch.empty_like(out, dtype=problem.dtype)
        self.execute(placed, data if real and spreads else data.to(problem.dtype), result, way._replace(parts=2 - real))
        if not direct:
            out.copy_(result.real)
