"""cuFINUFFT as a peer, at its default settings and at its best."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rooftune.core.arrays import dtype_name
from rooftune.core.declaration import Part, Peer
from rooftune.nufft.problem import PointSet, fft_size


class _Prepared(NamedTuple):
    plan: Any
    options: Mapping[str, Any]


def new_plan(
    kind: int, modes: Any, transforms: int, eps: float, dtype: str, device: torch.device, **options: Any
) -> Any:
    module = importlib.import_module("cufinufft")
    if module.Plan.__module__.startswith("rooftune"):
        raise ImportError("rooftune.nufft.install() has taken the name cufinufft")
    # At an exact power of ten, rounding may give it a wider kernel than it needs.
    return module.Plan(kind, modes, transforms, 1.01 * eps, dtype=dtype, gpu_device_id=device.index, **options)


def _plan(given: PointSet, options: Mapping[str, Any], modes: Any = None) -> Any:
    problem = given.problem
    modes = modes or (problem.dim if problem.type == 3 else problem.modes)
    arguments = problem.type, modes, problem.transforms, problem.eps, dtype_name(problem.dtype), given.device
    return _set_points(new_plan(*arguments, isign=problem.sign, modeord=int(problem.fft_order), **options), given)


def _set_points(plan: Any, given: PointSet) -> Any:
    names = "xyz"[: given.problem.dim] + "stu"
    plan.setpts(**{name: x.contiguous() for name, x in zip(names, given.points + given.targets, strict=False)})
    return plan


def _prepare(given: PointSet, data: torch.Tensor, *, config: Mapping[str, Any]) -> _Prepared:
    if config.get("gpu_method") == 3 and given.problem.type == 2:
        raise ValueError("method 3 is for spreading")
    return _Prepared(_plan(given, config), config)


def _execute(given: PointSet, data: torch.Tensor, *, prepared: _Prepared) -> torch.Tensor:
    return prepared.plan.execute(data)


def _parts(given: PointSet, data: torch.Tensor, *, prepared: _Prepared) -> dict[str, Part]:
    problem, (plan, options) = given.problem, prepared

    @functools.cache
    def transfer_alone() -> Callable[[], Any]:
        """Its spreading or interpolation, on a grid of the size that it uses."""
        shape = tuple(fft_size(max(32, int(options["upsampfac"] * size))) for size in problem.modes)
        values = data if problem.type == 1 else data.new_empty(problem.transforms, *shape).normal_()
        return functools.partial(_plan(given, {**options, "gpu_spreadinterponly": 1}, shape).execute, values)

    parts = {
        "setpts": Part(lambda: _set_points(plan, given)),
        "setpts + execute": Part(lambda: _set_points(plan, given).execute(data)),
        "one call": Part(lambda: _plan(given, options).execute(data)),
    }
    if problem.type != 3:
        parts["spread" if problem.type == 1 else "interpolate"] = Part(lambda: transfer_alone()())
    return parts


PEERS = {
    "cuFINUFFT best": Peer(
        _execute,
        needs="cufinufft",
        prepare=_prepare,
        settings=[{"gpu_method": method, "upsampfac": factor} for factor in (2.0, 1.25) for method in (3, 2, 1)],
        parts=_parts,
    ),
    "cuFINUFFT default": Peer(_execute, needs="cufinufft", prepare=_prepare, parts=lambda *call, prepared: {}),
}
