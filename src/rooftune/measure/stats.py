"""Ratios between contenders, with their uncertainty."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np


class Ratio(NamedTuple):
    """How many times as fast one contender is as another, with a confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        digits = 3 if self.value < 1.5 else 2
        return f"{self.value:.{digits}f}x [{self.low:.{digits}f}, {self.high:.{digits}f}]"


def speedup(ours: Sequence[float], theirs: Sequence[float], confidence: float = 0.95) -> Ratio:
    """The median over rounds of their time over ours. The interval assumes no distribution."""
    from scipy.stats import quantile_test

    ratios = np.divide(theirs, ours)
    interval = quantile_test(ratios).confidence_interval(confidence)
    low, high = np.nan_to_num(interval.low, nan=0), np.nan_to_num(interval.high, nan=np.inf)
    return Ratio(float(np.median(ratios)), float(low), float(high))


def unpaired_ratio(before: np.ndarray, after: np.ndarray, confidence: float) -> Ratio:
    """The median of each time after over each time before, with the interval that Mann and Whitney's test gives."""
    ratios = np.sort(np.divide.outer(after, before), axis=None)
    spread = math.sqrt(len(ratios) * (len(before) + len(after) + 1) / 12)
    cut = math.floor(len(ratios) / 2 - NormalDist().inv_cdf((1 + confidence) / 2) * spread)
    return Ratio(float(np.median(ratios)), *((0, math.inf) if cut < 0 else map(float, ratios[[cut, -1 - cut]])))
