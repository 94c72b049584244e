"""The order in which programs take output tiles."""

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
