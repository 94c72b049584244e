"""The sums themselves, in one launch, for problems so small that the launches of the other methods take longer.

The modes are cut into runs of 16 along the last axis. A mode's wave is that of its run's first mode times one of 16
that all runs share, so 16 runs and 16 points make a matrix product from 512 waves. All arithmetic is in float64.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from rooftune.core.device import polynomial, sum_parts
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Pointer, bind
from rooftune.core.workspace import COUNTER_BYTES, workspace
from rooftune.nufft.device import quantised
from rooftune.nufft.problem import TURN_CELLS, Problem, Way
from rooftune.nufft.sorting import Points
from rooftune.nufft.space import DIRECT_WARPS, direct_shares

_CELL = tl.constexpr(1 / TURN_CELLS)
_SINE = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(11))
"""sin(πt) / t, in powers of t²."""


@triton.jit
def _wave(whole: tl.tensor, rest: tl.tensor, SERIES: tl.constexpr) -> tl.tuple:
    """The cosine and sine of `whole` + `rest` turns, by way of half the angle. `whole` is exact, and `rest` small."""
    turns = whole - quantised(whole, tl.full((), 1.5 * 2.0**52, tl.float64)) + rest
    back = 0.5 - tl.abs(turns)
    sine, cosine = turns * polynomial(turns * turns, SERIES, 0, 1.0), back * polynomial(back * back, SERIES, 0, 1.0)
    return 1.0 - 2.0 * sine * sine, 2.0 * sine * cosine


@triton.jit
def _coordinate(points: tl.tuple, index: tl.tensor, AXIS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """In turns: a head whose products with mode numbers are exact, and the rest."""
    records, cells, count = points
    at = tl.minimum(index, count - 1) * DIM + AXIS
    return tl.load(cells + at).to(tl.float64) * _CELL, tl.load(records + at) * _CELL


@triton.jit
def _run_waves(
    points: tl.tuple, index: tl.tensor, run: tl.tensor, modes: tl.tuple, sign: tl.tensor, SERIES: tl.constexpr
) -> tl.tuple:
    """Those of some runs' first modes at some points."""
    DIM: tl.constexpr = len(modes)
    whole, rest = 0.0, 0.0
    for axis in tl.static_range(DIM - 1, -1, -1):
        step = 16 if axis == DIM - 1 else 1
        k = (sign * (run % tl.cdiv(modes[axis], step) * step - modes[axis] // 2)).to(tl.float64)
        head, tail = _coordinate(points, index, axis, DIM)
        whole, rest = whole + k * head, rest + k * tail
        run //= tl.cdiv(modes[axis], step)
    return _wave(whole, rest, SERIES)


@triton.jit
def _shared_waves(
    points: tl.tuple, index: tl.tensor, lane: tl.tensor, sign: tl.tensor, DIM: tl.constexpr, SERIES: tl.constexpr
) -> tl.tuple:
    head, tail = _coordinate(points, index, DIM - 1, DIM)
    k = (sign * lane).to(tl.float64)
    return _wave(k * head, k * tail, SERIES)


@triton.jit
def _mode_places(run: tl.tensor, lane: tl.tensor, modes: tl.tuple, FFT_ORDER: tl.constexpr) -> tl.tuple:
    """Where these modes of some runs lie, and which exist."""
    DIM: tl.constexpr = len(modes)
    place, pitch = 0, 1
    for axis in tl.static_range(DIM - 1, -1, -1):
        if axis == DIM - 1:
            index = run % tl.cdiv(modes[axis], 16) * 16 + lane
            exists = index < modes[axis]
            run //= tl.cdiv(modes[axis], 16)
        else:
            index = run % modes[axis]
            run //= modes[axis]
        if FFT_ORDER:
            index = tl.where(index < modes[axis] // 2, index + modes[axis], index) - modes[axis] // 2
        place, pitch = place + index * pitch, pitch * modes[axis]
    return place, exists & (run == 0)


@triton.jit
def _load(values: tl.tensor, place: tl.tensor, wanted: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    re = tl.load(values + PARTS * place, wanted, 0.0).to(tl.float64)
    return re, tl.load(values + 2 * place + 1, wanted, 0.0).to(tl.float64) if PARTS == 2 else tl.zeros_like(re)


@triton.jit
def _multiply_add(a: tl.tuple, b: tl.tuple, re: tl.tensor, im: tl.tensor) -> tl.tuple:
    re = tl.dot(-a[1], b[1], tl.dot(a[0], b[0], re, out_dtype=tl.float64), out_dtype=tl.float64)
    return re, tl.dot(a[1], b[0], tl.dot(a[0], b[1], im, out_dtype=tl.float64), out_dtype=tl.float64)


@triton.jit(do_not_specialize=["count", "mz", "my", "mx", "sign", "blocks", "turns", "shares"])
def direct_sums(
    target: tl.tensor,
    source: tl.tensor,
    records: tl.tensor,
    cells: tl.tensor,
    counters: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    mz: tl.tensor,
    my: tl.tensor,
    mx: tl.tensor,
    sign: tl.tensor,
    blocks: tl.tensor,
    turns: tl.tensor,
    shares: tl.tensor,
    DIM: tl.constexpr,
    SERIES: tl.constexpr,
    FFT_ORDER: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    TO_MODES: tl.constexpr,
) -> None:
    """A block of the target is 16 runs, or 16 points. In each turn, each warp takes such a block of the source."""
    modes = (mx,) if DIM == 1 else (my, mx) if DIM == 2 else (mz, my, mx)
    points, size = (records, cells, count), mz * my * mx
    job, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    transform, first = (job // blocks).to(tl.int64), job % blocks * 16
    lane, warp = tl.arange(0, 16), 16 * tl.arange(0, WARPS)[:, None, None]
    down, across = lane[None, :, None], lane[None, None, :]
    re, im = tl.zeros((WARPS, 16, 16), tl.float64), tl.zeros((WARPS, 16, 16), tl.float64)
    if TO_MODES:
        source += PARTS * transform * count
        for turn in range(share, turns, shares):
            start = turn * WARPS * 16 + warp
            x, y = _load(source, start + across, start + across < count, PARTS)
            cosine, sine = _run_waves(points, start + across, first + down, modes, sign, SERIES)
            shared = _shared_waves(points, start + down, across, sign, DIM, SERIES)
            re, im = _multiply_add((x * cosine - y * sine, x * sine + y * cosine), shared, re, im)
        total = tl.join(tl.sum(re, 0), tl.sum(im, 0)).reshape(512)
    else:
        source += 2 * transform * size
        shared = _shared_waves(points, first + across + 0 * warp, down, sign, DIM, SERIES)
        for turn in range(share, turns, shares):
            run = turn * WARPS * 16 + warp + down
            place, exists = _mode_places(run, across, modes, FFT_ORDER)
            x, y = _multiply_add(_load(source, place, exists, 2), shared, tl.zeros_like(re), tl.zeros_like(im))
            cosine, sine = _run_waves(points, first + across, run, modes, sign, SERIES)
            re, im = re + x * cosine - y * sine, im + x * sine + y * cosine
        total = tl.join(tl.sum(tl.sum(re, 1), 0), tl.sum(tl.sum(im, 1), 0)).reshape(32)

    SIZE: tl.constexpr = total.shape[0]
    cell, ready = tl.arange(0, SIZE), shares == 1
    if shares > 1:
        slots = partials + job * shares * SIZE + cell
        total, ready = sum_parts(total, slots, SIZE, share, shares, counters + job, False, 8)
    if ready:
        if TO_MODES:
            places, wanted = _mode_places(first + cell // 32, cell // 2 % 16, modes, FFT_ORDER)
            tl.store(target + 2 * (transform * size + places) + cell % 2, total, wanted)
        else:
            point = first + cell // 2
            tl.store(
                target + PARTS * (transform * count + point) + cell % 2, total, (point < count) & (cell % 2 < PARTS)
            )


def direct_launch(gpu: Gpu, problem: Problem, way: Way) -> Callable[[int, int, Points], None]:
    """A function of the addresses of the result and the data, and of the points."""
    to_modes = problem.spreads(way.adjoint)
    blocks, turns, shares = direct_shares(problem, way.transforms, to_modes)
    launch = bind(
        direct_sums,
        gpu,
        way.transforms * blocks * shares,
        [
            Pointer(kind, False)
            for kind in (*[problem.real] * 2, torch.float64, torch.int32, torch.int32, torch.float64)
        ],
        *(problem.points, *(1, 1, *problem.modes)[-3:], -problem.sign if way.adjoint else problem.sign),
        *(blocks, turns, shares, problem.dim, _SINE, problem.fft_order, way.parts, DIRECT_WARPS, to_modes),
        num_warps=DIRECT_WARPS,
        num_stages=1,
    )

    def run(target: int, source: int, points: Points) -> None:
        scratch = workspace(gpu) if shares > 1 else points.table
        at = scratch.data_ptr()
        launch(
            target, source, points.records.data_ptr(), points.table.data_ptr(), at, at + COUNTER_BYTES * (shares > 1)
        )

    return run
