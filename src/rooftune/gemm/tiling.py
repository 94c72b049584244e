"""How the work is shared out: the order of the tiles, and the sum over the parts of a tile that is split along K."""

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


@triton.jit
def sum_parts(
    total: tl.tensor,
    slots: tl.tensor,
    pitch: tl.constexpr,
    mine: tl.tensor,
    parts: tl.tensor,
    counter: tl.tensor,
    WARPS: tl.constexpr,
) -> tl.tuple:
    """Hand in one part of a tile. The last to do so gets the sum, and True.

    `slots` points to the first part's elements. Nobody waits, so no order of scheduling can deadlock. The parts are
    added in their own order whoever comes last, so the bits never vary.
    """
    tl.store(slots + mine * pitch, total)
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    if last:
        tl.store(counter, 0)
        total = tl.load(slots, cache_modifier=".cg")
        AT_ONCE: tl.constexpr = max(1, min(8, 2048 * WARPS // total.numel))  # loads in flight, as registers allow
        for first in range(1, parts, AT_ONCE):
            for i in tl.static_range(AT_ONCE):
                part = tl.minimum(first + i, parts - 1)
                total += tl.where(first + i < parts, tl.load(slots + part * pitch, cache_modifier=".cg"), 0.0)
    return total, last
