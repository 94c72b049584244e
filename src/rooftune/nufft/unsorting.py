"""Interpolated values, from the order of the sorted points back into the caller's.

Beyond the cache, a scattered write of part of a sector costs three times a scattered read. And as each bin's points are
nearly in the caller's order, reads in that order use the whole of a sector before it leaves the cache.
"""

import torch
import triton
import triton.language as tl

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.nufft.sorting import Arrangement

_BLOCK = 512


@triton.jit(do_not_specialize=["count", "stride"])
def unsort(
    target: tl.tensor,
    source: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    stride: tl.int64,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Transforms lie `count` apart in the source, and `stride` apart in the target."""
    blocks = tl.cdiv(count, BLOCK)
    transform = (tl.program_id(0) // blocks).to(tl.int64)
    index = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    part = tl.arange(0, PARTS)[None, :]
    place = tl.load(places + index, index < count, 0, eviction_policy="evict_first")
    values = tl.load(source + PARTS * (transform * count + place) + part, index < count)
    tl.store(target + PARTS * (transform * stride + index) + part, values, index < count, eviction_policy="evict_first")


def with_unsorting(
    interpolate: Launch, gpu: Gpu, layout: Arrangement, data: torch.dtype, stride: int, transforms: int, parts: int
) -> Launch:
    """From a launch that writes values in the sorted order, one that takes the same and writes the caller's order."""
    pointers, count, device = (Pointer(data), Pointer(data), Pointer(torch.int32)), layout.count, gpu.device
    launch = bind(unsort, gpu, -(-count // _BLOCK) * transforms, pointers, count, stride, parts, _BLOCK)

    def run(grid: int, values: int, records: int, table: int, peaks: int, sides: int) -> None:
        by_place = torch.empty_strided((parts * transforms * count,), (1,), dtype=data, device=device)
        interpolate(grid, by_place.data_ptr(), records, table, peaks, sides)
        launch(values, by_place.data_ptr(), table + 4 * layout.places_start)

    return run
