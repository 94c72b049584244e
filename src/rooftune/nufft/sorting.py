"""`setpts` on the GPU: fold the coordinates, sort the points into bins, and cut the bins into jobs.

It is a counting sort in three launches, and the host needs to know none of the counts. A point's record holds
its coordinates in cells, relative to its tile, and its index. The fold is in float64, so float32 records
are as accurate on the largest grid as on the smallest.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rooftune.core import toolchain
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Pointer, bind
from rooftune.nufft.problem import Grid

_BLOCK = 512
_LEVELS = 7
"""A program of `allot_places` takes two to this power of bins."""
_HEADER = 32
"""The counters start with a spare word, the points placed, and the jobs made."""


@triton.jit
def _fold(x: tl.tensor, axis: tl.tuple, size: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr) -> tl.tuple:
    """The first cell of a point's stencil, and the point's distance from it."""
    centre, scale, scale_low = tl.full((), axis[2], tl.float64), tl.full((), axis[3], tl.float64), axis[4]
    x = x.to(tl.float64) - centre
    cells = size.to(tl.float64)
    half = (size % 2).to(tl.float64) * 0.5 if CENTRED else 0.0
    start = tl.ceil(x * scale + (half - WIDTH / 2))
    distance = tl.fma(x, scale, -start) + (x * scale_low + half)
    first = (start - cells * tl.floor(start * (1.0 / cells))).to(tl.int32) + (size // 2 if CENTRED else 0)
    first = tl.where(first < 0, first + size, tl.where(first >= size, first - size, first))
    # Whatever the coordinate, NaN and 1e300 included, the cell lies inside the grid.
    return tl.minimum(tl.maximum(first, 0), size - 1), distance


@triton.jit
def _counter(key: tl.tensor, replica: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """Neighbouring bins' counters lie far apart, so that a cluster's atomics go to different cache slices."""
    return 32 + (replica * 32 + key % 32) * pitch + key // 32


@triton.jit
def _take(counters: tl.tensor, counter: tl.tensor, wanted: tl.tensor, MERGE: tl.constexpr) -> tl.tensor:
    """Add 1 to each counter, and return what it held.

    Atomics on one address take turns. With MERGE, the lanes of a warp that share a counter make one between them.
    Matching 32 different keys is slow, so it is done only if some neighbours agree. The second half is apart from the
    first, so that a lane's atomics can all be under way before it waits for one.
    """
    if MERGE:
        peers, first = tl.inline_asm_elementwise(
            """{ .reg .b32 peers, before, count, other; .reg .pred leads, alike;
            shfl.sync.bfly.b32 other, $3, 1, 31, -1; setp.eq.s32 alike, other, $3; vote.sync.any.pred alike, alike, -1;
            mov.u32 peers, %lanemask_eq; @alike match.any.sync.b32 peers, $3, -1;
            mov.u32 before, %lanemask_lt; and.b32 before, before, peers; popc.b32 count, peers;
            setp.eq.u32 leads, before, 0; setp.ge.and.s32 leads, $3, 0, leads; mov.u32 other, 0;
            @leads atom.relaxed.gpu.global.add.u32 other, [$2], count; mov.b32 $0, peers; mov.b32 $1, other; }""",
            "=r,=r,l,r",
            [counters + counter, tl.where(wanted, counter, -1)],
            (tl.int32, tl.int32),
            is_pure=False,
            pack=1,
        )
        return tl.inline_asm_elementwise(
            """{ .reg .b32 rank, leader, first;
            mov.u32 rank, %lanemask_lt; and.b32 rank, rank, $1; popc.b32 rank, rank;
            brev.b32 leader, $1; clz.b32 leader, leader;
            shfl.sync.idx.b32 first, $2, leader, 31, -1; add.u32 $0, first, rank; }""",
            "=r,r,r",
            [peers, first],
            tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        return tl.atomic_add(counters + counter, 1, wanted, sem="relaxed")


@triton.jit(do_not_specialize=["z_step", "y_step", "x_step", "count", "job_count", "pitch", "nz", "ny", "nx"])
def sort_points(
    counters: tl.tensor,
    ranks: tl.tensor,
    records: tl.tensor,
    table: tl.tensor,
    flag: tl.tensor,
    z: tl.tensor,
    z_step: tl.int64,
    z_centre: tl.float64,
    z_scale: tl.float64,
    z_scale_low: tl.float64,
    y: tl.tensor,
    y_step: tl.int64,
    y_centre: tl.float64,
    y_scale: tl.float64,
    y_scale_low: tl.float64,
    x: tl.tensor,
    x_step: tl.int64,
    x_centre: tl.float64,
    x_scale: tl.float64,
    x_scale_low: tl.float64,
    count: tl.tensor,
    job_count: tl.tensor,
    pitch: tl.tensor,
    nz: tl.tensor,
    ny: tl.tensor,
    nx: tl.tensor,
    farthest: tl.tensor,
    TILE: tl.constexpr,
    BIN: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    TILED: tl.constexpr,
    SORTED: tl.constexpr,
    REPLICAS: tl.constexpr,
    BLOCK: tl.constexpr,
    MERGE: tl.constexpr,
    PLACE: tl.constexpr,
) -> None:
    """Count the points of each bin and note their ranks in it or, with PLACE, write each record in its place.

    Counting raises the flag for a coordinate that is not finite, or too far.
    """
    DIM: tl.constexpr = len(BIN)
    axes = (
        (z, z_step, z_centre, z_scale, z_scale_low),
        (y, y_step, y_centre, y_scale, y_scale_low),
        (x, x_step, x_centre, x_scale, x_scale_low),
    )
    sizes = (nz, ny, nx)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    key = tl.zeros((BLOCK,), tl.int32)
    broken = index < 0
    firsts: tl.tuple = ()
    distances: tl.tuple = ()
    for i in tl.static_range(DIM):
        axis = axes[3 - DIM + i]
        coordinate = tl.load(axis[0] + index * axis[1], inside, 0.0)
        coordinate = tl.where(tl.abs(coordinate) > farthest, float("nan"), coordinate)
        broken |= coordinate * 0.0 != 0.0
        first, distance = _fold(coordinate, axis, sizes[3 - DIM + i], WIDTH, CENTRED)
        key = key * tl.cdiv(sizes[3 - DIM + i], BIN[i]) + first // BIN[i]
        if TILED:  # measured from the tile's middle, where float32 is finest
            distance += (first % BIN[i] - TILE[i] // 2).to(tl.float64)
        firsts += (first,)
        distances += (distance.to(records.dtype.element_ty),)

    counter = _counter(key, tl.program_id(0) % REPLICAS, pitch)
    if not PLACE:
        tl.store(flag + 0 * index, 1, broken)
        if SORTED:
            tl.store(ranks + index, _take(counters, counter, inside, MERGE), inside)
    else:
        place = index.to(tl.int64)
        if SORTED:
            place = (tl.load(counters + counter, inside, 0) + tl.load(ranks + index, inside, 0)).to(tl.int64)
        WORDS: tl.constexpr = DIM + SORTED
        word = tl.arange(0, triton.next_power_of_2(WORDS))[None, :]
        bits = index.to(tl.int64 if records.dtype.element_ty == tl.float64 else tl.int32)
        record = bits[:, None]
        for i in tl.static_range(DIM):
            record = tl.where(word == i, distances[i].to(bits.dtype, bitcast=True)[:, None], record)
            if not TILED:
                tl.store(table + place * DIM + i, firsts[i], inside)
        target = records.to(tl.pointer_type(bits.dtype)) + place[:, None] * WORDS + word
        tl.store(target, record, inside[:, None] & (word < WORDS))
        if TILED:  # the jobs that were not made are fewer than the points
            spare = tl.load(counters + 2).to(tl.int64) + index[:, None]
            tl.store(table + 4 * spare + tl.arange(0, 4)[None, :], 0, spare < job_count)


@triton.jit(do_not_specialize=["bins", "pitch", "job_points", "crowd"])
def allot_places(
    counters: tl.tensor,
    jobs: tl.tensor,
    crowded_bins: tl.tensor,
    bins: tl.tensor,
    pitch: tl.tensor,
    job_points: tl.tensor,
    crowd: tl.tensor,
    TILED: tl.constexpr,
    REPLICAS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Turn counts into each bin's first place, and write jobs of (bin, first place, end, side tile or -1).

    Each program claims one stretch of places for its bins, so no program waits for another's sum.
    """
    KEYS: tl.constexpr = 1 << LEVELS
    key = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    counter = counters + _counter(key[:, None], tl.arange(0, REPLICAS)[None, :], pitch)
    counts = tl.load(counter, key[:, None] < bins, 0)
    size = tl.sum(counts, 1)
    start = tl.atomic_add(counters + 1, tl.sum(size), sem="relaxed") + tl.cumsum(size, 0) - size
    tl.store(counter, start[:, None] + tl.cumsum(counts, 1) - counts, key[:, None] < bins)
    if TILED:
        # A bin of `crowd` points or more contains a place that is a multiple of `crowd`, which numbers it.
        side = tl.where(size >= crowd, start // crowd + (start % crowd > 0).to(tl.int32), -1)
        tl.store(crowded_bins + side, key + 1, side >= 0)
        parts = tl.cdiv(size, job_points)
        share = tl.cdiv(tl.cdiv(size, tl.maximum(parts, 1)), 32) * 32
        ends, total = tl.cumsum(parts, 0), tl.sum(parts)
        jobs += 4 * tl.atomic_add(counters + 2, total, sem="relaxed").to(tl.int64)
        for first in range(0, total, KEYS):
            job = first + tl.arange(0, KEYS)
            owner = tl.zeros((KEYS,), tl.int32)  # the first bin whose jobs end after this one, by bisection
            for level in tl.static_range(1, LEVELS + 1):
                owner += tl.where(tl.gather(ends, owner + (KEYS >> level) - 1, 0) <= job, KEYS >> level, 0)
            length = tl.gather(share, owner, 0)
            begin = tl.gather(start - (ends - parts) * share, owner, 0) + job * length
            tl.store(jobs + 4 * job, tl.program_id(0) * KEYS + owner, job < total)
            tl.store(jobs + 4 * job + 1, begin, job < total)
            tl.store(jobs + 4 * job + 2, tl.minimum(begin + length, tl.gather(start + size, owner, 0)), job < total)
            tl.store(jobs + 4 * job + 3, tl.gather(side, owner, 0), job < total)


class Axis(NamedTuple):
    """One coordinate of every point, and how it maps to cells: (value - centre) · (scale + scale_low)."""

    values: torch.Tensor
    centre: float
    scale: float
    scale_low: float


def split(exact: Fraction) -> tuple[float, float]:
    """A number as the sum of two floats."""
    return float(exact), float(exact - Fraction(float(exact)))


@dataclass(frozen=True)
class Arrangement:
    """How one set of points is laid out for one grid."""

    grid: Grid
    count: int
    real: torch.dtype
    """The working precision's type, which the records have."""
    sorted: bool
    job_points: int
    crowd: int
    """A bin with this many points adds up its jobs in a float64 side tile."""

    @property
    def tiled(self) -> bool:
        return self.grid.tiled

    @property
    def keys(self) -> int:
        return math.prod(self.grid.bins) if self.sorted else 0

    @functools.cached_property
    def words(self) -> int:
        """Of a record: a point's coordinates, and its index if it is sorted."""
        return len(self.grid.shape) + self.sorted

    @functools.cached_property
    def jobs(self) -> int:
        """The most that there can be."""
        return min(self.keys, self.count) + self.count // self.job_points if self.tiled else 0

    @property
    def sides(self) -> int:
        return -(-self.count // self.crowd) if self.tiled and self.count >= self.crowd else 0


class Points(NamedTuple):
    """Sorted points in GPU memory."""

    records: torch.Tensor
    table: torch.Tensor
    """For tiles, the jobs and then each side tile's bin. Otherwise each point's first cells."""


class Tally(NamedTuple):
    """What the first half of a sort leaves for the second."""

    memory: tuple[torch.Tensor, ...]
    """The counters and the ranks, if the points are sorted."""
    arguments: list


class Sorter:
    """Sorts in two steps, so that the caller can look at the coordinates' flag before old points are replaced."""

    def __init__(self, gpu: Gpu, layout: Arrangement, coordinates: torch.dtype, farthest: float) -> None:
        self.layout, self.device = layout, gpu.device
        grid, count, keys = layout.grid, layout.count, layout.keys
        # Copies of the counters share out the atomics when bins are few.
        copies = min(32, (1 << 18) // max(1, keys), count // max(1, 256 * keys))
        replicas = 1 << max(1, copies).bit_length() - 1
        pitch = (-(-keys // 1024) | 1) * 32 if keys else 0
        self.counters = _HEADER + replicas * 32 * pitch
        counter = Pointer(torch.int32)
        axis = Pointer(coordinates, False), 0, 0.0, 0.0, 0.0
        leading = (counter, counter, Pointer(layout.real), counter, counter, *axis * 3)
        fixed: tuple = (count, layout.jobs, pitch, *((1, 1, *grid.shape)[-3:]), farthest)
        fixed += (
            grid.tile,
            grid.bin_shape,
            grid.window.width,
            grid.centred,
            layout.tiled,
            layout.sorted,
            replicas,
            _BLOCK,
            not toolchain.INTERPRETING,
        )
        programs = -(-count // _BLOCK)
        self._count, self._place = (bind(sort_points, gpu, programs, leading, *fixed, place) for place in (False, True))
        self._allot = bind(
            allot_places,
            gpu,
            -(-keys >> _LEVELS),
            (counter, counter, counter),
            *(keys, pitch, layout.job_points, layout.crowd, layout.tiled, replicas, _LEVELS),
        )

    def count(self, axes: Sequence[Axis], flag: int) -> Tally:
        """`flag` is 0, or the address of an int32 to raise if a coordinate is NaN, infinite or too far."""
        arguments: list = []
        for values, centre, scale, scale_low in axes:
            arguments += values.data_ptr(), values.stride(0), centre, scale, scale_low
        arguments = arguments[:5] * (3 - len(axes)) + arguments
        if not self.layout.sorted:
            if flag:
                self._count(0, 0, 0, 0, flag, *arguments)
            return Tally((), arguments)
        counters = torch.empty_strided((self.counters,), (1,), dtype=torch.int32, device=self.device).zero_()
        ranks = torch.empty_strided((self.layout.count,), (1,), dtype=torch.int32, device=self.device)
        self._count(counters.data_ptr(), ranks.data_ptr(), 0, 0, flag or counters.data_ptr(), *arguments)
        return Tally((counters, ranks), arguments)

    def allocate(self) -> Points:
        layout = self.layout
        table = 4 * layout.jobs + layout.sides if layout.tiled else layout.count * len(layout.grid.shape)
        # A later `setpts` writes here again, and may be outside inference mode.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return Points(
                torch.empty(layout.count * layout.words, dtype=layout.real, device=self.device),
                torch.empty(table, dtype=torch.int32, device=self.device),
            )

    def place(self, tally: Tally, points: Points) -> None:
        layout, table, counters, ranks = self.layout, points.table.data_ptr(), 0, 0
        if tally.memory:
            counters, ranks = map(torch.Tensor.data_ptr, tally.memory)
            if layout.sides:
                points.table[4 * layout.jobs :].zero_()
            self._allot(counters, table, table + 16 * layout.jobs)
        self._place(counters, ranks, points.records.data_ptr(), table, 0, *tally.arguments)
