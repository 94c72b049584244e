"""The configs of a NUFFT, the reasons against some, and the rule that picks one."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rooftune.core import toolchain
from rooftune.core.gpu import H100, Gpu
from rooftune.nufft.accuracy import windows
from rooftune.nufft.problem import Problem, grids

Values = Mapping[str, Any]

SPACE: dict[str, list] = {
    "method": ["tiles", "points"],
    "tile": [(16,), (32,), (8, 16), (16, 16), (32, 16), (32, 32), (8, 8, 16), (8, 16, 16), (16, 16, 16), (16, 16, 32)],
    "upsampling": [1.25, 1.5, 1.75, 2.0, 2.5, 3.0],
    "precision": ["float16", "float32", "float64"],
    "transforms": [1, 2, 4, 8],
    "job_points": [256, 1024, 4096],
    "run": [0, 1 << 19, 1 << 20, 1 << 21],
    "sort": [True, False],
    "warps": [1, 2, 4, 8],
    "step": [16, 32],
    "regs": [0, 128, 168],
}


def grid_bytes(problem: Problem, config: Values) -> int:
    return sum(grid.cells for grid in grids(problem, config) or ()) * (16 if config["precision"] == "float64" else 8)


CONSTRAINTS: dict[str, Callable[[Values, Problem], bool]] = {
    "dim": lambda config, problem: len(config["tile"]) == problem.dim,
    "eps": lambda config, problem: grids(problem, config) is not None,
    "width": lambda config, problem: config["method"] == "points" or max(g.window.width for g in grids(problem, config)) <= min(config["tile"]),
}


def default(problem: Problem, given: Values = {}) -> dict[str, Any]:
    gpu = problem.gpu or H100
    for precision, upsampling in itertools.product(SPACE["precision"][1:], (2.0, 2.5, 3.0)):
        config = dict(method="tiles" if gpu.hopper else "points", tile=(16,) * problem.dim, upsampling=upsampling, precision=precision, transforms=1, job_points=1024, run=0, sort=True, warps=4 if problem.dim == 3 else 1, step=32, regs=0) | dict(given)
        if grids(problem, config):
            break
    return config
