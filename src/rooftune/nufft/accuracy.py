"""From eps to windows: the narrowest that keep the promised error, once rounding is counted in.

The promise is an l2 error of at most 2·eps on random data, and 10·eps for tight clusters and single edge modes.
"""

import functools
import math
from typing import NamedTuple

from rooftune.nufft.window import Window, fit

WIDEST = 20

ROUNDING = {"float16": 4e-4, "float32": 3e-7, "float64": 8e-16}
"""The relative noise that each working precision leaves on the fine grid, FFT included."""


class Budget(NamedTuple):
    """The error that one stage may add."""

    typical: float
    at_one_position: float
    worst: float


def _meets(window: Window, dim: int, precision: str, budget: Budget) -> bool:
    noise, edge_noise = (ROUNDING[precision] * max(1, gain**dim) for gain in (window.typical_gain, window.edge_gain))
    return (
        math.hypot(math.sqrt(dim) * window.typical, noise) <= budget.typical
        and math.hypot(window.error_at_one_position(dim), noise) <= budget.at_one_position
        and math.hypot(dim * window.worst, 2 * edge_noise) <= budget.worst
    )


def _narrowest(dim: int, upsampling: float, precision: str, budget: Budget) -> Window | None:
    double = precision == "float64"
    digits_per_cell = math.pi * math.sqrt(1 - 1 / upsampling)  # no window's error falls faster than this
    first = max(2, int(-math.log(budget.typical) / digits_per_cell))
    for width in range(first, min(first + 5, WIDEST) + 1):
        if _meets(fit(width, upsampling, width + 6, double), dim, precision, budget):
            return fit(width, upsampling, width + 6, double)
    return None


def _shortest(window: Window, dim: int, precision: str, budget: Budget) -> Window:
    """The window of the same width with the fewest terms."""
    for terms in range(max(2, window.width - 3), len(window.coefficients)):
        shorter = fit(window.width, window.upsampling, terms, precision == "float64")
        if _meets(shorter, dim, precision, budget):
            return shorter
    return window


@functools.lru_cache(maxsize=4096)
def windows(
    eps: float, dim: int, upsampling: float, precision: str, stages: int = 1, short: bool = False
) -> tuple[Window, ...] | None:
    """A window for each stage (type 3 has two), or None if this upsampling and precision cannot reach eps.

    `short` spends a little longer to find the fewest terms. The widths are the same.
    """
    share = eps / math.sqrt(stages)
    budget, found = Budget(1.25 * share, 1.85 * share, 9 * share), []
    for _ in range(stages):
        window = _narrowest(dim, upsampling, precision, budget)
        if window is None:
            return None
        found.append(_shortest(window, dim, precision, budget) if short else window)
        # The first stage's deconvolution comes last, and magnifies the second stage's error.
        typical, edge = (max(1, 1.05 * gain**dim) for gain in (window.typical_gain, window.edge_gain))
        budget = Budget(budget.typical / typical, budget.at_one_position / typical, budget.worst / edge)
    return tuple(found)
