"""Whole jobs as ops, so that `rooftune bench` times them beside the same algorithm on cuFINUFFT.

Each is written once, over a pair of transforms. Its reference is the same job in double precision at a tight eps:
direct sums would cost too much, and the transform itself is checked against those.
"""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rooftune.core.arrays import dtype_name
from rooftune.core.declaration import Peer
from rooftune.core.op import Op
from rooftune.nufft import cases, peers
from rooftune.nufft.plan import Plan
from rooftune.nufft.problem import Shape, fft_size, frequencies
from rooftune.nufft.toeplitz import convolved

Tensor = torch.Tensor
Settings = Mapping[str, Any]


class Job(NamedTuple):
    modes: Shape
    eps: float
    steps: int = 1

    @property
    def tight(self) -> "Job":
        return self._replace(eps=self.eps / 100)


class Pair(NamedTuple):
    """Type 1 and type 2 on the same points."""

    setpts: Callable[..., None]
    to_modes: Callable[[Tensor], Tensor]
    to_points: Callable[[Tensor], Tensor]


def _ours(job: Job, points: Tensor, transforms: int) -> Plan:
    return Plan(1, job.modes, transforms, job.eps, dtype=points.dtype.to_complex())


def _theirs(job: Job, points: Tensor, transforms: tuple[int, int], settings: Settings) -> Pair:
    """cuFINUFFT needs a plan for each direction. Its method 3 is for spreading only."""
    common = job.eps, dtype_name(points.dtype.to_complex()), points.device
    first, second = (
        peers.new_plan(kind, job.modes, count, *common, gpu_method=method, upsampfac=settings["upsampfac"])
        for kind, count, method in zip((1, 2), transforms, settings["methods"], strict=True)
    )

    def setpts(*axes: Tensor) -> None:
        first.setpts(*axes)
        second.setpts(*axes)

    return Pair(setpts, first.execute, second.execute)


def _peers(prepare: Callable[..., Any], run: Callable[..., Any], *more: Settings) -> dict[str, Peer]:
    settings: list[Settings] = [
        {"methods": (spreading, interpolation), "upsampfac": factor}
        for factor in (2.0, 1.25)
        for spreading in (3, 2, 1)
        for interpolation in (1, 2)
    ]
    return {"cuFINUFFT best": Peer(run, "cufinufft", prepare=prepare, settings=[*more, *settings], parts=_no_parts)}


def _no_parts(*arguments: Any, prepared: Any) -> dict:
    return {}


def _declare(name: str, function: Callable[..., Any], **more: Any) -> Op:
    def key(job: Job, points: Tensor, *data: Tensor) -> str:
        return f"{dtype_name(points.dtype)} {'x'.join(map(str, job.modes))} points={points.shape[1]} eps={job.eps:g}"

    return Op(
        function, name=f"nufft.{name}", key=key, parts=_no_parts, clock="wall", folder=Path(__file__).parent, **more
    )


def _field_factors(job: Job, points: Tensor) -> Tensor:
    """What turns the modes of a charge density into those of each component of its field."""
    k = torch.stack(torch.meshgrid(frequencies(job.modes, False, points.device), indexing="ij")).to(points.dtype)
    return 1j * k / k.square().sum(0).clamp_(min=1)


def _particle_step(
    job: Job, points: Tensor, charges: Tensor, *, prepared: tuple[Pair, Tensor], config: Any = None
) -> Tensor:
    """New points, one type 1, and a type 2 for each component of the field."""
    pair, factors = prepared
    pair.setpts(*points)
    return pair.to_points(factors * pair.to_modes(charges)).real


def _prepare_particles(job: Job, points: Tensor, charges: Tensor, *, config: Settings) -> tuple[Pair, Tensor]:
    plan = _ours(job, points, 1)
    to_points = functools.partial(plan.execute_adjoint, real=config["real"])
    return Pair(plan.setpts, plan.execute, to_points), _field_factors(job, points)


def _prepare_their_particles(job: Job, points: Tensor, charges: Tensor, *, config: Settings) -> tuple[Pair, Tensor]:
    return _theirs(job, points, (1, len(points)), config), _field_factors(job, points)


def _particles_reference(job: Job, points: Tensor, charges: Tensor) -> Tensor:
    prepared = _prepare_particles(job.tight, points, charges, config={"real": False})
    return _particle_step(job, points, charges, prepared=prepared)


def _particles(modes: Shape, count: int, eps: float) -> tuple:
    points = torch.stack(cases.points("uniform", len(modes), count, torch.float64))
    return Job(modes, eps), points, torch.randn(count, dtype=torch.float64).to(torch.complex128)


_declare(
    "particles",
    _particle_step,
    space={"real": [True, False]},
    prepare=_prepare_particles,
    reference=_particles_reference,
    tolerance=lambda job, *arrays: 4 * job.eps,
    peers=_peers(_prepare_their_particles, _particle_step),
    cases={f"eps={eps:.0e}": functools.partial(_particles, (64, 64, 64), 2_621_440, eps) for eps in (1e-4, 1e-7)},
    checks={"small": functools.partial(_particles, (8, 10), 100, 1e-3)},
)

Operators = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
"""Type 1, and Aᴴ W A."""


