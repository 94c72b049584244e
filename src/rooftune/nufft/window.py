"""The spreading window: one polynomial in u = 1 - (2t / width)², which vanishes at the window's edge.

Its coefficients are fitted to make the transform's own error least, not to follow a known function.
The fit also measures that error, so no formula has to guess it.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre

_NODES, _WEIGHTS = legendre.leggauss(24)
_NODES, _WEIGHTS = np.concatenate([[0], (_NODES + 1) / 2, [1]]), np.concatenate([[0], _WEIGHTS / 2, [0]])
"""A quadrature rule on [0, 1], with the two ends added so that errors are seen there too."""


@dataclass(frozen=True)
class Window:
    width: int
    upsampling: float
    coefficients: tuple[float, ...]
    """Of u, u², and so on. They sum to 1, the value at the centre."""
    typical: float
    """The error along one axis, as a root mean square over modes and positions."""
    worst: float
    """The error along one axis at the worst mode and position."""
    by_position: tuple[tuple[float, float], ...]
    """For each position in a cell: the variance of the error over modes, and its squared mean."""
    typical_gain: float
    """How much deconvolution along one axis magnifies rounding errors, over all modes."""
    edge_gain: float
    """And at the last mode."""

    def error_at_one_position(self, dim: int) -> float:
        """The error over all modes, if every point has the same, worst, place in its cell."""
        return math.sqrt(max(dim * variance + dim**2 * bias for variance, bias in self.by_position))

    @functools.cached_property
    def spectrum(self) -> tuple[float, ...]:
        """The window's Fourier transform at k radians a cell: coefficients of 1, v, v², … in v = 1 - (kσ/π)²."""
        z, weights = legendre.leggauss(64)
        v = (1 + np.cos(np.linspace(0, np.pi, 64))) / 2
        values = _powers(1 - z * z, len(self.coefficients)) @ self.coefficients
        angles = np.outer(np.sqrt(1 - v) * np.pi / self.upsampling, z * self.width / 2)
        exact = np.cos(angles) @ (values * weights * self.width / 2)
        for terms in range(2, 24):
            basis = np.vander(v, terms, increasing=True) / exact[:, None]
            fitted = _least_squares(basis, np.ones_like(v))
            if np.abs(basis @ fitted - 1).max() < max(0.02 * self.typical, 2e-15 * self.edge_gain):
                break
        return tuple(map(float, fitted))


def _powers(u: np.ndarray, terms: int) -> np.ndarray:
    return u[..., None] ** np.arange(1, terms + 1)


def _least_squares(matrix: np.ndarray, target: np.ndarray) -> np.ndarray:
    scale = np.linalg.norm(matrix, axis=0)
    return np.linalg.lstsq(matrix / scale, target, rcond=1e-15)[0] / scale


@functools.cache
def fit(width: int, upsampling: float, terms: int, double: bool) -> Window:
    """The window of this width with the least error for modes up to π / `upsampling` radians a cell."""
    t = _NODES[:, None] + np.arange(width) - width / 2
    powers = _powers(1 - (2 * t / width) ** 2, terms)
    # What a point at each position gives for each mode. The mean over positions is divided out by
    # deconvolution, and the rest is the error.
    response = np.exp(1j * (_NODES * np.pi / upsampling)[:, None] * t[:, None, :]) @ powers
    spectrum = np.tensordot(_WEIGHTS, response.real, 1)
    residual = response - spectrum

    # Start from a Kaiser-Bessel window's power series, and correct it. The last mode and the positions on
    # grid nodes count extra, and so do large coefficients, whose sum cancels and magnifies rounding.
    beta = math.pi * math.sqrt(max((width * (1 - 0.5 / upsampling)) ** 2 - 0.8, 0.1))
    coefficients = np.array([(beta / 2) ** (2 * j) / math.factorial(j) ** 2 for j in range(1, terms + 1)])
    emphasis = np.sqrt(np.outer(_WEIGHTS + 0.1 * np.isin(_NODES, (0, 0.5, 1)), _WEIGHTS + 0.03 * (_NODES == 1)))
    rounding = 4e-17 if double else 2e-8
    for _ in range(4):
        coefficients /= coefficients.sum()
        scale = spectrum @ coefficients
        rows = (residual * (emphasis / scale)[..., None]).reshape(-1, terms)
        level = _WEIGHTS @ (spectrum / scale[:, None])
        matrix = np.vstack([rows.real, rows.imag, rounding * np.eye(terms), 0.1 * level])
        coefficients += _least_squares(matrix, np.append(-matrix[:-1] @ coefficients, 0))

    coefficients = (coefficients / coefficients.sum()).astype(np.float64 if double else np.float32).astype(float)
    scale = spectrum @ coefficients
    gain = math.sqrt(_WEIGHTS @ ((powers @ coefficients) ** 2).sum(1)) / scale
    error = residual @ coefficients / scale
    squares = np.abs(error) ** 2 + (rounding * (np.linalg.norm(coefficients) + beta / 3) * gain) ** 2
    power, bias = squares @ _WEIGHTS, (error.real @ _WEIGHTS) ** 2
    return Window(
        width,
        upsampling,
        tuple(map(float, coefficients)),
        typical=math.sqrt(_WEIGHTS @ power),
        worst=math.sqrt(squares.max()),
        by_position=tuple(zip(power - bias, bias, strict=True)),
        typical_gain=math.sqrt(_WEIGHTS @ gain**2),
        edge_gain=float(gain[-1]),
    )
