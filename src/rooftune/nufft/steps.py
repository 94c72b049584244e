"""The steps of one call on the GPU, in either direction.

    to the modes     spread, FFT, crop
    to the points    pad, FFT, interpolate
    directly         one sum, either way
    type 3           factors, spread, then from that grid as modes to the targets, and factors again

The adjoint takes the same steps backwards, on the same sorted points. All scratch memory comes from PyTorch's
allocator within each call, so streams, threads and graphs share none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rooftune.core.space import Config
from rooftune.nufft.direct import direct_launch
from rooftune.nufft.exact import exact_spreading
from rooftune.nufft.fft import GridFft
from rooftune.nufft.modes import modes_launch, peaks_launch
from rooftune.nufft.phases import Factors
from rooftune.nufft.problem import Problem, Shape, Way
from rooftune.nufft.sorting import Points
from rooftune.nufft.stage import Stage

Tensor = torch.Tensor


class Placed(NamedTuple):
    """What `setpts` leaves in GPU memory."""

    points: list[Sequence[Points]]
    """For each stage."""
    factors: tuple[Tensor, ...] = ()
    ordered: bool = False
    """Whether each bin's points are in the caller's order, and not in the order in which the sort met them."""

    def tensors(self) -> list[Tensor]:
        return [tensor for stage in self.points for part in stage for tensor in part] + list(self.factors)

    def clone(self) -> "Placed":
        points: list[Sequence[Points]] = [[Points(*map(torch.clone, part)) for part in stage] for stage in self.points]
        return Placed(points, tuple(map(torch.clone, self.factors)), self.ordered)


Step = Callable[[Placed, Any, Tensor], Any]
"""Takes the placed points, what the step before it returned (at first, the input), and the output."""

Grids = tuple[Tensor, int]
"""Flat real memory that starts with the fine grids, and the address of the peaks in it."""


class Steps:
    """Builds the steps for one way of calling. `scaled` means that float64 data is worked on in float32."""

    def __init__(
        self, problem: Problem, config: Config, stages: Sequence[Stage], factors: Sequence[Factors], way: Way
    ) -> None:
        self.problem, self.config, self.stages, self.factors, self.way = problem, config, stages, factors, way
        self.gpu, self.device, self.data = stages[0].gpu, stages[0].gpu.device, problem.real
        self.sign = -problem.sign if way.adjoint else problem.sign
        self.scaled = stages[0].real.itemsize < self.data.itemsize

    def _multiplying(self, index: int, incoming: bool) -> Callable[[Placed, Tensor, Tensor, int], None]:
        launch = self.factors[index].launch(self.way.transforms, incoming)

        def multiply(placed: Placed, target: Tensor, source: Tensor, peaks: int) -> None:
            factors = placed.factors[index]
            if self.way.adjoint:
                factors = factors.view(factors.dtype.to_complex()).conj_physical()
            launch(target.data_ptr(), source.data_ptr(), factors.data_ptr(), peaks)

        return multiply

    def spreading(self, index: int, transforms: int, source: torch.dtype, scaled: bool) -> Step:
        """From strengths, whose parts have the type `source`, to a stage's `Grids`."""
        stage, device = self.stages[index], self.device
        real, parts = stage.spread_real, self.way.parts
        sides = -(-2 * transforms * stage.grid.cells * real.itemsize // 16) * 16
        peaks_at = sides + transforms * stage.side_bytes
        size = -(-(peaks_at + 4 * transforms) // 16) * 16 // real.itemsize
        find_peaks = peaks_launch(self.gpu, stage.count * scaled, transforms, parts)
        multiply = self._multiplying(index, incoming=True) if self.factors else None
        source = stage.real if multiply else source
        exactly = exact_spreading(stage, self.config, source, parts, transforms) if self.way.deterministic else None
        spread = None if exactly else stage.transfer(self.config, source, parts, transforms, spread=True)

        def step(placed: Placed, strengths: Tensor, out: Tensor) -> Grids:
            memory = torch.empty_strided((size,), (1,), dtype=real, device=device).zero_()
            grid = memory.data_ptr()
            peaks = grid + peaks_at
            if scaled:
                find_peaks(peaks, strengths.data_ptr())
            if multiply:
                given, strengths = strengths, torch.empty(2 * transforms * stage.count, dtype=source, device=device)
                multiply(placed, strengths, given, peaks)
            if spread:
                spread(grid, strengths.data_ptr(), placed.points[index], peaks, grid + sides)
            elif exactly:
                exactly(memory, strengths, placed.points[index], peaks)
            return memory, peaks

        return step

    def cropping(self, modes: Shape, target: torch.dtype, scaled: bool) -> Step:
        """From the last stage's `Grids` to modes whose parts have the type `target`."""
        stage, transforms, sign = self.stages[-1], self.way.transforms, self.sign
        types, fft_order = (target, stage.spread_real), self.problem.fft_order and not self.factors
        transform = GridFft(self.gpu, stage.grid.shape, modes, transforms, stage.spread_real, to_modes=True)
        crop = modes_launch(self.gpu, stage.grid, modes, transforms, types, fft_order, scaled, pad=False)

        def step(placed: Placed, state: Grids, out: Tensor) -> None:
            memory, peaks = state
            transform(memory, sign)
            crop(out.data_ptr(), memory.data_ptr(), peaks)

        return step

    def padding(self, modes: Shape, source: torch.dtype, scaled: bool) -> Step:
        """From modes, whose parts have the type `source`, to the last stage's `Grids`."""
        stage, transforms, sign, device = self.stages[-1], self.way.transforms, self.sign, self.device
        size, fft_order = 2 * transforms * stage.grid.cells, self.problem.fft_order and not self.factors
        find_peaks = peaks_launch(self.gpu, math.prod(modes) * scaled, transforms)
        pad = modes_launch(self.gpu, stage.grid, modes, transforms, (stage.real, source), fft_order, scaled, pad=True)
        transform = GridFft(self.gpu, stage.grid.shape, modes, transforms, stage.real, to_modes=False)

        def step(placed: Placed, values: Tensor, out: Tensor) -> Grids:
            memory = torch.empty_strided((size + 2 * transforms * scaled,), (1,), dtype=stage.real, device=device)
            peaks = memory.data_ptr() + size * stage.real.itemsize
            if scaled:
                memory[size:].zero_()
                find_peaks(peaks, values.data_ptr())
            pad(memory.data_ptr(), values.data_ptr(), peaks)
            transform(memory, sign)
            return memory, peaks

        return step

    def interpolating(self, index: int, transforms: int, target: torch.dtype) -> Step:
        """From a stage's `Grids` to values whose parts have the type `target`."""
        interpolate = self.stages[index].transfer(self.config, target, self.way.parts, transforms, spread=False)

        def step(placed: Placed, state: Grids, out: Tensor) -> None:
            interpolate(state[0].data_ptr(), out.data_ptr(), placed.points[index], state[1], 0)

        return step

    def directly(self) -> dict[str, Step]:
        launch = direct_launch(self.gpu, self.problem, self.way)
        return {"sum": lambda placed, data, out: launch(out.data_ptr(), data.data_ptr(), placed.points[0][0])}

    def to_modes(self) -> dict[str, Step]:
        (stage,) = self.stages
        scaled = self.scaled and stage.tiled
        spread = self.spreading(0, self.way.transforms, self.data, scaled)
        if not self.problem.spread_only:
            return {"spread": spread, "FFT": self.cropping(self.problem.modes, self.data, scaled)}

        def spread_only(placed: Placed, strengths: Tensor, out: Tensor) -> None:
            grids = spread(placed, strengths, out)[0]
            out.view(-1).copy_(grids[: 2 * out.numel()].view(stage.spread_real.to_complex()))

        return {"spread": spread_only}

    def to_points(self) -> dict[str, Step]:
        interpolate, working = self.interpolating(0, self.way.transforms, self.data), self.stages[0].real.to_complex()
        if self.problem.spread_only:
            return {"interpolate": lambda placed, grids, out: interpolate(placed, (grids.to(working), 0), out)}
        return {"FFT": self.padding(self.problem.modes, self.data, self.scaled), "interpolate": interpolate}

    def between_points(self) -> dict[str, Step]:
        """Type 3. The memory of the grids that were spread into holds the peaks, and so is kept to the end."""
        first, transforms = self.stages[0], self.way.transforms
        start, end = (1, 0) if self.way.adjoint else (0, 1)
        interpolate, multiply = self.interpolating(end, transforms, first.real), self._multiplying(end, incoming=False)
        if self.way.adjoint:
            crop = self.cropping(first.grid.shape, first.real, scaled=False)

            def across(placed: Placed, state: Grids, out: Tensor) -> tuple[Tensor, Grids]:
                grids = torch.empty(2 * transforms * first.grid.cells, dtype=first.real, device=self.device)
                crop(placed, state, grids)
                return grids, state
        else:
            pad = self.padding(first.grid.shape, first.spread_real, scaled=False)

            def across(placed: Placed, state: Grids, out: Tensor) -> tuple[Tensor, Grids]:
                return pad(placed, state[0], out)[0], state

        def finish(placed: Placed, state: tuple[Tensor, Grids], out: Tensor) -> None:
            grids, (_, peaks) = state
            values = out if first.real == self.data else torch.empty_like(out, dtype=first.real.to_complex())
            interpolate(placed, (grids, peaks), values)
            multiply(placed, out, values, peaks)

        spread = self.spreading(start, transforms, self.data, self.scaled)
        return {"spread": spread, "FFT": across, "interpolate": finish}
