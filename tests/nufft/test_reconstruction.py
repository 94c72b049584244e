"""The normal operator, density compensation, and the jobs that the benchmark times."""

import math
import sys
import types

import numpy as np
import pytest
import torch
from nufft_support import Planned, matrix, mode_grid
from support import relative_error

from rooftune import nufft
from rooftune.core.gpu import H100
from rooftune.core.op import registry
from rooftune.measure.accuracy import Judge
from rooftune.measure.checker import run_checks
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import build
from rooftune.nufft import stage, toeplitz

C64, C128 = torch.complex64, torch.complex128


def exact_normal(case, weights, data):
    to_points = case.plan.type == 1
    return case.exact(weights * case.exact(data, to_points), not to_points)


@pytest.mark.parametrize(
    ("kind", "modes", "dtype", "eps", "isign", "modeord"),
    [
        (1, (21,), C128, 1e-12, 1, 1),
        (2, (6, 9), C64, 1e-6, -1, 0),
        (2, (3, 1, 4), C64, 1e-2, 1, 1),
        (2, (2, 7, 3), C64, 1e-4, 1, 0),
        (1, (11, 3, 2), C128, 1e-9, 1, 0),
    ],
)
def test_normal_is_the_product_of_the_transforms(options, monkeypatch, kind, modes, dtype, eps, isign, modeord):
    monkeypatch.setattr(toeplitz, "_CHUNK", 500)
    if options:
        monkeypatch.setattr("rooftune.nufft.circulant._CHUNK", 1200)
    case = Planned(kind, modes, 60, dtype, isign, eps=eps, modeord=modeord, **options)
    weights, data = torch.rand(60), torch.randn(2, 3, *modes, dtype=dtype)
    case.points[0].zero_()
    weighted, plain = case.plan.normal(weights), case.plan.normal()
    case.plan.setpts(*case.points)
    assert relative_error(weighted(data), exact_normal(case, weights, data)) <= 2 * eps
    assert relative_error(plain(data[0, 0].real), exact_normal(case, 1, data[0, 0].real)) <= 2 * eps


def test_a_thin_slab_is_not_padded_many_times_over(monkeypatch):
    monkeypatch.setattr(toeplitz, "_is_trusted", lambda *facts: True)
    assert toeplitz._padded_sizes(H100, (1, 2048, 2048), torch.float32) == ((2, 4096, 4096), 0)
    assert toeplitz._padded_sizes(H100, (256, 256, 176), torch.float32) == ((512, 512, 360), 2)


def test_normal_takes_sets_of_points_in_its_kernel(kernels):
    points, data, plan = torch.rand(2, 2, 30), torch.randn(2, 5, 6, dtype=C64), nufft.Plan(2, (5, 6), eps=1e-3)
    plan.setpts(*points)
    both = plan.normal()(data)
    plan.setpts(*points[:, 1])
    assert relative_error(both[1], plan.normal()(data[1].T.contiguous().T)) <= 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [C64, C128])
