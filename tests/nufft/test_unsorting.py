"""Points that are sorted both ways, whose interpolated values are gathered."""

import pytest
import torch
from nufft_support import HAS_GPU, Planned, uniform
from support import relative_error

from rooftune import ConfigError, nufft
from rooftune.nufft import stage

pytestmark = pytest.mark.usefixtures("kernels")
C64, C128 = torch.complex64, torch.complex128
BOTH_WAYS = {"sort": "both ways"}
COUNT = 5003 if HAS_GPU else 150


@pytest.mark.parametrize(
    ("kind", "modes", "dtype", "eps"),
    [
        (2, (10, 12), C64, 1e-5),
        (2, (30,), C128, 1e-11),
        (2, (4, 5, 6), C128, 1e-2),
        (1, (30,), C64, 1e-4),
        (3, (20,), C64, 1e-4),
        (3, (20,), C128, 1e-4),
    ],
)
@pytest.mark.parametrize("pieces", [1, 3])
def test_both_directions_with_a_batch(kind, modes, dtype, eps, pieces, monkeypatch):
    monkeypatch.setattr(stage, "SEGMENT", COUNT // pieces + 3)
    case = Planned(kind, modes, COUNT, dtype, eps=eps, config=BOTH_WAYS)
    for adjoint, execute in enumerate((case.plan.execute, case.plan.execute_adjoint)):
        data = case.random(3, adjoint=bool(adjoint))
        assert relative_error(execute(data), case.exact(data, bool(adjoint))) <= 2 * eps


def test_real_and_complex_results_at_any_address():
    case = Planned(2, (10, 12), COUNT, eps=1e-5, config=BOTH_WAYS)
    data = case.random(2)
    for dtype, expected in (C64, case.exact(data)), (torch.float32, case.exact(data).real):
        memory = torch.full((2 * COUNT + 2,), 7, dtype=dtype)
        case.plan.execute(data, out=memory[1:-1].view(2, COUNT), real=not dtype.is_complex)
        assert relative_error(memory[1:-1].view(2, COUNT), expected) <= 2e-5
        assert memory[0] == memory[-1] == 7


@pytest.mark.parametrize("kind", [2, 3])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_places_follow_points_that_are_put_in_order(kind, from_the_start):
    case = Planned(kind, (20,), COUNT, eps=1e-4, config=BOTH_WAYS, deterministic=from_the_start)
    data = case.random()
    torch.use_deterministic_algorithms(True)
    try:
        results = [case.plan.execute(data)]
    finally:
        torch.use_deterministic_algorithms(False)
    for result in (*results, case.plan.execute(data)):
        assert relative_error(result, case.exact(data)) <= 2e-4


def test_only_tiles_are_sorted_both_ways():
    with pytest.raises(ConfigError, match="only tiles"):
        Planned(2, (30,), COUNT, config={"method": "points", **BOTH_WAYS})


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1, 1e-3])
def test_many_points_give_the_bits_of_scattering_and_a_graph_follows_them(spread):
    count, graph, data = (1 << 23) + 5, torch.cuda.CUDAGraph(), torch.randn(100, 120, dtype=C64)
    plan = nufft.Plan(2, data.shape, eps=1e-5, config=BOTH_WAYS)
    plan.setpts(*uniform(2, count))
    plan.execute(data)
    with torch.cuda.graph(graph):
        result = plan.execute(data)
    scattering = nufft.Plan(2, data.shape, eps=1e-5, config={**plan.config, "sort": True})
    points = [spread * x for x in uniform(2, count)]
    for each in (plan, scattering):
        each.setpts(*points)
    graph.replay()
    assert torch.equal(result, scattering.execute(data))
