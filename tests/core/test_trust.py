"""Trials of fast paths, on a Triton that is made out to be unproven."""

import itertools
import random
import warnings
from dataclasses import replace

import pytest
import torch
from nufft_support import Planned
from support import relative_error

import rooftune
from rooftune.core import toolchain, trust
from rooftune.core.gpu import H100, INTERPRETER, pretend
from rooftune.gemm import api, plan, trial

pytest.importorskip("triton")
from rooftune.nufft import rule, space, steps, tiles
from rooftune.nufft import trial as nufft_trial


@pytest.fixture(autouse=True)
def unproven(device, monkeypatch):
    monkeypatch.setattr(toolchain, "RAN_ON_HOPPER", False)
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(trust, "_can_run", lambda gpu: True)
    if device.type == "cuda":
        yield
    else:
        monkeypatch.setattr(nufft_trial, "POINTS", 100)
        with pretend(replace(H100, sms=2)):
            yield


@pytest.fixture
def hopper_runs(device, monkeypatch):
    """The configs that were launched. Without a GPU, the portable kernel stands in for the Hopper one."""
    if device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    launched, product = [], plan.product

    def recording(problem, gpu, config):
        launched.append(config["method"])
        if device.type == "cpu":
            gpu, problem = INTERPRETER, problem._replace(gpu=INTERPRETER)
            config = api.OP.default(problem, {"method": "portable"})
        return product(problem, gpu, config)

    monkeypatch.setattr(plan, "product", recording)
    return launched


HOPPER = {"method": "hopper", "block_m": 64, "block_n": 64, "split": 1}


def test_a_right_product_has_one_trial_and_leaves_the_seed_alone(hopper_runs):
    a, bias = torch.randn(80, 72, dtype=torch.float16), torch.randn(80)
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for rows in (80, 72):
            result = rooftune.matmul(a[:rows], a.T, bias=bias, activation="relu", alpha=2, config=HOPPER)
            assert relative_error(result, (2 * a[:rows].double() @ a.T.double() + bias).relu()) <= 1e-3
    assert hopper_runs == ["hopper"] * 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", ["is off by", "failed in a trial"])
def test_a_wrong_product_gives_way_to_the_portable_one(hopper_runs, monkeypatch, fault):
    product = plan.product

    def spoilt(problem, gpu, config):
        if config["method"] == "portable":
            return product(problem, gpu, config)
        return product(problem._replace(b=problem.b.T), gpu, config) if fault == "is off by" else 1 / 0

    monkeypatch.setattr(plan, "product", spoilt)
    a = torch.randn(64, 64, dtype=torch.float16)
    with pytest.warns(UserWarning, match=f"the Hopper matrix product {fault}"):
        result = rooftune.matmul(a, a, config=HOPPER)
    assert relative_error(result, a.double() @ a.double()) <= 1e-3


def test_during_capture_an_untried_path_is_not_taken(hopper_runs, monkeypatch):
    monkeypatch.setattr(trust, "capture_id", lambda index: 1)
    a = torch.randn(64, 64, dtype=torch.float16)
    rooftune.matmul(a, a, config=HOPPER)
    assert hopper_runs == ["portable"]
    assert Planned(1, (20,), 30, config={"method": "tiles"}).plan.config["method"] == "points"


def test_a_products_trial_is_small_takes_its_config_and_passes_right_results():
    draw, tried = random.Random(0), 0
    sizes = [*api.OP.cases, *(api.OP.drawn(draw) for _ in range(200)), "999x1001x777:fp32:tt", "512x3x4x9000:bf16:tn"]
    for size in sizes:
        with pretend(H100), torch.device("meta"):
            made = api.OP.sized(size)()
            call = made if isinstance(made, rooftune.Call) else rooftune.Call(*made)
            problem = call.to(api.describe)
            config = api.OP.default_config(rooftune.Call(problem))
        if config["method"] == "hopper":
            with pretend(H100):
                small = trial.small_call(problem, config).to(api.describe)
            assert api.OP.refusal(config, rooftune.Call(small)) is None, size
            assert small.cost().bytes < 64 << 20, size
            with pretend(None):
                error, tolerance = trial.error_in_trial(
                    problem, config, lambda *x, config, **y: rooftune.matmul(*x, **y)
                )
            assert error <= tolerance / 4, size
            tried += 1
    assert tried > 50


@pytest.mark.parametrize(
    ("kind", "modes", "dtype", "eps", "options"),
    [
        (1, (64,), torch.complex128, 1e-14, {"n_trans": 2}),
        (3, (9, 9), torch.complex64, 1e-6, {"deterministic": True}),
        (2, (4, 4, 4), torch.complex64, 1e-1, {}),
    ],
)
def test_right_tiles_pass_their_trial(kind, modes, dtype, eps, options):
    case = Planned(kind, modes, 40, dtype, eps=eps, config={"method": "tiles"}, **options)
    assert (case.plan.config["method"], [*trust._verdicts.values()]) == ("tiles", [True])


@pytest.mark.parametrize("direction", [True, False])
def test_wrong_tiles_give_way_to_points(monkeypatch, direction):
    launch = tiles.tile_launch
    monkeypatch.setattr(
        tiles, "tile_launch", lambda *facts: (lambda *_: None) if facts[6] == direction else launch(*facts)
    )
    with pytest.warns(UserWarning, match="tile kernel is off by"):
        case = Planned(1, (20,), 30, eps=1e-3, config={"method": "tiles"})
    data = case.random()
    assert relative_error(case.plan.execute(data), case.exact(data)) <= 2e-3


@pytest.mark.parametrize(("dtype", "eps"), [(torch.complex64, 1e-7), (torch.complex128, 1e-15)])
@pytest.mark.parametrize("modes", [(30,), (5, 6), (3, 4, 5)])
@pytest.mark.filterwarnings("ignore:.*eps")
def test_right_direct_sums_pass_their_trial(modes, dtype, eps):
    case = Planned(2, modes, 40, dtype, eps=eps, config={"method": "direct"})
    assert (case.plan.config["method"], [*trust._verdicts.values()]) == ("direct", [True])


def test_wrong_direct_sums_give_way_to_points(monkeypatch):
    launch = steps.direct_launch
    monkeypatch.setattr(steps, "direct_launch", lambda gpu, problem, way: launch(gpu, problem._replace(sign=-1), way))
    with pytest.warns(UserWarning, match="direct kernel is off by"):
        case = Planned(1, (20,), 30, eps=1e-3, config={"method": "direct"})
    data = case.random()
    assert relative_error(case.plan.execute(data), case.exact(data)) <= 2e-3


def test_a_transforms_trial_takes_its_config():
    for kind, dim, digits, count in itertools.product((1, 2, 3), (1, 2, 3), (1, 3, 6, 9, 13), (9, 10**7)):
        problem = rooftune.nufft.Plan(1, (64,) * dim, 4, 10.0**-digits, dtype="complex128")._problem
        problem = problem._replace(type=kind, points=count, targets=count * (kind == 3), gpu=H100)
        if (config := rule.default(problem))["method"] != "points":
            small = nufft_trial.small_problem(problem, config)
            assert [reason for reason, test in space.CONSTRAINTS.items() if not test(config, small)] == []


@pytest.mark.hopper
def test_a_trial_that_graph_capture_put_off_is_made_at_the_next_call(hopper_runs):
    a = torch.randn(256, 256).half()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rooftune.matmul(a, a, config={"method": "hopper"})
    rooftune.matmul(a, a, config={"method": "hopper"})
    assert (hopper_runs[0], hopper_runs[-1]) == ("portable", "hopper")
