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
    cells, real = tuple(max(2 * size, _LEAST_CELLS) for size in problem.modes), problem.dtype.to_real()
    plan = make_plan(cells, _EPS, 1, problem.dtype, gpu_spreadinterponly=1)
    plan.setpts(*(torch.remainder(coordinates + math.pi, 2 * math.pi) - math.pi).to(real), check=False)
    weights = torch.ones_like(coordinates[0], dtype=real)
    for _ in range(iterations):
        weights /= plan.execute_adjoint(plan.execute(weights), real=True)
    # At a density of one point to a cell, each would now weigh one over the square of the window's integral.
    integrals = plan.execute_adjoint(weights.new_ones(*weights.shape[:-1], *cells), real=True)
    return weights * integrals.square() / math.prod(cells)
