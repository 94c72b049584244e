"""Reading sorted points back: their coordinates, and an order that is the same after every sort."""

import math

import torch

from rooftune.nufft.sorting import Arrangement, Points

Tensor = torch.Tensor


def _indices(layout: Arrangement, points: Points) -> Tensor:
    """The caller's index of the point in each place."""
    bits = torch.int64 if layout.real == torch.float64 else torch.int32
    return points.records.view(bits).view(layout.count, -1)[:, -1].long()


def _jobs_by_place(layout: Arrangement, points: Points) -> tuple[Tensor, Tensor]:
    """The jobs' bins in the order of their places, and for each place its job's position in that order."""
    bins, starts, ends, _ = points.table[: 4 * layout.jobs].view(-1, 4).unbind(1)
    starts, order = starts.masked_fill(starts >= ends, layout.count).sort()
    places = torch.arange(layout.count, dtype=torch.int32, device=starts.device)
    return bins[order], torch.searchsorted(starts, places, right=True, out_int32=True) - 1


def in_order(layout: Arrangement, points: Points) -> Tensor:
    """The records of tiled points, with each bin's in the caller's order. The jobs stay valid."""
    bins, jobs = _jobs_by_place(layout, points)
    runs = (bins != bins.roll(1)).cumsum(0)
    order = (runs[jobs] << 32 | _indices(layout, points)).argsort()
    # By columns, as PyTorch gives a whole block of threads to each row that it gathers.
    return torch.stack([column[order] for column in points.records.view(layout.count, -1).T], 1).view(-1)


def coordinates(layout: Arrangement, points: Points) -> Tensor:
    """[axis, point] in float64, in radians, folded, and in the caller's order."""
    grid, axes = layout.grid, []
    distances = points.records.view(layout.count, -1)
    if layout.tiled:
        bins, jobs = _jobs_by_place(layout, points)
    for axis, size in enumerate(grid.shape):
        if layout.tiled:
            along = bins // math.prod(grid.bins[axis + 1 :]) % grid.bins[axis]
            cell = (along * grid.bin_shape[axis] + grid.tile[axis] // 2)[jobs]
        else:
            cell = points.table.view(layout.count, -1)[:, axis]
        middle = size / 2 if grid.centred else size * (cell > size // 2)
        axes.append((cell.double() - middle + distances[:, axis]) * (2 * math.pi / size))
    found = torch.stack(axes)
    if layout.sorted:
        return torch.empty_like(found).index_copy_(1, _indices(layout, points), found)
    return found
