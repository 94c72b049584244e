"""One set of points on one fine grid: sorting them, spreading from them and interpolating to them."""

import math
from collections.abc import Callable, Sequence

import torch

from rooftune.core.gpu import Gpu
from rooftune.core.space import Config
from rooftune.nufft.problem import Grid, Problem, held_cells
from rooftune.nufft.sorting import Arrangement, Axis, Points, Sorter, Tally

SEGMENT = 1 << 30
"""Places and indices have 32 bits, so more points than this are handled as several sets."""

Transfer = Callable[[int, int, Sequence[Points], int, int], None]
"""Takes the addresses of the grid and the values, the points, and the addresses of the peaks and the side tiles.

With limbs, the rounders of exact.py take the place of the side tiles.
"""


class Stage:
    def __init__(
        self, gpu: Gpu, config: Config, grid: Grid, count: int, problem: Problem, coordinates: torch.dtype
    ) -> None:
        self.gpu, self.config, self.grid, self.count = gpu, config, grid, count
        self.real = torch.float64 if config["precision"] == "float64" else torch.float32
        self.tiled = config["method"] == "tiles"
        self.spread_real = self.real if self.tiled else torch.float64
        """The type of the grid that spreading adds into."""
        self.sorters = {
            start: Sorter(
                gpu, self._arrangement(min(SEGMENT, count - start), problem.eps), coordinates, problem.farthest
            )
            for start in range(0, count, SEGMENT)
        }
        self.layouts = [sorter.layout for sorter in self.sorters.values()]
        sides = max((layout.sides for layout in self.layouts), default=0)
        self.side_bytes = sides * 16 * held_cells(grid.tile)
        """What spreading needs per transform, zeroed, beside the grid."""

    def _arrangement(self, count: int, eps: float) -> Arrangement:
        job_points = self.config["job_points"]
        # Each float32 atomic may round by 3e-8 of the sum, and in a cluster they may all round the same way.
        additions = max(32.0, eps / 3e-8) if self.real == torch.float32 else math.inf
        crowd = int(min(job_points * additions, count + 1))
        return Arrangement(self.grid, count, self.real, self.config["sort"], job_points, crowd)

    def tally(self, axes: Sequence[Axis], flag: int = 0) -> list[Tally]:
        """The first half of the sort. A coordinate that is not usable raises the int32 at `flag`, if that is given."""
        return [
            sorter.count([axis._replace(values=axis.values[start:]) for axis in axes] if start else axes, flag)
            for start, sorter in self.sorters.items()
        ]

    def place(self, tallies: list[Tally], into: Sequence[Points] | None) -> Sequence[Points]:
        """The second half, into new memory or over the points that this stage placed before."""
        points = into or [sorter.allocate() for sorter in self.sorters.values()]
        for sorter, tally, target in zip(self.sorters.values(), tallies, points, strict=True):
            sorter.place(tally, target)
        return points

    def transfer(
        self, config: Config, data: torch.dtype, parts: int, transforms: int, spread: bool, limbs: int = 0
    ) -> Transfer:
        """Spreading or interpolation, for values of one or two parts, which have the type `data`."""
        if self.tiled:
            from rooftune.nufft.tiles import tile_launch as make_launch
        else:
            from rooftune.nufft.pointwise import pointwise_launch as make_launch
        launches = [
            (
                parts * start * data.itemsize,
                make_launch(self.gpu, sorter.layout, config, data, self.count, transforms, spread, limbs, parts),
            )
            for start, sorter in self.sorters.items()
        ]

        def run(grid: int, values: int, points: Sequence[Points], peaks: int, sides: int) -> None:
            for (offset, launch), (records, table) in zip(launches, points, strict=True):
                launch(grid, values + offset, records.data_ptr(), table.data_ptr(), peaks, sides)

        return run
