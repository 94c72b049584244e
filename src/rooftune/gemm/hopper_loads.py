"""The Hopper kernel's schedule, and its producer warp. hopper.py describes the whole.

TILE holds the rows of one consumer, the tile's columns, a step's depth, the consumers, the halves (1 or 2), and
whether A and B are stored transposed.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from rooftune.core import toolchain
from rooftune.core.device import await_previous_kernel
from rooftune.gemm.tiling import tile_position

tma_load, _ = toolchain.gluon_copies()


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wrapped = stage == STAGES - 1
    return gl.where(wrapped, 0, stage + 1), gl.where(wrapped, phase ^ 1, phase)


@gluon.jit
def share(work: gl.tuple) -> gl.tuple:
    """This program's stretch of the shared tiles' steps, and how many tiles that touches."""
    tiles, whole, sharers, steps = work[0], work[1], work[2], work[3]
    program = gl.minimum(gl.program_id(0), sharers)
    start, end = (
        (tiles - whole) * steps * program // sharers,
        (tiles - whole) * steps * gl.minimum(program + 1, sharers) // sharers,
    )
    return start, end, gl.where(end > start, (end - 1) // steps - start // steps + 1, 0)


@gluon.jit
def turns(work: gl.tuple, SPLIT: gl.constexpr) -> gl.tensor:
    count = gl.cdiv(gl.maximum(work[1] - gl.program_id(0), 0), gl.num_programs(0))
    if SPLIT:
        count += share(work)[2]
    return count


@gluon.jit
def assignment(turn: gl.tensor, work: gl.tuple, SPLIT: gl.constexpr) -> gl.tuple:
    """The tile of one of this program's turns, and its first and last step.

    Shared tiles come last, so that until then the programs keep in step, and the cache serves them together.
    """
    whole, steps = work[1], work[3]
    if SPLIT:
        start, end, _ = share(work)
        own = turn - turns(work, False)
        tile = start // steps + own
        first, last = gl.maximum(start - tile * steps, 0), gl.minimum(end - tile * steps, steps)
        tile = gl.where(own >= 0, whole + tile, gl.program_id(0) + turn * gl.num_programs(0))
        return tile, gl.where(own >= 0, first, 0), gl.where(own >= 0, last, steps)
    else:
        return gl.program_id(0) + turn * gl.num_programs(0), steps * 0, steps


@gluon.jit
def place_of(item: gl.tensor, places: gl.tuple) -> gl.tensor:
    """A matrix's index along its descriptor's batch axis. A table holds each index n as 2n + 3, as views do."""
    if len(places) == 0:
        return item
    else:
        place = places[0]
        for entry in gl.static_range(1, len(places)):
            place = gl.where(item == entry, places[entry], place)
        return (place >> 1) - 1


@gluon.jit
def _position(tile: gl.tensor, operands: gl.tuple, work: gl.tuple) -> gl.tuple:
    """The matrices of A and of B that a tile needs, and its row and column."""
    item, row, column = tile_position(tile, work[4], work[5], work[6])
    return place_of(item, operands[4]) * operands[2], place_of(item, operands[5]) * operands[3], row, column


@gluon.jit
def _load_stage(
    operands: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    arrival: gl.shared_memory_descriptor,
    position: gl.tuple,
    step: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    a, b = operands[0], operands[1]
    a_place, b_place, row, column = position
    CONSUMERS: gl.constexpr = TILE[3]
    HALVES: gl.constexpr = TILE[4]
    k, n = step * TILE[2], column * TILE[1]
    mbarrier.expect(arrival, HALVES * (CONSUMERS * TILE[0] + TILE[1]) * TILE[2] * 2)
    for half in gl.static_range(HALVES):
        slot, a_item, b_item = stage * HALVES + half, a_place * HALVES + half, b_place * HALVES + half
        for i in gl.static_range(CONSUMERS):
            m = (row * CONSUMERS + i) * TILE[0]
            tma_load(a, [a_item, k, m] if TILE[5] else [a_item, m, k], arrival, ring[0].index(slot * CONSUMERS + i))
        tma_load(b, [b_item, n, k] if TILE[6] else [b_item, k, n], arrival, ring[1].index(slot))


@gluon.jit
def produce(
    operands: gl.tuple,
    ring: gl.tuple,
    warmed: gl.shared_memory_descriptor,
    work: gl.tuple,
    TILE: gl.constexpr,
    SPLIT: gl.constexpr,
) -> None:
    full, empty = ring[2], ring[3]
    LAST: gl.constexpr = full.shape[0] - 1
    count = turns(work, SPLIT)
    tile, start, _ = assignment(count * 0, work, SPLIT)
    position = _position(tile, operands, work)
    # While the previous kernel drains, fetch the first step and throw it away, as it may be out of date.
    # The descriptors and the lines are then in the caches when the real load asks for them.
    _load_stage(operands, ring, gl.to_tensor(LAST), warmed, position, start, TILE)
    await_previous_kernel(True)
    stage, phase = 0, 1
    for turn in range(count):
        # Not carried over like the position: Triton 3.6 drops a carried value that only bounds an inner loop.
        steps = assignment(turn, work, SPLIT)
        for step in range(steps[1], steps[2]):
            mbarrier.wait(warmed, 0, pred=stage == LAST)
            mbarrier.wait(empty.index(stage), phase)
            _load_stage(operands, ring, stage, full.index(stage), position, step, TILE)
            stage, phase = advance(stage, phase, full.shape[0])
        following = assignment(gl.minimum(turn + 1, count - 1), work, SPLIT)[0]
        position = _position(following, operands, work)
    mbarrier.wait(warmed, 0)
