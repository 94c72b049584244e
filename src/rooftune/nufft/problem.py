"""A non-uniform FFT's problem, and the fine grids that a config gives it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rooftune.core.arrays import dtype_name
from rooftune.core.declaration import Cost
from rooftune.core.gpu import Gpu
from rooftune.core.keys import bucket
from rooftune.nufft.accuracy import windows
from rooftune.nufft.window import Window, fit

Shape = tuple[int, ...]

TURN_CELLS = 1 << 30
"""The direct method has no grid, but takes its coordinates as places on one of this size."""


class Problem(NamedTuple):
    type: int
    modes: Shape
    """For type 3, what the extents of the points and of the targets amount to: 2·X·S/π along each axis."""
    transforms: int
    eps: float
    sign: int
    dtype: torch.dtype
    fft_order: bool = False
    spread_only: bool = False
    upsampling: float | None = None
    """The factor that the caller asked for, if any."""
    deterministic: bool = False
    points: int = 0
    targets: int = 0
    gpu: Gpu | None = None

    @property
    def dim(self) -> int:
        return len(self.modes)

    @property
    def real(self) -> torch.dtype:
        """The type of the coordinates and of the data's parts. `torch.compile` cannot follow `to_real`."""
        return torch.float32 if self.dtype == torch.complex64 else torch.float64

    @property
    def stages(self) -> int:
        return 2 if self.type == 3 else 1

    @property
    def input_shape(self) -> Shape:
        return self.shapes(False, self.points, self.targets)[0]

    @property
    def output_shape(self) -> Shape:
        return self.shapes(False, self.points, self.targets)[1]

    def spreads(self, adjoint: bool) -> bool:
        """Whether a call in this direction starts from values at points."""
        return self.type != (1 if adjoint else 2)

    def reverses(self, adjoint: bool) -> bool:
        """Whether it ends at the points of `setpts`, and starts from the modes or the targets."""
        return self.type != 2 if adjoint else self.type == 2

    def shapes(self, adjoint: bool, points: int, targets: int) -> tuple[Shape, Shape]:
        """Those of one transform's input and output in this direction."""
        other = (targets,) if self.type == 3 else self.modes
        return (other, (points,)) if self.reverses(adjoint) else ((points,), other)

    @property
    def design_eps(self) -> float:
        """What the windows are made for. The norm of a few outputs may be small by chance, so they get a margin."""
        outputs = math.prod(self.output_shape)
        margin = 1 if outputs > 32 or self.spread_only else 2 if outputs > 8 else 5 if outputs > 2 else 30
        return max(self.eps / margin, min(self.eps, 1e-13))

    @property
    def farthest(self) -> float:
        """The largest coordinate. Beyond it, float64 cannot tell a point's cell on the fine grid."""
        return math.inf if self.type == 3 else 2.0 ** (50 - (max(64, *self.modes) - 1).bit_length())

    def key(self) -> str:
        words = [
            f"type{self.type}",
            dtype_name(self.dtype),
            "x".join(str(bucket(size)) for size in self.modes),
            f"points={bucket(self.points, per_octave=1)}",
            f"eps=1e{math.floor(math.log10(self.eps) + 1e-9)}",
            f"transforms={bucket(self.transforms, per_octave=1)}",
            f"targets={bucket(self.targets, per_octave=1)}" * (self.type == 3),
            f"upsampfac={self.upsampling}" * (self.upsampling is not None),
            "spread-only" * self.spread_only,
            "deterministic" * self.deterministic,
        ]
        return " ".join(filter(None, words))

    def cost(self) -> Cost:
        values = self.points + (self.targets if self.type == 3 else math.prod(self.modes))
        coordinates = (self.points + self.targets) * self.dim
        return Cost(bytes=(2 * self.transforms * values + coordinates) * self.real.itemsize)

    def tolerance(self) -> float:
        return 2 * self.eps


class Way(NamedTuple):
    """What may differ between calls on the same points."""

    transforms: int
    adjoint: bool = False
    deterministic: bool = False
    parts: int = 2
    """Of a value at a point: 1 if the kernels read real strengths, or write only the real part."""


class Span(NamedTuple):
    """Where type 3's points and targets lie along one axis."""

    centre: float
    reach: float
    """No point is further from the centre."""
    target_centre: float


