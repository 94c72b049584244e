"""Type 3's factors. With C and D the centres of the points x and the targets s,

    s·x = s·C + D·(x - C) + (s - D)·(x - C)

The last term is a transform between small, centred sets. The other two are a factor per target and per point.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from rooftune.core.device import polynomial
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.nufft.device import range_scale
from rooftune.nufft.sorting import Axis
from rooftune.nufft.window import Window

_BLOCK = 512
_TURN = tl.constexpr(2 * math.pi)


@triton.jit(do_not_specialize=["z_step", "y_step", "x_step", "count"])
def make_factors(
    factors: tl.tensor,
    z: tl.tensor,
    z_step: tl.int64,
    z_centre: tl.float64,
    z_rate: tl.float64,
    z_band: tl.float64,
    y: tl.tensor,
    y_step: tl.int64,
    y_centre: tl.float64,
    y_rate: tl.float64,
    y_band: tl.float64,
    x: tl.tensor,
    x_step: tl.int64,
    x_centre: tl.float64,
    x_rate: tl.float64,
    x_band: tl.float64,
    count: tl.int64,
    DIM: tl.constexpr,
    SPECTRUM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """exp(i Σ rate·(x - centre)) or, given a spectrum, exp(i Σ rate·x) over its value at band·(x - centre)."""
    axes = (
        (z, z_step, z_centre, z_rate, z_band),
        (y, y_step, y_centre, y_rate, y_band),
        (x, x_step, x_centre, x_rate, x_band),
    )
    real = factors.dtype.element_ty
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    phase, size = tl.zeros((BLOCK,), tl.float64), tl.full((BLOCK,), 1.0, real)
    for i in tl.static_range(3 - DIM, 3):
        values, step, centre, rate, band = axes[i]
        coordinate = tl.load(values + index * step, index < count, 0.0).to(tl.float64)
        if SPECTRUM is None:
            phase += (coordinate - centre) * rate
        else:
            phase += coordinate * rate
            place = ((coordinate - centre) * band).to(real)
            size *= polynomial(1.0 - place * place, SPECTRUM, 0, 1.0)
    if real == tl.float32:
        phase = (phase - _TURN * tl.floor(phase * (1 / _TURN) + 0.5)).to(real)
    where = factors + 2 * index[:, None] + tl.arange(0, 2)[None, :]
    tl.store(where, tl.join(tl.cos(phase) / size, tl.sin(phase) / size), (index < count)[:, None])


@triton.jit(do_not_specialize=["count"])
def apply_factors(
    target: tl.tensor,
    source: tl.tensor,
    factors: tl.tensor,
    peaks: tl.tensor,
    count: tl.int64,
    SCALED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """target = source · factors for each transform. With SCALED, one is float64 and the other float32."""
    blocks = tl.cdiv(count, BLOCK).to(tl.int32)
    transform = tl.program_id(0) // blocks
    index = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    where, inside = 2 * index + tl.arange(0, 2)[None, :], index < count
    a, b = tl.split(tl.load(source + 2 * transform * count + where, inside, 0.0))
    c, d = tl.split(tl.load(factors + where, inside, 0.0))
    product = tl.join(a * c - b * d, a * d + b * c)
    if SCALED:
        product = product.to(tl.float64) * range_scale(
            tl.load(peaks + transform), source.dtype.element_ty == tl.float64
        )
    tl.store(target + 2 * transform * count + where, product, inside)


class Factors:
    """Makes and applies the factors of the points or, given the first stage's window, of the targets."""

    def __init__(
        self, gpu: Gpu, count: int, dim: int, data: torch.dtype, real: torch.dtype, window: Window | None
    ) -> None:
        self.gpu, self.count, self.data, self.real = gpu, count, data, real
        leading = Pointer(real), *(Pointer(data, False), 0, 0.0, 0.0, 0.0) * 3
        self._make = bind(
            make_factors, gpu, -(-count // _BLOCK), leading, count, dim, window and window.spectrum, _BLOCK
        )

    def make(self, axes: Sequence[Axis], rates: Sequence[float], bands: Sequence[float]) -> torch.Tensor:
        factors = torch.empty(2 * self.count, dtype=self.real, device=self.gpu.device)
        words = [
            (axis.values.data_ptr(), axis.values.stride(0), axis.centre, rate, band)
            for axis, rate, band in zip(axes, rates, bands, strict=True)
        ]
        self._make(factors.data_ptr(), *(word for axis in (words[0], words[0], *words)[-3:] for word in axis))
        return factors

    def launch(self, transforms: int, incoming: bool) -> Launch:
        """A launch that takes the addresses of the target, the source, the factors and the peaks.

        `incoming` values go from the data's type to the working one, and the others back.
        """
        types = (self.real, self.data) if incoming else (self.data, self.real)
        pointers = [Pointer(kind) for kind in (*types, self.real, torch.int32)]
        scaled = self.real.itemsize < self.data.itemsize
        return bind(
            apply_factors, self.gpu, -(-self.count // _BLOCK) * transforms, pointers, self.count, scaled, _BLOCK
        )
