"""Between modes and the fine grid: pad or crop, and divide by the window's spectrum, in one pass."""

import math

import torch
import triton
import triton.language as tl

from rooftune.core.device import polynomial
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.nufft.device import range_scale
from rooftune.nufft.problem import Grid, Shape

_BLOCK = 512


@triton.jit
def _axis(
    index: tl.tensor,
    modes: tl.tensor,
    cells: tl.tensor,
    real: tl.constexpr,
    SPECTRUM: tl.constexpr,
    FFT_ORDER: tl.constexpr,
    PAD: tl.constexpr,
) -> tl.tuple:
    """For indices of the target along one axis: those of the source, which exist, and the spectrum there."""
    if PAD:
        k = tl.where(2 * index < modes, index, index - cells)
        source = tl.where(k < 0, k + modes, k) if FFT_ORDER else k + modes // 2
    else:
        k = tl.where(2 * index < modes, index, index - modes) if FFT_ORDER else index - modes // 2
        source = tl.where(k < 0, k + cells, k)
    exists = k >= -(modes // 2)
    place = tl.where(exists, k, 0).to(real) * (2 * SPECTRUM[0]) / cells.to(real)
    return source, exists, polynomial(1.0 - place * place, SPECTRUM, 1, 1.0)


@triton.jit(do_not_specialize=["rows", "mz", "my", "mx", "nz", "ny", "nx"])
def move_modes(
    target: tl.tensor,
    source: tl.tensor,
    peaks: tl.tensor,
    rows: tl.tensor,
    mz: tl.tensor,
    my: tl.tensor,
    mx: tl.tensor,
    nz: tl.tensor,
    ny: tl.tensor,
    nx: tl.tensor,
    DIM: tl.constexpr,
    SPECTRUM: tl.constexpr,
    FFT_ORDER: tl.constexpr,
    SCALED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAD: tl.constexpr,
) -> None:
    """Write every element of the target: the grid with PAD, else the modes. SPECTRUM starts with the upsampling."""
    real: tl.constexpr = (target if PAD else source).dtype.element_ty
    to_z, to_y, to_x = (nz, ny, nx) if PAD else (mz, my, mx)
    from_z, from_y, from_x = (mz, my, mx) if PAD else (nz, ny, nx)
    blocks = tl.cdiv(to_x, COLUMNS)
    row = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS))[:, None, None]
    column = (tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS))[None, :, None]
    part = tl.arange(0, 2)[None, None, :]
    inside = (row < rows) & (column < to_x)

    transform = row // (to_y * to_z)
    from_row, exists, across = transform, row < rows, 1.0
    if DIM > 2:
        z, z_exists, across = _axis(row // to_y % to_z, mz, nz, real, SPECTRUM, FFT_ORDER, PAD)
        from_row, exists = from_row * from_z + z, exists & z_exists
    if DIM > 1:
        y, y_exists, spectrum = _axis(row % to_y, my, ny, real, SPECTRUM, FFT_ORDER, PAD)
        from_row, exists, across = from_row * from_y + y, exists & y_exists, across * spectrum
    x, x_exists, along = _axis(column, mx, nx, real, SPECTRUM, FFT_ORDER, PAD)

    values = tl.load(source + 2 * (from_row.to(tl.int64) * from_x + x) + part, inside & exists & x_exists, 0.0)
    if SCALED and PAD:
        values *= range_scale(tl.load(peaks + transform, row < rows, 0), True)
    values = values.to(real) * ((1.0 / across) * (1.0 / along))
    if SCALED and not PAD:
        values = values.to(tl.float64) * range_scale(tl.load(peaks + transform, row < rows, 0), False)
    tl.store(target + 2 * (row.to(tl.int64) * to_x + column) + part, values, inside)


def modes_launch(
    gpu: Gpu,
    grid: Grid,
    modes: Shape,
    transforms: int,
    types: tuple[torch.dtype, torch.dtype],
    fft_order: bool,
    scaled: bool,
    pad: bool,
) -> Launch:
    """A launch that takes the addresses of the target, the source and the peaks. `types` are the first two's."""
    *outer, length = grid.shape if pad else modes
    rows = transforms * math.prod(outer)
    # A warp takes whole rows, since a row's factor and address cost more than an element's.
    columns = min(_BLOCK, max(16, triton.next_power_of_2(length)))
    return bind(
        move_modes,
        gpu,
        -(-rows // (_BLOCK // columns)) * -(-length // columns),
        [Pointer(kind) for kind in (*types, torch.int32)],
        *(rows, *(1, 1, *modes)[-3:], *(1, 1, *grid.shape)[-3:], len(modes)),
        *((grid.window.upsampling, *grid.window.spectrum), fft_order, scaled, _BLOCK // columns, columns, pad),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["count"])
def find_peaks(peaks: tl.tensor, values: tl.tensor, count: tl.int64, PARTS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Raise each transform's peak to the exponent bits of its largest float64."""
    blocks = tl.cdiv(count, BLOCK).to(tl.int32)
    transform = tl.program_id(0) // blocks
    index = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    bits = tl.load(values + PARTS * (transform * count + index) + tl.arange(0, PARTS)[None, :], index < count, 0)
    tl.atomic_max(peaks + transform, tl.max((bits >> 52).to(tl.int32) & 0x7FF), sem="relaxed")


def peaks_launch(gpu: Gpu, count: int, transforms: int, parts: int = 2) -> Launch:
    """A launch that takes the addresses of zeroed peaks and of values whose parts are float64."""
    pointers = Pointer(torch.int32), Pointer(torch.int64)
    return bind(find_peaks, gpu, -(-count // 2048) * transforms, pointers, count, parts, 2048, num_warps=8)