@dataclass(frozen=True, eq=False)
class PointSet:
    """A problem with its coordinates, as the caller gave them. With the data, this is the op's argument."""

    problem: Problem
    points: tuple[torch.Tensor, ...]
    targets: tuple[torch.Tensor, ...] = ()
    spans: tuple[Span, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.points[0].device

    def shapes(self, adjoint: bool) -> tuple[Shape, Shape]:
        return self.problem.shapes(adjoint, self.problem.points, self.problem.targets)


def usable(values: torch.Tensor, farthest: float) -> torch.Tensor:
    return values.isfinite() if farthest == math.inf else values.abs() <= farthest


def unusable(coordinates: tuple[torch.Tensor, ...], farthest: float, names: str = "xyz") -> ValueError:
    """The error for the first coordinate that is NaN, infinite or too far."""
    rule = "every coordinate must be finite" + f" and, with these modes, within ±{farthest:.3g}" * (farthest < math.inf)
    for name, values in zip(names, coordinates, strict=False):
        for index in usable(values, farthest).logical_not_().nonzero()[:1].tolist():
            return ValueError(f"{name}{index} is {float(values[tuple(index)])}; {rule}")
    return ValueError(rule)


def frequencies(modes: Sequence[int], fft_order: bool, device: torch.device) -> list[torch.Tensor]:
    """The mode numbers along each axis."""
    increasing = [torch.arange(size, device=device) - size // 2 for size in modes]
    return [k.roll(-(k.shape[0] // 2)) for k in increasing] if fft_order else increasing


def eps_floor(dtype: torch.dtype, longest_axis: int) -> float:
    """The least error that a type can promise. In double precision the phase k·x itself rounds."""
    return 1e-6 if dtype == torch.complex64 else max(1e-14, 1e-16 * longest_axis)


@functools.lru_cache(maxsize=1024)
def fft_size(least: int) -> int:
    """The next size that cuFFT does fastest: few factors of 3 and 5, and rows that fill whole memory sectors."""
    odd_parts, twos = (3**i * 5**j for i in range(4) for j in range(2)), 3 if least > 32 else 1
    return min(odd << max(twos, (-(-least // odd) - 1).bit_length()) for odd in odd_parts)


class Grid(NamedTuple):
    """A periodic fine grid, its window, and the bins that points are sorted into."""

    shape: Shape
    window: Window
    tile: Shape
    """If `tiled`, the cells that the stencils of one bin's points cover. Otherwise the bin itself."""
    tiled: bool
    centred: bool = False
    """Whether coordinate 0 lies in the middle of the grid, and not at cell 0."""

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def bin_shape(self) -> Shape:
        if not self.tiled:
            return self.tile
        *outer, last = (max(1, side - self.window.width + 1) for side in self.tile)
        return (*outer, last - 1 if last in (5, 9, 13) else last)  # four cells fill a sector, which saves atomics

    @property
    def bins(self) -> Shape:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.bin_shape, strict=True))


def held_cells(tile: Shape) -> int:
    """The cells of a tile in registers. In 1D its row is repeated to the matrix instruction's eight columns."""
    return max(math.prod(tile), 8 * tile[-1])


@functools.lru_cache(maxsize=256)
def _fine_shape(modes: Shape, upsampling: float, width: int, least: Shape) -> Shape:
    """Among few modes the last, and worst, weighs more, so a short axis gets extra room."""
    wanted = (max(math.ceil(upsampling * size), 2 * width, min(4 * size, 32)) for size in modes)
    return tuple(fft_size(max(size, side)) for size, side in zip(wanted, least, strict=True))


def grids(problem: Problem, config: Mapping[str, Any], short: bool = False) -> tuple[Grid, ...] | None:
    """The grid of each stage, or None if the config cannot reach eps. The last one is transformed."""
    upsampling, tile, tiled = config["upsampling"], config["tile"], config["method"] == "tiles"
    if config["method"] == "direct":
        return (Grid((TURN_CELLS,) * problem.dim, fit(2, 2.0, 2, True), tile, False),)
    fitted = windows(problem.design_eps, problem.dim, upsampling, config["precision"], problem.stages, short)
    if fitted is None:
        return None
    if problem.spread_only:
        return (Grid(problem.modes, fitted[0], tile, tiled, centred=True),)
    found, modes = [], problem.modes
    least = tile if tiled else (1,) * problem.dim
    if problem.type == 3:
        sizes = (math.ceil(upsampling * size) + fitted[0].width + 1 for size in modes)
        modes = tuple(max(size + size % 2, side) for size, side in zip(sizes, least, strict=True))
        found.append(Grid(modes, fitted[0], tile, tiled, centred=True))
    return (*found, Grid(_fine_shape(modes, upsampling, fitted[-1].width, least), fitted[-1], tile, tiled))
