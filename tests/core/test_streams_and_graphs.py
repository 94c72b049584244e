"""What holds for every op on a GPU: stream order, threads, graphs, devices and memory."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import delay, relative_error

import rooftune
from rooftune import stream

pytestmark = pytest.mark.gpu

CALLS = {
    "hopper": (lambda x: rooftune.matmul(x, x), lambda x: x @ x),
    "portable": (lambda x: rooftune.matmul(x[:, 1:], x[1:]), lambda x: x[:, 1:] @ x[1:]),
    "triad": (lambda x: stream.triad(x, x, 2), lambda x: 3 * x),
    "dot": (lambda x: stream.dot(x, x), lambda x: (x * x).sum()),
}
every_call = pytest.mark.parametrize(("ours", "reference"), CALLS.values(), ids=CALLS)


def operand(side=1024, device="cuda"):
    return torch.randn(side, side, dtype=torch.float16, device=device)


@every_call
def test_input_produced_late_on_a_side_stream(ours, reference):
    x, late = operand(), operand()
    ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        result = ours(x.copy_(late))
    torch.cuda.synchronize()
    assert relative_error(result, reference(late.double())) < 1e-3


def test_a_chain_of_overlapping_launches_keeps_its_order():
    x, swap = operand(2048), torch.eye(2048, dtype=torch.float16, device="cuda").flip(0)
    y = x
    delay()
    for _ in range(50):
        y = stream.mul(rooftune.matmul(swap, rooftune.matmul(y, swap)), -1)
    assert torch.equal(y, x)


@every_call
@pytest.mark.parametrize("own_stream", [False, True])
def test_threads_at_once(ours, reference, own_stream):
    inputs = [operand() * (1 + i) for i in range(4)]
    expected = [ours(x.clone()) for x in inputs]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            return [ours(x) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted) for row, wanted in zip(results, expected, strict=True) for result in row)


@every_call
def test_first_call_inside_graph_capture(ours, reference):
    inputs, graphs, results = [operand(1000), operand(1000)], [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for x, graph in zip(inputs, graphs, strict=True):
        with rooftune.tuning(), torch.cuda.graph(graph):
            ours(x)
            results.append(ours(x))
    rooftune.clear_cache()
    for _ in range(3):
        for x in inputs:
            x.normal_()
        torch.cuda.synchronize()
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        for x, result in zip(inputs, results, strict=True):
            assert relative_error(result, reference(x.double())) < 1e-3


@every_call
def test_arrays_on_a_gpu_that_is_not_the_current_one(ours, reference):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = operand(device="cuda:1")
    assert relative_error(ours(x), reference(x.double())) < 1e-3
    assert torch.cuda.current_device() == 0


def test_arrays_on_two_devices():
    with pytest.raises(ValueError, match="a is on cuda:0 and b is on cpu"):
        rooftune.matmul(operand(8), operand(8, "cpu"))


def test_memory_levels_off_under_ever_new_shapes():
    x = operand(64).repeat(80, 1)

    def used_after(rows):
        for count in rows:
            rooftune.matmul(x[:count], x[:64])
            stream.dot(x[:count], x[:count])
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated()

    used_after(range(1, 200))
    tracemalloc.start()
    try:
        host, device = used_after(range(200, 2500))
        later_host, later_device = used_after(range(2500, 4000))
    finally:
        tracemalloc.stop()
    assert later_device == device
    assert later_host < 1.1 * host


def test_out_of_memory_is_pytorchs_error_and_the_next_call_works():
    tall = operand(8)[:1].expand(1 << 20, 8)
    with pytest.raises(torch.OutOfMemoryError):
        rooftune.matmul(tall, tall.T)
    x = operand(64)
    assert relative_error(rooftune.matmul(x, x), x.double() @ x.double()) < 1e-3
