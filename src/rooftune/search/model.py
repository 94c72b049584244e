"""A surrogate for a config's time: a Gaussian process over features that suit kernel parameters."""

import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

_LENGTH, _NOISE, _SPREAD = 1.5, 0.02, 0.7
"""The prior: a feature's length scale, the noise's share of the variance, and how far their logarithms may stray."""
_DARING = 0.7


def _magnitude(value: Any) -> float | None:
    """The size of a number, or of a tile given as a tuple of numbers."""
    parts = value if isinstance(value, tuple) else (value,)
    return math.prod(map(float, parts)) if all(isinstance(x, Real) and math.isfinite(x) for x in parts) else None


def _columns(values: Sequence[Any]) -> np.ndarray:
    """One parameter's features, a row for each of its values."""
    sizes = [_magnitude(value) for value in values]
    if len(values) <= 2:
        return np.eye(len(values))[:, 1:]
    if None in sizes or len(set(sizes)) < len(sizes):
        return np.eye(len(values)) / math.sqrt(2)
    numbers = np.array(sizes)
    # Sizes act by their ratios, and hardware favours powers of two and whole warps.
    scale = np.log(numbers) if numbers.min() > 0 else numbers.argsort().argsort().astype(float)
    columns = [(scale - scale.min()) / np.ptp(scale)]
    if numbers.min() >= 1 and not (power_of_two := np.frexp(numbers)[0] == 0.5).all():
        traits = (0.5, power_of_two), (1.0, numbers % 32 == 0)
        columns += [weight * trait for weight, trait in traits if 0 < trait.sum() < len(numbers)]
    return np.stack(columns, 1)


class Features:
    """Turns configs, given as the positions of their values, into points of the model's space."""

    def __init__(self, parameters: Mapping[str, Sequence[Any]]) -> None:
        self.tables = [_columns(values) for values in parameters.values()]
        self.owners = [name for name, table in zip(parameters, self.tables, strict=True) for _ in table.T]

    def __call__(self, digits: np.ndarray) -> np.ndarray:
        return np.hstack([table[column] for table, column in zip(self.tables, digits.T, strict=True)])


def warped(costs: np.ndarray) -> np.ndarray:
    """Costs on a scale that stretches the good ones and squeezes the bad. A failure counts as a poor result."""
    right = np.isfinite(costs)
    if not right.any():
        return np.zeros(len(costs))
    best = costs[right].min()
    shifted = costs if best > 0 else costs - best + (np.ptp(costs[right]) or 1)
    speed = np.where(right, shifted[right].min() / shifted, np.nan)
    values = -np.where(right, speed, np.quantile(speed[right], 0.25))
    return (values - values.mean()) / (values.std() or 1)


class Model:
    def __init__(self, dimensions: int, random: np.random.Generator) -> None:
        self.random = random
        self.kernel = ConstantKernel(1.0) * Matern(np.full(dimensions, _LENGTH), nu=2.5) + WhiteKernel(_NOISE)
        self.prior = self.kernel.theta
        self.learned_at = 0

    def _learn(self, objective: Any, theta: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, float]:
        """The likeliest length scales under a prior, without which a few trials would explain anything."""

        def posterior(theta: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = objective(theta)
            deviation = (theta - self.prior) / _SPREAD
            return value + deviation @ deviation / 2, gradient + deviation / _SPREAD

        found = minimize(posterior, theta, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 8})
        return found.x, found.fun

    def guess(self, tried: np.ndarray, costs: np.ndarray, pending: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """A random guess at each candidate's warped cost. The less the model knows, the further the guess strays."""
        values, learn = warped(costs), len(costs) >= 1.15 * self.learned_at
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            process = GaussianProcessRegressor(self.kernel, optimizer=self._learn if learn else None).fit(tried, values)
        if learn:
            self.kernel, self.learned_at = process.kernel_, len(costs)
        if len(pending):  # believe the model about trials under way, so that the next goes elsewhere
            tried, values = np.vstack([tried, pending]), np.append(values, process.predict(pending))
            process = GaussianProcessRegressor(self.kernel, optimizer=None).fit(tried, values)
        mean, deviation = process.predict(candidates, return_std=True)
        deviation = np.sqrt(np.maximum(deviation**2 - self.kernel.k2.noise_level, 1e-12))
        return mean + _DARING * deviation * self.random.standard_normal(len(mean))
