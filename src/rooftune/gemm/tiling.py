"""How the work is shared out: the order of the tiles, and the meeting of the parts of a tile that is split along K."""

import triton
import triton.language as tl


@triton.jit
def tile_position(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, group: tl.tensor) -> tl.tuple:
    """A tile's batch, row and column.

    Tiles run down bands of `group` rows, so that those in flight share their operands in the L2 cache.
    Every other band runs backwards, and starts on the columns that the last one left in the cache.
    """
    batch, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    band, tile = tile // (group * tiles_n), tile % (group * tiles_n)
    height = tl.minimum(tiles_m - band * group, group)
    column = tile // height
    return batch, band * group + tile % height, column + band % 2 * (tiles_n - 1 - 2 * column)


_GAVE_UP, _LEFT = tl.constexpr(1 << 10), tl.constexpr(1 << 11)
"""A counter of `meet` holds the programs that have come, a flag, and the programs that have left."""


@triton.jit
def meet(counter: tl.tensor, mine: tl.tensor, parts: tl.tensor, patience: tl.tensor) -> tl.tuple:
    """Wait until a tile's parts are all stored. Returns the first slice that this program must sum, and its stride.

    The others may not be running yet, so the wait ends after `patience` looks, for all at once. Then the last program
    to come sums every slice. Call `leave` afterwards.
    """
    tl.debug_barrier()
    seen = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    last = seen % _GAVE_UP == parts
    while seen % _LEFT < parts:
        patience -= 1
        if patience < 0:
            tl.atomic_cas(counter, seen, seen + _GAVE_UP, sem="relaxed")
        seen = tl.atomic_add(counter, 0, sem="acquire")
    together = seen % _LEFT == parts
    return tl.where(together, mine, tl.where(last, 0, 1 << 30)), tl.where(together, parts, 1)


@triton.jit
def leave(counter: tl.tensor, parts: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Returns a mask for `counter`, which the last to leave must set to zero. One lane asks, so that no other waits."""
    lane = tl.arange(0, 32 * WARPS)
    return (tl.atomic_add(counter + lane, _LEFT, lane == 0, sem="relaxed") // _LEFT == parts - 1) & (lane == 0)
