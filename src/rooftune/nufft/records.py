"""Reading sorted points back: their coordinates, and an order that is the same after every sort."""

import math

import torch
import triton
import triton.language as tl

from rooftune.core.cache import Cache
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.nufft.sorting import Arrangement, Points

Tensor = torch.Tensor


_launches: Cache[tuple[Gpu, Arrangement], tuple[Launch, ...]] = Cache(32)


def _bits(layout: Arrangement) -> torch.dtype:
    return torch.int64 if layout.real == torch.float64 else torch.int32


def _indices(layout: Arrangement, points: Points) -> Tensor:
    """The caller's index of the point in each place."""
    return points.records.view(_bits(layout)).view(layout.count, -1)[:, -1].long()


def _jobs_by_place(layout: Arrangement, points: Points) -> tuple[Tensor, Tensor]:
    """The jobs' bins in the order of their places, and for each place its job's position in that order."""
    bins, starts, ends, _ = points.table[: 4 * layout.jobs].view(-1, 4).unbind(1)
    starts, order = starts.masked_fill(starts >= ends, layout.count).sort()
    places = torch.arange(layout.count, dtype=torch.int32, device=starts.device)
    return bins[order], torch.searchsorted(starts, places, right=True, out_int32=True) - 1


@triton.jit(do_not_specialize=["count"])
def find_bin_starts(bin_starts: tl.tensor, jobs: tl.tensor, count: tl.int64) -> None:
    job = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    bin, start = tl.load(jobs + 4 * job, job < count, 0), tl.load(jobs + 4 * job + 1, job < count, 0)
    tl.atomic_min(bin_starts + bin, start, start < tl.load(jobs + 4 * job + 2, job < count, 0), sem="relaxed")


@triton.jit
def order_keys(
    keys: tl.tensor, records: tl.tensor, jobs: tl.tensor, bin_starts: tl.tensor, WORDS: tl.constexpr
) -> None:
    """For each place of a job, its bin's first place and then its point's index."""
    jobs += 4 * tl.program_id(0).to(tl.int64)
    high, end = tl.load(bin_starts + tl.load(jobs)).to(tl.int64) << 32, tl.load(jobs + 2)
    for first in range(tl.load(jobs + 1), end, 256):
        place = first + tl.arange(0, 256).to(tl.int64)
        tl.store(keys + place, high | tl.load(records + place * WORDS + WORDS - 1, place < end, 0), place < end)


@triton.jit(do_not_specialize=["size"])
def gather_records(
    target: tl.tensor, records: tl.tensor, order: tl.tensor, size: tl.int64, WORDS: tl.constexpr
) -> None:
    word = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    place = tl.load(order + word // WORDS, word < size, 0)
    tl.store(target + word, tl.load(records + place * WORDS + word % WORDS), word < size)


def _bind(gpu: Gpu, layout: Arrangement) -> tuple[Launch, ...]:
    bits, wide, narrow = Pointer(_bits(layout)), Pointer(torch.int64), Pointer(torch.int32)
    words = layout.words
    return (
        bind(find_bin_starts, gpu, -(-layout.jobs // 256), (narrow, narrow), layout.jobs),
        bind(order_keys, gpu, layout.jobs, (wide, bits, narrow, narrow), words, num_warps=2),
        bind(gather_records, gpu, -(-layout.count * words // 1024), (bits, bits, wide), layout.count * words, words),
    )


def in_order(gpu: Gpu, layout: Arrangement, points: Points) -> Tensor:
    """The records of tiled points, with each bin's in the caller's order. The jobs stay valid."""
    records = points.records
    find_starts, make_keys, gather = _launches.get((gpu, layout)) or _launches.put((gpu, layout), _bind(gpu, layout))
    bin_starts = points.table.new_full((layout.keys,), layout.count)
    find_starts(bin_starts.data_ptr(), points.table.data_ptr())
    keys, found = records.new_empty(layout.count, dtype=torch.int64), torch.empty_like(records)
    make_keys(keys.data_ptr(), records.data_ptr(), points.table.data_ptr(), bin_starts.data_ptr())
    order = keys.argsort()
    gather(found.data_ptr(), records.data_ptr(), order.data_ptr())
    return found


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