def _conjugate_gradients(
    job: Job, points: Tensor, weights: Tensor, maps: Tensor, samples: Tensor, *, prepared: Operators, config: Any = None
) -> Tensor:
    """The image that the coils' samples give, by weighted least squares."""
    to_modes, normal = prepared
    conjugates = maps.conj().resolve_conj()
    shaped = to_modes(weights * samples).mul_(conjugates).sum(0)
    direction, residual = shaped.view(-1), shaped.flatten().clone()
    image, size = torch.zeros_like(residual), torch.vdot(residual, residual)
    for _ in range(job.steps):
        product = normal(maps * shaped).mul_(conjugates).sum(0).view(-1)
        step = size / torch.vdot(direction, product)
        image.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        last, size = size, torch.vdot(residual, residual)
        torch.addcmul(residual, size / last, direction, out=direction)
    return image.view(job.modes)


def _operators(pair: Pair, points: Tensor, weights: Tensor) -> Operators:
    pair.setpts(*points)
    return pair.to_modes, lambda modes: pair.to_modes(pair.to_points(modes).mul_(weights))


def _prepare_mri(
    job: Job, points: Tensor, weights: Tensor, maps: Tensor, samples: Tensor, *, config: Settings
) -> Operators:
    plan = _ours(job, points, len(maps))
    to_modes, normal = _operators(Pair(plan.setpts, plan.execute, plan.execute_adjoint), points, weights)
    return to_modes, plan.normal(weights) if config["toeplitz"] else normal


def _prepare_their_mri(
    job: Job, points: Tensor, weights: Tensor, maps: Tensor, samples: Tensor, *, config: Settings
) -> Operators:
    to_modes, normal = _operators(_theirs(job, points, (len(maps),) * 2, config), points, weights)
    if not config.get("toeplitz"):
        return to_modes, normal
    sizes = tuple(fft_size(2 * size - 1) for size in job.modes)
    plan = peers.new_plan(1, sizes, 1, job.eps, dtype_name(maps.dtype), points.device, modeord=1, gpu_method=3)
    plan.setpts(*points)
    spectrum = torch.fft.fftn(plan.execute(weights.to(maps.dtype)), norm="forward").real.contiguous()
    return to_modes, lambda modes: convolved(modes[None], spectrum[None])[0]


def _mri_reference(job: Job, *arrays: Tensor) -> Tensor:
    return _conjugate_gradients(job, *arrays, prepared=_prepare_mri(job.tight, *arrays, config={"toeplitz": False}))


def _mri(modes: Shape, count: int, coils: int, eps: float, steps: int) -> tuple:
    """Samples of a random image, with the weights that even out radial spokes."""
    points = torch.stack(cases.points("radial", len(modes), count, torch.float32))
    weights = points.norm(dim=0).clamp_(min=math.pi / max(modes)) ** (len(modes) - 1)
    maps = torch.randn(coils, *modes, dtype=torch.complex64)
    plan = Plan(2, modes, coils, eps)
    plan.setpts(*points, check=False)
    samples = plan.execute(maps * torch.randn(modes, dtype=torch.complex64))
    return Job(modes, eps, steps), points, weights / weights.sum(), maps, samples


_declare(
    "cg",
    _conjugate_gradients,
    space={"toeplitz": [True, False]},
    prepare=_prepare_mri,
    reference=_mri_reference,
    tolerance=lambda job, *arrays: 10 * job.eps,
    peers=_peers(
        _prepare_their_mri,
        _conjugate_gradients,
        *({"methods": (3, 1), "upsampfac": factor, "toeplitz": True} for factor in (2.0, 1.25)),
    ),
    cases={
        "mri-2d": functools.partial(_mri, (256, 256), 655_360, 32, 1e-3, 10),
        "mri-3d": functools.partial(_mri, (256, 256, 176), 6_815_744, 8, 1e-3, 10),
    },
    checks={"small": functools.partial(_mri, (12,), 512, 2, 1e-3, 1)},
)


def _backward(
    job: Job, points: Tensor, gradient: Tensor, *, prepared: tuple[Plan, Tensor, Tensor], config: Any
) -> Tensor:
    _, values, result = prepared
    return torch.autograd.grad(result, values, gradient, retain_graph=True)[0]


def _prepare_backward(job: Job, points: Tensor, gradient: Tensor, *, config: Any = None) -> tuple[Plan, Tensor, Tensor]:
    plan, values = _ours(job, points, 1), gradient.new_zeros(points.shape[1]).requires_grad_()
    plan.setpts(*points)
    with torch.enable_grad():
        return plan, values, plan.execute(values)


def _adjoint(job: Job, points: Tensor, gradient: Tensor, *, prepared: tuple[Plan, Tensor, Tensor]) -> Tensor:
    return prepared[0].execute_adjoint(gradient)


def _gradient(modes: Shape, count: int, eps: float) -> tuple:
    points = torch.stack(cases.points("uniform", len(modes), count, torch.float32))
    return Job(modes, eps), points, torch.randn(modes, dtype=torch.complex64)


_declare(
    "backward",
    _backward,
    space={},
    prepare=_prepare_backward,
    reference=lambda job, *arrays: _adjoint(job, *arrays, prepared=_prepare_backward(job.tight, *arrays)),
    tolerance=lambda job, *arrays: 2 * job.eps,
    peers={"execute_adjoint": Peer(_adjoint, prepare=_prepare_backward, parts=_no_parts)},
    cases={
        "3d": functools.partial(_gradient, (128, 128, 128), 1 << 24, 1e-5),
        "2d": functools.partial(_gradient, (2048, 2048), 1 << 24, 1e-5),
    },
    checks={"small": functools.partial(_gradient, (40,), 100, 1e-3)},
)
