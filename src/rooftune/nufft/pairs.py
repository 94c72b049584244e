"""Real values at the points, two transforms at a time.

The window is real, so spreading and interpolation keep the two parts of a complex number apart, and one pass over
the points serves two real transforms. Each still has its own FFT. The kernels scale both parts alike, so each
transform is first divided by its largest value, and one that is not finite is left out and comes back as NaN.
"""

import math

import torch

from rooftune.nufft.stage import Stage
from rooftune.nufft.steps import Grids, Placed, Step, Steps

Tensor = torch.Tensor

LEAST_POINTS, MOST_CELLS_PER_POINT = 1 << 19, 4


def worthwhile(stage: Stage) -> bool:
    """Pairing saves a pass over the points, and costs six more launches and a pass over the grids."""
    return stage.count >= LEAST_POINTS and stage.grid.cells <= MOST_CELLS_PER_POINT * stage.count


def _normalise(values: Tensor, out: Tensor) -> Tensor:
    """Divide each row of `values`, [pair, 2, n], by its largest value, which is returned."""
    peaks = torch.linalg.vector_norm(values, math.inf, dim=2, keepdim=True)
    torch.div(values, peaks, out=out).nan_to_num_()
    return peaks


def _rows(memory: Tensor, pairs: int, size: int) -> Tensor:
    """Interleaved real and imaginary parts as [pair, part, n]."""
    return memory[: 2 * pairs * size].view(pairs, size, 2).mT


def _real_parts(memory: Tensor, pairs: int, size: int) -> Tensor:
    """Those of two complex grids for each pair, as [pair, 2, n]."""
    return memory[: 4 * pairs * size].view(pairs, 2, size, 2)[..., 0]


def to_modes(steps: Steps) -> dict[str, Step]:
    (stage,), pairs = steps.stages, steps.way.transforms // 2
    spread = steps.spreading(0, pairs, stage.real, scaled=False)
    crop = steps.cropping(steps.problem.modes, steps.data, scaled=False)

    def pack_and_spread(placed: Placed, strengths: Tensor, out: Tensor) -> tuple[Grids, Tensor]:
        packed = strengths.new_empty(strengths.numel(), dtype=stage.real)
        peaks = _normalise(strengths.view(pairs, 2, -1), _rows(packed, pairs, stage.count))
        return spread(placed, packed, out), peaks

    def unpack_and_crop(placed: Placed, state: tuple[Grids, Tensor], out: Tensor) -> None:
        ((shared, _), peaks), cells = state, stage.grid.cells
        grids = shared.new_zeros(4 * pairs * cells)
        _real_parts(grids, pairs, cells).copy_(_rows(shared, pairs, cells))
        crop(placed, (grids, 0), out)
        torch.view_as_real(out).view(pairs, 2, -1).mul_(peaks)

    return {"spread": pack_and_spread, "FFT": unpack_and_crop}


def to_points(steps: Steps) -> dict[str, Step]:
    (stage,), pairs = steps.stages, steps.way.transforms // 2
    pad = steps.padding(steps.problem.modes, stage.real, scaled=False)
    interpolate = steps.interpolating(0, pairs, stage.real)

    def pad_and_pack(placed: Placed, modes: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        parts = torch.view_as_real(modes).view(pairs, 2, -1)
        normalised = torch.empty_like(parts, dtype=stage.real)
        peaks = _normalise(parts, normalised)
        return _real_parts(pad(placed, normalised, out)[0], pairs, stage.grid.cells).mT.contiguous(), peaks

    def interpolate_and_unpack(placed: Placed, state: tuple[Tensor, Tensor], out: Tensor) -> None:
        packed = out.new_empty(out.numel(), dtype=stage.real)
        interpolate(placed, (state[0], 0), packed)
        torch.mul(_rows(packed, pairs, stage.count), state[1], out=out.view(pairs, 2, -1))

    return {"FFT": pad_and_pack, "interpolate": interpolate_and_unpack}
