"""Spreading and interpolation point by point, for any width, density and GPU.

Neighbouring lanes take neighbouring cells of a stencil's row, so each row is one memory transaction.
Spreading adds into a float64 grid whatever the working precision, since any number of points may meet in a cell.
"""

import torch
import triton
import triton.language as tl

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.nufft.device import quantised, range_scale, window
from rooftune.nufft.sorting import Arrangement


@triton.jit
def _periodic(cell: tl.tensor, size: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """NARROW is for a grid that is narrower than the window."""
    return cell % size if NARROW else tl.where(cell >= size, cell - size, cell)


@triton.jit(do_not_specialize=["count", "stride", "cells", "nz", "ny", "nx"])
def pointwise(
    grid: tl.tensor,
    values: tl.tensor,
    records: tl.tensor,
    first_cells: tl.tensor,
    peaks: tl.tensor,
    sides: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    cells: tl.tensor,
    nz: tl.tensor,
    ny: tl.tensor,
    nx: tl.tensor,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SORTED: tl.constexpr,
    NARROW: tl.constexpr,
    SCALED: tl.constexpr,
    POINTS: tl.constexpr,
    SPREAD: tl.constexpr,
    LIMBS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = WINDOW[0]
    real = records.dtype.element_ty
    blocks = tl.cdiv(count, POINTS)
    transform = (tl.program_id(0) // blocks).to(tl.int64)
    place = (tl.program_id(0) % blocks * POINTS + tl.arange(0, POINTS)).to(tl.int64)[:, None, None]
    inside = place < count
    lane = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :, None]
    part = tl.arange(0, PARTS)[None, None, :]
    records += place * (DIM + SORTED)
    first_cells += place * DIM
    index = place
    if SORTED:
        index = tl.load(records.to(tl.pointer_type(tl.int64 if real == tl.float64 else tl.int32)) + DIM, inside, 0)
    values += PARTS * (transform * stride + index) + part
    grid += 2 * transform * cells * (LIMBS if LIMBS else 1)

    x = tl.load(records + DIM - 1, inside, 0.0)
    column = 2 * _periodic(tl.load(first_cells + DIM - 1, inside, 0) + lane, nx, NARROW).to(tl.int64) + part
    y, first_y, z, first_z = x, 0, x, 0
    if DIM > 1:
        y, first_y = tl.load(records + DIM - 2, inside, 0.0), tl.load(first_cells + DIM - 2, inside, 0)
    if DIM > 2:
        z, first_z = tl.load(records, inside, 0.0), tl.load(first_cells, inside, 0)
    along_x = window(x - lane.to(real), WINDOW, 1.0) + (x + y + z) * 0.0  # a NaN coordinate gives NaN
    active = inside & (lane < WIDTH)

    if SPREAD:
        line = tl.load(values, inside, 0.0).to(grid.dtype.element_ty) * along_x
    else:
        line = tl.zeros((POINTS, lane.shape[1], PARTS), real)
    for i in range(WIDTH if DIM > 2 else 1):
        weight_z, plane = 1.0, 0
        if DIM > 2:
            weight_z, plane = window(z - i, WINDOW, 1.0), _periodic(first_z + i, nz, NARROW).to(tl.int64) * ny
        for j in range(WIDTH if DIM > 1 else 1):
            weight, row = weight_z, 0
            if DIM > 1:
                weight, row = weight_z * window(y - j, WINDOW, 1.0), plane + _periodic(first_y + j, ny, NARROW)
                row = row.to(tl.int64) * nx
            if LIMBS:
                rest = line * weight
                for limb in tl.static_range(LIMBS):
                    term = quantised(rest, tl.load(sides + transform * LIMBS + limb))
                    tl.atomic_add(
                        grid + 2 * limb * cells.to(tl.int64) + (2 * row + column), term, active, sem="relaxed"
                    )
                    rest -= term
            elif SPREAD:
                tl.atomic_add(grid + (2 * row + column), line * weight, active, sem="relaxed")
            else:
                line += tl.load(grid + (2 * row + column), active, 0.0) * weight
    if not SPREAD:
        result = tl.sum(line * along_x, 1, keep_dims=True)
        if SCALED:
            result = result.to(tl.float64) * range_scale(tl.load(peaks + transform), False)
        tl.store(values, result, inside)


def pointwise_launch(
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
    """A launch that takes the addresses of the grid, values, records, first cells, peaks and rounders."""
    grid, width = layout.grid, layout.grid.window.width
    points = (1024 if len(grid.shape) == 1 else 256) // triton.next_power_of_2(width)
    types = torch.float64 if spread else layout.real, data, layout.real, torch.int32, torch.int32, torch.float64
    return bind(
        pointwise,
        gpu,
        -(-layout.count // points) * transforms,
        [Pointer(kind) for kind in types],
        *(layout.count, stride, grid.cells, *(1, 1, *grid.shape)[-3:]),
        *(len(grid.shape), (width, *grid.window.coefficients), layout.sorted, min(grid.shape) < width),
        *(layout.real.itemsize < data.itemsize, points, spread, limbs, parts),
    )
