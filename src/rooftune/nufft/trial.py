"""A small transform like a given one, on which a fast method can show that it is right. See core/trust.py."""

import math
from typing import Any

import torch

from rooftune.core import trust
from rooftune.core.space import Config
from rooftune.nufft.pipeline import Pipeline
from rooftune.nufft.problem import PointSet, Problem, Way, grids
from rooftune.nufft.reference import direct_sum

POINTS = 1000


def small_problem(problem: Problem, config: Config) -> Problem:
    """A type 1 with the same window, on a grid of a few bins."""
    modes = tuple(max(math.ceil(1.5 * side / config["upsampling"]), 40 * (problem.dim == 1)) for side in config["tile"])
    return Problem(1, modes, config["transforms"], problem.design_eps, 1, problem.dtype, points=POINTS, gpu=problem.gpu)


def is_trusted(problem: Problem, config: Config, deterministic: bool) -> bool:
    gpu = problem.gpu
    if gpu is None or config["method"] == "points" or trust.proven(gpu):
        return True
    transforms = config["transforms"]

    def trial() -> tuple[float, float]:
        small = small_problem(problem, config)
        generator = torch.Generator(gpu.device).manual_seed(0)
        random: dict[str, Any] = {"generator": generator, "device": gpu.device}
        points = 2 * math.pi * torch.rand(problem.dim, POINTS, dtype=problem.real, **random)
        pipeline, errors = Pipeline(small, gpu, config), []
        placed = pipeline.set_points(PointSet(small, tuple(points)), check=False, reuse=None)
        for adjoint, same in enumerate((small, small._replace(type=2, sign=-1))):
            data = torch.randn(transforms, *same.input_shape, dtype=problem.dtype, **random)
            result = data.new_full((transforms, *same.output_shape), math.nan)
            pipeline.execute(placed, data, result, Way(transforms, bool(adjoint), deterministic))
            errors.append(trust.relative_error(result, direct_sum(PointSet(same, tuple(points)), data)[0]))
        return sum(errors), 8 * problem.design_eps

    widths = tuple(grid.window.width for grid in grids(problem, config) or ())
    name = "the NUFFT's tile kernel" if config["method"] == "tiles" else "the NUFFT's direct kernel"
    return trust.passes(gpu, name, (config, problem.dtype, widths, deterministic), trial)
