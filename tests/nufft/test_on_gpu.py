"""Streams, threads, graphs, memory and other libraries' arrays."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nufft_support import Planned, random_problem, transform, uniform
from support import delay, relative_error

import rooftune
from rooftune import nufft
from rooftune.core.op import registry
from rooftune.nufft import rule

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device")]
every_type = pytest.mark.parametrize("kind", [1, 2, 3])
TILES = {"method": "tiles"}


def planned(kind, **options):
    points, data, modes, targets = random_problem(kind, (30, 34), 5000, transforms=2)
    plan = nufft.Plan(kind, 2 if kind == 3 else modes, 2, isign=1, config=TILES, **options)
    plan.setpts(*points, None, *targets or ())
    return plan, data, lambda: transform(kind, points, data, modes, targets)[1]


def assert_close(result, expected):
    assert relative_error(result.reshape(expected.shape), expected) <= 2e-6


@every_type
def test_execute_never_waits_and_follows_the_callers_stream(kind):
    plan, data, expected = planned(kind)
    plan.execute(data)
    late = torch.randn_like(data)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(300)
        result = plan.execute(data.copy_(late))
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert_close(result, expected())


def test_execute_on_another_stream_waits_for_setpts():
    points, data, modes, _ = random_problem(2, (30, 34), 5000)
    expected = transform(2, points, data, modes)[1]
    plan = nufft.Plan(2, modes, isign=1, config=TILES)
    plan.setpts(*uniform(2, 5000))
    plan.execute(data)
    delay()
    plan.setpts(*points, check=False)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = plan.execute(data)
    torch.cuda.synchronize()
    assert_close(result, expected)


def test_gpu_stream_and_gpu_device_id():
    stream = torch.cuda.Stream()
    plan, data, expected = planned(1, gpu_stream=stream.cuda_stream, gpu_device_id=0)
    late = torch.randn_like(data)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        delay()
        data.copy_(late)
    result = plan.execute(data)
    stream.synchronize()
    assert_close(result, expected())
    with pytest.raises(ValueError, match="gpu_device_id is 5"):
        planned(1, gpu_device_id=5)


@every_type
def test_threads_share_one_plan(kind):
    plan, data, expected = planned(kind)
    expected = expected()
    torch.cuda.synchronize()

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [plan.execute(data * scale) / scale for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = [result for row in pool.map(work, (1, 2, 4, 8)) for result in row]
    torch.cuda.synchronize()
    for result in results:
        assert_close(result, expected)


@every_type
def test_the_first_execute_inside_graph_capture(kind):
    plan, data, expected = planned(kind)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan.execute(data)
    rooftune.clear_cache()
    for _ in range(2):
        data.normal_()
        graph.replay()
        assert_close(result, expected())


def test_a_graph_sees_new_points_after_the_plans_config_has_changed(monkeypatch):
    (old, new), graph = (Planned(2, (30, 34), 5000) for _ in range(2)), torch.cuda.CUDAGraph()
    modes = old.random()
    with torch.cuda.graph(graph):
        result = old.plan.execute(modes)
    other = "points" if old.plan.config["method"] == "tiles" else "tiles"
    monkeypatch.setattr(registry["nufft"], "default", lambda problem: rule.default(problem, {"method": other}))
    rooftune.clear_cache()
    old.plan.setpts(*new.points)
    graph.replay()
    assert_close(result, new.exact(modes))


def test_a_plan_outlives_the_cupy_streams_that_it_ran_on():
    cupy = pytest.importorskip("cupy")
    case = Planned(2, (30, 34), 5000)
    modes = case.random()
    for _ in range(3):
        torch.cuda.synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            case.plan.setpts(*map(cupy.asarray, case.points))
            watch = weakref.ref(stream)
        del stream
        assert watch() is not None
        assert_close(case.plan.execute(modes), case.exact(modes))


@pytest.mark.parametrize("one_call", [False, True])
def test_moving_points_inside_a_graph(one_call):
    points, data, modes, _ = random_problem(1, (26, 50), 5000)
    plan, graph = nufft.Plan(1, modes, config=TILES), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.setpts(*points)
        result = nufft.nufft2d1(*points, data, modes) if one_call else plan.execute(data)
    for _ in range(2):
        points[0].uniform_(-3, 3)
        graph.replay()
        assert_close(result, transform(1, points, data, modes)[1])
    points[1][5] = torch.nan
    graph.replay()
    assert result.isnan().all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_captured_adjoint_and_a_waiting_backward_pass_each_have_their_points(deterministic):
    old, new = (Planned(2, (30, 34), 5000, deterministic=deterministic) for _ in range(2))
    plan, graph, values, modes = old.plan, torch.cuda.CUDAGraph(), old.random(3, adjoint=True), old.random()
    with torch.cuda.graph(graph):
        result = plan.execute_adjoint(values)
    waiting = plan.execute(modes.requires_grad_())
    plan.setpts(*new.points)
    graph.replay()
    assert_close(result, new.exact(values, adjoint=True))
    assert_close(torch.autograd.grad(waiting, modes, values[0])[0], old.exact(values[0], adjoint=True))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_is_refused():
    plan, (x,) = nufft.Plan(3, 1), uniform(1, 9)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="Plan cannot be made during CUDA graph capture"):
            nufft.Plan(1, 8)
        with pytest.raises(RuntimeError, match="type 3 setpts cannot be captured"):
            plan.setpts(x, s=x)


def test_compiled_calls_with_cuda_graphs_follow_new_points_and_values():
    points, data, modes, _ = random_problem(1, (30, 34), 5000)
    compiled = torch.compile(lambda x, y, c: nufft.nufft2d1(x + 0, y, 2 * c, modes) / 2, mode="reduce-overhead")
    for _ in range(4):
        points[0].uniform_(-3, 3)
        assert_close(compiled(*points, data.normal_()), transform(1, points, data, modes)[1])


def test_cupy_arrays_and_anything_with_the_array_interface():
    cupy = pytest.importorskip("cupy")
    points, data, modes, _ = random_problem(1, (30, 34), 5000)
    expected = transform(1, points, data, modes)[1]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        result = nufft.nufft2d1(*map(cupy.asarray, points), cupy.asarray(data), modes)
        assert isinstance(result, cupy.ndarray)
        assert_close(torch.as_tensor(result.get()).cuda(), expected)

    class Foreign:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {"stream": 1, "version": 3}

    assert_close(torch.as_tensor(nufft.nufft2d1(*map(Foreign, points), Foreign(data), modes)), expected)


def test_memory_levels_off_and_out_of_memory_is_survived():
    (x,), data = uniform(1, 2000), torch.randn(2000, dtype=torch.complex64)
    nufft.nufft1d1(x, data, 64)
    before = torch.cuda.memory_allocated()
    for count in range(1000, 1300):
        nufft.nufft1d1(x[:count], data[:count], count)
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(torch.OutOfMemoryError):
        nufft.nufft3d1(x, x, x, data, (4000, 4000, 4000))
    assert_close(*transform(1, [x], data, (64,)))
