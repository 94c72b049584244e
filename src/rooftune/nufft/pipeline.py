"""The steps of a transform on the GPU, for one problem and config. A pipeline holds no data, so plans share it.

    type 1    spread, FFT, crop
    type 2    pad, FFT, interpolate
    type 3    factors, spread, then a type 2 from that grid to the targets, and factors again

All scratch memory comes from PyTorch's allocator within each call, so streams, threads and graphs share none.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from rooftune.core.gpu import Gpu
from rooftune.core.space import Config
from rooftune.nufft.fft import GridFft
from rooftune.nufft.modes import modes_launch, peaks_launch
from rooftune.nufft.phases import Factors
from rooftune.nufft.problem import PointSet, Problem, grids, not_finite
from rooftune.nufft.sorting import Axis, Points, split
from rooftune.nufft.stage import Stage

Tensor = torch.Tensor

_TURN = 2 * (Fraction(math.pi) + Fraction(1.2246467991473532e-16))


class Placed(NamedTuple):
    """What `setpts` leaves in GPU memory."""

    points: list[Sequence[Points]]
    """For each stage."""
    factors: tuple[Tensor, ...] = ()

    def tensors(self) -> list[Tensor]:
        return [tensor for stage in self.points for part in stage for tensor in part] + list(self.factors)


Step = Callable[[Placed, Any, Tensor], Any]
"""Takes the placed points, what the step before it returned (at first, the input), and the output."""


class Pipeline:
    def __init__(self, problem: Problem, gpu: Gpu, config: Config) -> None:
        self.problem, self.gpu, self.config, self.device = problem, gpu, config, gpu.device
        self.data = problem.dtype.to_real()
        counts = problem.points, problem.targets
        self.stages = [
            Stage(gpu, config, grid, count, problem.eps, self.data)
            for grid, count in zip(grids(problem, config, short=True) or (), counts, strict=False)
        ]
        first, last = self.stages[0], self.stages[-1]
        self.scaled = last.real.itemsize < self.data.itemsize
        """Whether float64 data is worked on in float32, and so must be brought into its range and back."""
        self._scales = [split(size / _TURN) for size in last.grid.shape]
        if problem.type == 3:
            self._factors = [
                Factors(gpu, count, problem.dim, self.data, last.real, window)
                for count, window in zip(counts, (None, first.grid.window), strict=True)
            ]
        # Transforms go together while their grids fit in the cache, or to share a pass.
        fitting = gpu.l2_bytes // 2 // (2 * last.real.itemsize * last.grid.cells)
        per_pass = config["transforms"] if last.tiled else 1
        per_launch = max(1, (1 << 28) // max(1, *counts))
        self.group = max(per_pass, min(fitting, per_launch) // per_pass * per_pass)
        self._steps: dict[int, dict[str, Step]] = {}

    def set_points(self, given: PointSet, check: bool, reuse: Placed | None) -> Placed:
        """Sort the points, over `reuse` if given. If they are refused, `reuse` stays as it was."""
        if self.problem.type == 3:
            return self._set_scattered(given)
        (stage,) = self.stages
        axes = [Axis(values, 0.0, *scale) for values, scale in zip(given.points, self._scales, strict=True)]
        tallies = stage.tally(axes)
        if check and any(tally[0].item() for tally in tallies):
            raise not_finite(given.points)
        return Placed([stage.place(axes, tallies, reuse and reuse.points[0])])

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
        points = [stage.place(axes, stage.tally(axes), None) for stage, axes in ((first, sources), (last, targets))]
        before = self._factors[0].make(sources, [sign * span.target_centre for span in given.spans], bands)
        return Placed(
            points, (before, self._factors[1].make(targets, [sign * span.centre for span in given.spans], bands))
        )

    def holds(self, placed: Placed, given: PointSet) -> bool:
        """Whether `placed` is what these coordinates give now. The order within a bin varies from sort to sort."""

        def fingerprint(placed: Placed) -> list[int]:
            found = []
            for stage, parts in zip(self.stages, placed.points, strict=True):
                for sorter, (records, _) in zip(stage.sorters.values(), parts, strict=True):
                    words = records.view(torch.int32).view(sorter.layout.count, -1)
                    mixed = torch.arange(len(words), device=self.device) * (not sorter.layout.sorted)
                    for column in words.T:
                        mixed = (mixed ^ mixed >> 29) * 0x2545F4914F6CDD1D + column
                    found.append(int((mixed * mixed).sum()))
            return found

        return fingerprint(placed) == fingerprint(self.set_points(given, check=False, reuse=None))

    def steps(self, transforms: int) -> dict[str, Step]:
        """The named steps for a group of this many transforms."""
        steps = self._steps.get(transforms)
        if steps is None:
            build = (self._type1, self._type2, self._type3)[self.problem.type - 1]
            steps = self._steps[transforms] = build(transforms)
        return steps

    def groups(self, data: Tensor, out: Tensor, transforms: int) -> list[tuple[dict[str, Step], Tensor, Tensor]]:
        """Each group's steps, input and output. Both tensors are contiguous and hold this many transforms."""
        if transforms <= self.group:
            return [(self.steps(transforms), data, out)]
        inputs, outputs = (x.view(transforms, x.numel() // transforms).split(self.group) for x in (data, out))
        return [(self.steps(len(source)), source, target) for source, target in zip(inputs, outputs, strict=True)]

    def execute(self, placed: Placed, data: Tensor, out: Tensor, transforms: int) -> None:
        for steps, state, target in self.groups(data, out, transforms):
            for step in steps.values():
                state = step(placed, state, target)

    def _spreading(self, transforms: int, scaled: bool) -> Step:
        """From strengths to the first stage's grids. Returns their memory, and the address of the peaks in it."""
        stage, scattered = self.stages[0], self.problem.type == 3
        real = stage.spread_real
        sides = -(-2 * transforms * stage.grid.cells * real.itemsize // 16) * 16
        peaks_at = sides + transforms * stage.side_bytes
        size = -(-(peaks_at + 4 * transforms) // 16) * 16 // real.itemsize
        find_peaks = peaks_launch(self.gpu, stage.count * scaled, transforms)
        spread = stage.transfer(stage.real if scattered else self.data, transforms, spread=True)
        apply_factors = self._factors[0].launch(transforms) if scattered else None

        def step(placed: Placed, strengths: Tensor, out: Tensor) -> tuple[Tensor, int]:
            memory = torch.empty_strided((size,), (1,), dtype=real, device=self.device).zero_()
            grid = memory.data_ptr()
            peaks, source = grid + peaks_at, strengths.data_ptr()
            if scaled:
                find_peaks(peaks, source)
            if apply_factors:
                strengths = torch.empty(2 * transforms * stage.count, dtype=stage.real, device=self.device)
                apply_factors(strengths.data_ptr(), source, placed.factors[0].data_ptr(), peaks)
            spread(grid, strengths.data_ptr(), placed.points[0], peaks, grid + sides)
            return memory, peaks

        return step

    def _padding(self, transforms: int, modes: tuple[int, ...], source: torch.dtype, scaled: bool) -> Step:
        """From modes to the last stage's grids. Returns their memory, and the address of the peaks in it."""
        problem, stage = self.problem, self.stages[-1]
        size, fft_order = 2 * transforms * stage.grid.cells, problem.fft_order and problem.type == 2
        find_peaks = peaks_launch(self.gpu, math.prod(modes) * scaled, transforms)
        pad = modes_launch(self.gpu, stage.grid, modes, transforms, (stage.real, source), fft_order, scaled, pad=True)
        transform = GridFft(self.gpu, stage.grid.shape, modes, transforms, stage.real, to_modes=False)

        def step(placed: Placed, values: Tensor, out: Tensor) -> tuple[Tensor, int]:
            memory = torch.empty_strided((size + 2 * transforms * scaled,), (1,), dtype=stage.real, device=self.device)
            peaks = memory.data_ptr() + size * stage.real.itemsize
            if scaled:
                memory[size:].zero_()
                find_peaks(peaks, values.data_ptr())
            pad(memory.data_ptr(), values.data_ptr(), peaks)
            transform(memory, problem.sign)
            return memory, peaks

        return step

    def _type1(self, transforms: int) -> dict[str, Step]:
        problem, (stage,) = self.problem, self.stages
        real, scaled = stage.spread_real, self.scaled and stage.tiled
        spread = self._spreading(transforms, scaled)
        if problem.spread_only:

            def spread_only(placed: Placed, strengths: Tensor, out: Tensor) -> None:
                grids = spread(placed, strengths, out)[0]
                out.view(-1).copy_(grids[: 2 * out.numel()].view(real.to_complex()))

            return {"spread": spread_only}

        transform = GridFft(self.gpu, stage.grid.shape, problem.modes, transforms, real, to_modes=True)
        types = self.data, real
        crop = modes_launch(
            self.gpu, stage.grid, problem.modes, transforms, types, problem.fft_order, scaled, pad=False
        )

        def to_modes(placed: Placed, state: tuple[Tensor, int], out: Tensor) -> None:
            memory, peaks = state
            transform(memory, problem.sign)
            crop(out.data_ptr(), memory.data_ptr(), peaks)

        return {"spread": spread, "FFT": to_modes}

    def _type2(self, transforms: int) -> dict[str, Step]:
        problem, (stage,) = self.problem, self.stages
        interpolate = stage.transfer(self.data, transforms, spread=False)

        def to_points(placed: Placed, state: tuple[Tensor, int], out: Tensor) -> None:
            interpolate(state[0].data_ptr(), out.data_ptr(), placed.points[0], state[1], 0)

        if problem.spread_only:
            return {
                "interpolate": lambda placed, grids, out: to_points(placed, (grids.to(stage.real.to_complex()), 0), out)
            }
        return {"FFT": self._padding(transforms, problem.modes, self.data, self.scaled), "interpolate": to_points}

    def _type3(self, transforms: int) -> dict[str, Step]:
        first, last = self.stages
        pad = self._padding(transforms, first.grid.shape, first.spread_real, scaled=False)
        interpolate, apply_factors = (
            last.transfer(last.real, transforms, spread=False),
            self._factors[1].launch(transforms),
        )

        def to_grid(placed: Placed, state: tuple[Tensor, int], out: Tensor) -> tuple[Tensor, int, Tensor]:
            return pad(placed, state[0], out)[0], state[1], state[0]  # the first grid's memory holds the peaks

        def to_targets(placed: Placed, state: tuple[Tensor, int, Tensor], out: Tensor) -> None:
            values = out if last.real == self.data else torch.empty_like(out, dtype=last.real.to_complex())
            interpolate(state[0].data_ptr(), values.data_ptr(), placed.points[1], state[1], 0)
            apply_factors(out.data_ptr(), values.data_ptr(), placed.factors[1].data_ptr(), state[1])

        return {"spread": self._spreading(transforms, self.scaled), "FFT": to_grid, "interpolate": to_targets}
