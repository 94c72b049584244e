"""Density compensation by Pipe and Menon's iteration: divide each weight by the weighted density at its point."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rooftune.nufft.problem import Problem

Tensor = torch.Tensor

_EPS = 1e-4
"""It sets the window's width, about five cells of a grid with two cells to a mode: wide enough to bridge the gaps of
any sampling that can be reconstructed."""
_LEAST_CELLS = 12
"""FINUFFT wants a grid of twice its window's width."""


def density_weights(problem: Problem, coordinates: Tensor, iterations: int, make_plan: Callable[..., Any]) -> Tensor:
    if operator.index(iterations) < 1:
        raise ValueError(f"iterations must be at least 1; got {iterations}")
    # A short axis is laid out several times over. The points go into one period, and the periods are kept equal.
    periods = [max(2 * size, 1) for size in problem.modes]
    repeats = [-(-_LEAST_CELLS // period) for period in periods]
    cells, real = tuple(map(operator.mul, repeats, periods)), problem.real
    plan = make_plan(cells, _EPS, 1, problem.dtype, gpu_spreadinterponly=1)
    folded = torch.remainder(coordinates + math.pi, 2 * math.pi) - math.pi
    plan.setpts(*((x / count).to(real) for x, count in zip(folded, repeats, strict=True)), check=False)
    weights = torch.ones_like(coordinates[0], dtype=real)
    for _ in range(iterations):
        grid = plan.execute(weights)
        for axis, count in enumerate(repeats, grid.ndim - problem.dim):
            if count > 1:
                split = grid.unflatten(axis, (count, -1))
                split.copy_(split.sum(axis, keepdim=True))
        weights /= plan.execute_adjoint(grid, real=True)
    # At a density of one point to a cell, each would now weigh one over the square of the window's integral.
    integrals = plan.execute_adjoint(weights.new_ones(*weights.shape[:-1], *cells), real=True)
    return weights * integrals.square() / math.prod(periods)