@pytest.mark.parametrize(
    "modes",
    [(30, 7, 9), (5, 250, 3), (9, 20, 5), (64, 33), (100, 5), (256, 20), (300, 9), (1000, 3), (1100, 2)],
    ids=str,
)
def test_normal_at_each_size_of_its_kernel_and_first_inside_a_graph(device, modes, dtype):
    eps = 1e-5 if dtype == C64 else 1e-11
    case, weights = Planned(2, modes, 500, dtype, eps=eps), torch.rand(500)
    normal, data, graph = case.plan.normal(weights), case.random(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = normal(data)
    data.normal_()
    graph.replay()
    assert relative_error(result, exact_normal(case, weights, data)) <= 2 * eps


@pytest.mark.parametrize("config", [{"method": "tiles"}, {"method": "points", "sort": True}, {"sort": False}])
def test_a_plan_can_read_its_points_back_from_a_large_grid(kernels, config, monkeypatch):
    monkeypatch.setattr(stage, "SEGMENT", 64)
    plan, points = nufft.Plan(2, (9, 3000), eps=1e-3, config=config), 3000 * torch.randn(2, 100)
    plan.setpts(*points)
    turns = (plan._coordinates("") - points.double()) / (2 * math.pi)
    assert ((turns - turns.round()).abs() * torch.tensor([[9], [3000]])).max() <= 1e-6


def test_normal_is_differentiable_compiles_and_takes_sets_of_points():
    pytest.importorskip("finufft")

    def run(x, weights, data):
        plan = nufft.Plan(2, 4, eps=1e-12, dtype=C128, deterministic=True)
        plan.setpts(x)
        return plan.normal(weights)(data)

    x, weights = torch.rand(2, 2, 5, dtype=torch.float64)
    data = torch.randn(2, 3, 4, dtype=C128)
    assert relative_error(run(x, weights, data)[1], run(x[1], weights[1], data[1])) <= 1e-12
    assert torch.autograd.gradcheck(run, [v.clone().requires_grad_() for v in (x, weights, data)], atol=1e-4)
    plan = nufft.Plan(1, 4, dtype=C128)
    plan.setpts(x[0].numpy())
    normal = plan.normal(weights[0].numpy())
    assert isinstance(normal(data.numpy()), np.ndarray)
    assert relative_error(torch.compile(normal, fullgraph=True, backend="aot_eager")(data), normal(data)) <= 1e-12


def test_density_weights_are_shares_of_the_box(options):
    x = torch.arange(16) * (2 * math.pi / 16)
    plan = nufft.Plan(1, 16, **options)
    plan.setpts(torch.cat([x, x[:8]]))
    weights = plan.density_weights(iterations=5)
    assert abs(weights.sum() - 1) < 0.02
    assert torch.allclose(weights[[3, 4, 19, 11, 12]] * 32, torch.tensor([1.0, 1, 1, 2, 2]), rtol=0.03)


@pytest.mark.parametrize("modes", [(1, 8), (2, 5, 7)])
def test_a_thin_slab_of_a_cartesian_grid_has_even_weights(modes):
    pytest.importorskip("finufft")
    plan = nufft.Plan(1, modes)
    plan.setpts(*(0.3 + k * (2 * math.pi / size) for k, size in zip(mode_grid(modes), modes, strict=True)))
    assert (plan.density_weights() * math.prod(modes) - 1).abs().max() <= 0.02 * len(modes)


def test_density_weights_undo_radial_sampling():
    pytest.importorskip("finufft")
    angle, radius = np.meshgrid(np.arange(100) * np.pi / 100, np.linspace(-np.pi, np.pi, 129)[:-1])
    plan = nufft.Plan(2, (48, 48), dtype="complex128")
    plan.setpts((radius * np.cos(angle)).ravel(), (radius * np.sin(angle)).ravel())
    weights = plan.density_weights()
    k, j = np.meshgrid(*[np.arange(48) - 24.0] * 2)
    image = np.exp(-(k**2 + (j - 3) ** 2) / 30)
    assert isinstance(weights, np.ndarray)
    assert weights.sum() == pytest.approx(math.pi / 4, rel=0.05)
    assert np.linalg.norm(plan.normal(weights)(image) - image) <= 0.03 * np.linalg.norm(image)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda plan: plan.normal(torch.ones(4)), TypeError, r"real, with shape \(5,\)"),
        (lambda plan: plan.normal(torch.ones(5, dtype=C64)), TypeError, "must be real"),
        (lambda plan: plan.normal()(torch.ones(7, dtype=C64)), TypeError, "the modes' shape"),
        (lambda plan: plan.density_weights(0), ValueError, "at least 1"),
        (lambda plan: nufft.Plan(1, 8).normal(), RuntimeError, "call setpts"),
        (lambda plan: Planned(3, (8,), 5).plan.density_weights(), ValueError, "type 1 or 2"),
    ],
)
def test_bad_input_gets_a_clear_error(kernels, call, error, message):
    with pytest.raises(error, match=message):
        call(Planned(2, (8,), 5, eps=0.1).plan)


@pytest.mark.parametrize("name", ["particles", "cg", "backward"])
def test_the_benchmarks_jobs_are_right_in_every_config(device, name):
    op = registry[f"nufft.{name}"]
    assert [checked.fault for checked in run_checks(op, op.checks, 0)] == [None] * op.space.size


@pytest.mark.parametrize("name", ["particles", "cg", "backward"])
def test_the_peers_run_the_same_job(monkeypatch, name):
    """With FINUFFT, which has the same API, in cuFINUFFT's place."""
    finufft = pytest.importorskip("finufft")

    class Plan:
        def __init__(self, *arguments, gpu_device_id, gpu_method, **options):
            self.inner = finufft.Plan(*arguments, **options)

        def setpts(self, *axes):
            self.inner.setpts(*(x.numpy() for x in axes))

        def execute(self, data):
            return torch.from_numpy(self.inner.execute(data.numpy()))

    monkeypatch.setitem(sys.modules, "cufinufft", types.SimpleNamespace(Plan=Plan))
    monkeypatch.setattr("rooftune.measure.inputs.default_device", lambda: torch.device("cpu"))
    op = registry[f"nufft.{name}"]
    ((peer,), call) = op.peers.values(), build(op.checks["small"])
    assert Judge(op, call)(Contender.of_peer(peer, peer.settings[0])).fault is None


def test_the_particle_step_is_the_field_of_the_charges(device):
    op = registry["nufft.particles"]
    job, points, charges = build(op.checks["small"]).args
    k = torch.stack(mode_grid(job.modes)).double()
    waves = matrix(points, k, 1)
    expected = (1j * k / k.square().sum(0).clamp(min=1) * (waves @ charges)) @ waves.conj()
    assert relative_error(op(job, points, charges), expected.real) <= 4 * job.eps
