import itertools

import numpy as np
import pytest
import torch

import rooftune
from rooftune import Peer
from rooftune.measure.stats import speedup
from rooftune.measure.timer import Runner, race


def declare(function, **more):
    return rooftune.op(space={"n": [1]}, reference=lambda x: x + 1, name="[bold]inc", **more)(function)


def test_a_wrong_result_has_no_time():
    result = rooftune.bench(declare(lambda x, *, config: x + 2), torch.ones(9))
    assert (result.ok, result.seconds, result.ratio) == (False, None, None)
    assert "WRONG" in repr(result)


def test_peers_are_timed_or_named_and_skipped():
    peers = {
        "good": lambda x: x + 1,
        "absent": Peer(lambda x: x + 1, needs="no_such_module"),
        "wrong": lambda x: -x,
        "raises": lambda x: 1 / 0,
    }
    result = rooftune.bench(
        declare(lambda x, *, config: x + 1, peers=peers, cost=lambda x: (8 * len(x), 0)), torch.ones(9)
    )
    assert list(result.ratios) == ["good"]
    assert result.ratio.low <= result.ratio.value <= result.ratio.high
    for text in (
        "[bold]inc",
        "GB/s",
        "absent skipped: no_such_module is not installed",
        "wrong skipped",
        "raises skip",
    ):
        assert text in repr(result)


def test_a_peers_setting_must_be_of_comparable_error_and_prepare_is_timed_apart():
    peer = Peer(
        lambda x, *, prepared: x + prepared,
        prepare=lambda x, *, config: config["step"],
        settings=[{"step": 1}, {"step": 1.3}],
    )
    op = declare(lambda x, *, config, prepared: x + prepared, prepare=lambda x, *, config: 1, peers={"peer": peer})
    assert op(torch.ones(1)) == 2
    result = rooftune.bench(op, torch.ones(9))
    assert result.timings["peer"].setting == {"step": 1}
    assert list(result.timings["rooftune"].parts) == ["prepare"]


def test_contenders_take_turns_in_shuffled_order():
    calls = []
    samples = race({name: lambda name=name: calls.append(name) for name in "abc"}, torch.device("cpu"), 0, 40)
    assert {len(x.wall) for x in samples.values()} == {40}
    turns = [name for name, _ in itertools.groupby(calls)]
    assert len(set(itertools.pairwise(turns))) == 6


def test_the_interval_covers_the_true_ratio_95_times_in_100():
    random = np.random.default_rng(0)
    ratios = [speedup(*(random.lognormal(0, 0.05, (2, 30)) * [[1], [1.1]])) for _ in range(300)]
    assert sum(ratio.low <= 1.1 <= ratio.high for ratio in ratios) >= 0.93 * 300
    assert max(ratio.high - ratio.low for ratio in ratios) < 0.15


def test_a_built_in_op_on_the_cpu_gets_no_speed():
    result = rooftune.bench(rooftune.matmul, torch.randn(8, 8), torch.randn(8, 8))
    assert result.ok
    assert result.seconds is None


@pytest.mark.gpu
def test_a_built_in_op_has_every_figure(device):
    a = torch.randn(512, 512, dtype=torch.float16)
    out = torch.zeros_like(a)
    result = rooftune.bench(rooftune.matmul, a, a, out=out)
    assert result.ok
    assert not out.any()
    assert list(result.ratios) == ["cuBLAS"]
    assert result.roof.seconds > 0
    assert all(timing.samples.device and timing.samples.wall for timing in result.timings.values())


@pytest.mark.gpu
def test_a_call_that_waits_for_the_gpu_does_not_lengthen_the_next_hold(device):
    x = torch.ones(1 << 29)
    runner = Runner(lambda: (x + x + x).sum().item(), x.device)
    host = runner.host
    for _ in range(3):
        runner.turn()
    assert runner.host == host
    assert max(runner.samples.host) <= runner.wall
