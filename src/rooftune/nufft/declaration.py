"""The NUFFT as an op. Its arguments are a point set and the data, and `prepare` is `setpts`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rooftune.core.declaration import Part
from rooftune.core.gpu import gpu_of
from rooftune.core.op import Op
from rooftune.core.space import Config
from rooftune.nufft import cases, reference, rule, simple, space
from rooftune.nufft.peers import PEERS
from rooftune.nufft.problem import PointSet, Problem, Way
from rooftune.nufft.transform import Transform


def _problem(given: PointSet, data: torch.Tensor | None) -> Problem:
    """The card is looked up anew, since `explain` compiles for one where there is none."""
    return given.problem._replace(gpu=gpu_of(given.device))


def _prepare(given: PointSet, data: torch.Tensor, *, config: Config) -> Transform:
    return Transform(config).set_points(replace(given, problem=_problem(given, data)))


def _execute(given: PointSet, data: torch.Tensor, *, config: Config, prepared: Transform) -> torch.Tensor:
    return prepared.execute(data)


def _one_call(given: PointSet, data: torch.Tensor, config: Config | None) -> Callable[[], Any]:
    problem = given.problem
    function = getattr(simple, f"nufft{problem.dim}d{problem.type}")
    more = (problem.modes,) if problem.type == 1 else given.targets
    options = {"eps": problem.eps, "isign": problem.sign, "modeord": int(problem.fft_order), "config": config}
    options["deterministic"] = problem.deterministic
    return functools.partial(function, *given.points, data, *more, **options)


def _parts(given: PointSet, data: torch.Tensor, *, prepared: Transform) -> dict[str, Part]:
    problem, pipeline, placed = given.problem, prepared.pipeline, prepared.placed
    assert pipeline is not None and placed is not None
    groups = pipeline.groups(
        data.contiguous(), prepared.execute(data), Way(problem.transforms, False, problem.deterministic)
    )

    @functools.cache
    def inputs() -> list[dict[str, tuple]]:
        """For each group of transforms, each step with its arguments."""
        found: list[dict[str, tuple]] = []
        for steps, state, out in groups:
            found.append({})
            for name, step in steps.items():
                found[-1][name] = (step, placed, state, out)
                state = step(placed, state, out)
        return found

    def run(name: str) -> None:
        for group in inputs():
            step, *arguments = group[name]
            step(*arguments)

    counts = {"spread": problem.points, "interpolate": problem.targets or problem.points}
    names = groups[0][0]
    return {
        **{name: Part(functools.partial(run, name), counts.get(name, 0) * problem.transforms) for name in names},
        "setpts": Part(lambda: prepared.set_points(given), problem.points + problem.targets),
        "setpts + execute": Part(lambda: prepared.set_points(given).execute(data)),
        "one call": Part(_one_call(given, data, prepared.config)),
    }


OP = Op(
    _execute,
    name="nufft",
    problem=_problem,
    key=Problem.key,
    space=space.SPACE,
    constraints=space.CONSTRAINTS,
    default=rule.default,
    prepare=_prepare,
    parts=_parts,
    clock="wall",
    reference=reference.expected,
    tolerance=Problem.tolerance,
    peers=PEERS,
    cost=Problem.cost,
    cases={name: cases.sized(size) for name, size in cases.BENCHMARKS.items()},
    checks={size: cases.sized(size) for size in cases.CHECKS},
    sized=cases.sized,
    drawn=cases.drawn,
    folder=Path(__file__).parent,
)
