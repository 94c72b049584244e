"""Spreading and interpolation as matrix products on the tensor cores.

A job is some points of one bin, whose stencils all lie in one small tile of the grid. The window is separable,
so with `kx`, `ky` and `kz` its values along each axis and `c` the strengths,

    spreading is      tile[x, zy] += (kx · c)[x, p] @ (kz ⊗ ky)[p, zy]
    interpolation is  c[p] = Σ (kx[p, x] @ tile[x, zy]) · (kz ⊗ ky)[p, zy]

The tile stays in registers for the whole job. Several transforms share one evaluation of the window.
In 2D the tile has one plane. In 1D it has one row too, repeated to the instruction's eight columns.
"""

import torch

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.nufft.sorting import Arrangement
from rooftune.nufft.space import tile_warps, tile_words
from rooftune.nufft.tile_interpolate import interpolate_tiles
from rooftune.nufft.tile_spread import drain_sides, spread_tiles


def tile_launch(
    gpu: Gpu,
    layout: Arrangement,
    config: Config,
    data: torch.dtype,
    stride: int,
    transforms: int,
    spread: bool,
    limbs: int,
    parts: int,
) -> Launch:
    """A launch that takes the addresses of the grid, values, records, jobs, peaks, and side tiles or rounders."""
    grid, precision, per_pass = layout.grid, config["precision"], min(config["transforms"], transforms)
    dim, sizes, wide = len(grid.shape), (1, 1, *grid.shape)[-3:], 2 * grid.cells >= 1 << 31
    shape = (dim, *(1, 8)[: 3 - dim], *grid.tile, *(1, 1, *grid.bin_shape)[-3:])
    window = (grid.window.width, *grid.window.coefficients)
    constants = shape, window, precision, per_pass, config["step"], wide, parts
    summed = torch.float64 if limbs else layout.real
    pointers = [Pointer(kind) for kind in (summed, data, layout.real, torch.int32, torch.int32, torch.float64)]
    programs, warps = layout.jobs * -(-transforms // per_pass), tile_warps(config)
    counts = layout.jobs, transforms, stride, grid.cells, *sizes
    if not spread:
        return bind(interpolate_tiles, gpu, programs, pointers, *counts, *constants, num_warps=warps)

    # At 168 registers a third warp fits on each scheduler, and the smallest float32 tile needs barely more.
    registers = 168 if (precision, config["step"], tile_words(config), limbs) == ("float32", 16, 2048, 0) else None
    if parts == 1 and not registers:  # or the assembler aims for 168 itself, and spills
        registers = 255
    with_sides = layout.sides > 0 and not limbs
    fixed = *counts, layout.sides, *constants, with_sides, limbs
    launch = bind(spread_tiles, gpu, programs, pointers, *fixed, num_warps=warps, maxnreg=registers)
    if not with_sides:
        return launch
    leading = pointers[0], pointers[5], pointers[3]
    drain = bind(drain_sides, gpu, layout.sides * transforms, leading, grid.cells, *sizes, layout.sides, shape, wide)

    def spread_and_drain(grid: int, values: int, records: int, jobs: int, peaks: int, sides: int) -> None:
        launch(grid, values, records, jobs, peaks, sides)
        drain(grid, sides, jobs + 16 * layout.jobs)

    return spread_and_drain
