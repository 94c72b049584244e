"""Spreading that gives the same bits on every run.

Atomic additions come in any order, and rounding makes the order matter. So each term is first rounded to a multiple
of one quantum, which is so coarse that every partial sum is exact in float64. Adding a large number, the rounder,
and taking it away again does that. Where one grid of such multiples is too coarse for the working precision, what
the rounding left over goes to a second grid with a finer quantum, and so on. These grids are the limbs.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from rooftune.core.space import Config
from rooftune.nufft.accuracy import ROUNDING
from rooftune.nufft.sorting import Points
from rooftune.nufft.stage import Stage

Tensor = torch.Tensor

_EXPONENT_BITS = 0x7FF << 52
_QUANTUM = 2.0**-49
"""A rounder is 12 times the power of two below a bound on the sums, so its last bit is at most this much of that."""


def _overlap(stage: Stage) -> int:
    """How often one stencil can meet one cell, rounded up to a power of two: more than once on a narrow grid."""
    return 1 << (math.prod(-(-stage.grid.window.width // size) for size in stage.grid.shape) - 1).bit_length()


def _refinement(stage: Stage) -> float:
    """A limb's bound over that of the limb before it: each point may leave half a quantum in a cell."""
    return _QUANTUM * _overlap(stage) * (1 << max(1, stage.count - 1).bit_length())


def _limbs(stage: Stage, precision: str) -> int:
    """As few as keep the noise from the last quantum well under the working precision's or the window's."""
    window, dim = stage.grid.window, len(stage.grid.shape)
    allowed = max(ROUNDING[precision] / 4, window.typical / 10 / max(1, window.edge_gain**dim))
    terms = stage.count * window.width**dim
    if stage.tiled:
        terms = min(terms, sum(layout.jobs for layout in stage.layouts) * math.prod(stage.grid.tile))
    # The bound is the sum of the strengths' sizes, which is at most √(2·count) times their norm.
    noise = _QUANTUM * _overlap(stage) * math.sqrt(2 * stage.count * terms / 6)
    return next(1 + more for more in itertools.count() if noise * _refinement(stage) ** more <= allowed)


def exact_spreading(
    stage: Stage, config: Config, source: torch.dtype, parts: int, transforms: int
) -> Callable[[Tensor, Tensor, Sequence[Points], int], None]:
    """A function of the grids' memory, the strengths, the points in order, and the address of the peaks."""
    limbs, size = _limbs(stage, config["precision"]), 2 * stage.grid.cells
    spread = stage.transfer(config, source, parts, transforms, spread=True, limbs=limbs)
    factors = [12 * _overlap(stage) * _refinement(stage) ** limb for limb in range(limbs)]

    def run(memory: Tensor, strengths: Tensor, points: Sequence[Points], peaks: int) -> None:
        numbers = strengths.view(-1).view(source).view(transforms, -1)
        bounds = torch.linalg.vector_norm(numbers, 1, dim=1, dtype=torch.float64)
        powers = (bounds.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
        rounders = torch.stack([powers * factor for factor in factors], 1)
        grids = rounders.new_zeros(transforms, limbs, size)
        spread(grids.data_ptr(), strengths.data_ptr(), points, peaks, rounders.data_ptr())
        memory[: transforms * size].view(transforms, size).copy_(grids[:, 0] if limbs == 1 else grids.sum(1))

    return run
