"""Both directions of one plan, real values, and batches with their own points."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nufft_support import HAS_GPU, Planned, uniform, worst_case_error
from support import relative_error

from rooftune import nufft
from rooftune.core.op import registry
from rooftune.nufft import pipeline, sorting

C64, C128 = torch.complex64, torch.complex128
every_type = pytest.mark.parametrize("kind", [1, 2, 3])


@every_type
@pytest.mark.parametrize(
    ("modes", "dtype", "eps"),
    [((61,), C128, 1e-11), ((12, 17), C64, 1e-6), ((12, 17), C128, 1e-5), ((5, 6, 8), C64, 1e-2)],
)
def test_the_adjoint_is_as_accurate_as_the_transform(options, kind, modes, dtype, eps):
    case = Planned(kind, modes, 3000 if HAS_GPU else 70, dtype, eps=eps, **options)
    data = case.random(adjoint=True)
    assert relative_error(case.plan.execute_adjoint(data), case.exact(data, adjoint=True)) <= 2 * eps
    data.zero_().view(-1)[0] = 1
    assert worst_case_error(case.plan.execute_adjoint(data), case.exact(data, adjoint=True), data) <= 10 * eps


@settings(max_examples=20 if HAS_GPU else 6)
@given(
    st.sampled_from([1, 2, 3]),
    st.lists(st.integers(1, 9), min_size=1, max_size=2),
    st.integers(1, 40),
    st.lists(st.integers(0, 3), max_size=2),
    st.sampled_from([-1, 1]),
    st.sampled_from([0, 1]),
)
def test_any_batch_in_both_directions(options, kind, modes, count, batch, sign, modeord):
    case = Planned(kind, modes, count, n_trans=2, eps=1e-4, isign=sign, modeord=modeord, **options)
    for adjoint, run in enumerate((case.plan.execute, case.plan.execute_adjoint)):
        data = case.random(*batch, adjoint=adjoint)
        result, expected = run(data), case.exact(data, adjoint)
        assert result.shape == expected.shape
        assert not data.numel() or worst_case_error(result.view(1, -1), expected.view(1, -1), data) <= 1e-3


def test_the_points_are_sorted_once_and_more_transforms_share_the_window(kernels, monkeypatch):
    monkeypatch.setattr(pipeline.trust, "proven", lambda gpu: True)
    case = Planned(1, (12, 12), 300, eps=1e-3, config={"method": "tiles", "tile": (8, 16)})
    monkeypatch.setattr(sorting.Sorter, "count", None)
    passes, build = [], pipeline.Steps
    monkeypatch.setattr(pipeline, "Steps", lambda *facts: passes.append(facts[1]["transforms"]) or build(*facts))
    for data in (case.random(adjoint=True), case.random(8, adjoint=True)):
        assert relative_error(case.plan.execute_adjoint(data), case.exact(data, adjoint=True)) <= 2e-3
    assert passes[0] == 1 < passes[1]


@pytest.fixture
def proven(monkeypatch):
    """Kernels for real values are used only where no trial is needed."""
    monkeypatch.setattr(pipeline.trust, "proven", lambda gpu: True)


@pytest.mark.parametrize("dtype", [C64, C128])
def test_the_adjoint_of_a_plan_that_left_its_points_unsorted_sorts_them_once(kernels, proven, monkeypatch, dtype):
    default = pipeline.rule.default
    monkeypatch.setattr(registry["nufft"], "default", lambda problem: default(problem, {"method": "points"}))
    monkeypatch.setattr(pipeline.rule, "default", lambda problem, given: default(problem, given | {"method": "tiles"}))
    case, moved = (Planned(2, (300,), 200, dtype, eps=1e-4) for _ in range(2))
    assert not case.plan.config["sort"]
    for points in (case, moved):
        case.plan.setpts(*points.points)
        modes, values = case.random(), case.random(adjoint=True)
        back = case.plan.execute_adjoint(values)
        assert [config["sort"] for config in case.plan._placement().target._others] == [True]
        assert relative_error(back, points.exact(values, adjoint=True)) <= 2e-4
        gap = torch.vdot(back, modes) - torch.vdot(values, case.plan.execute(modes))
        assert abs(gap) <= 1e-6 * back.norm() * modes.norm()


@every_type
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize(("dtype", "eps", "sizes"), [(C64, 1e-6, [1e-25, 1e25, 1]), (C128, 1e-5, [1e200, 1e-200, 1])])
def test_real_values_each_keep_their_own_accuracy(options, proven, kind, adjoint, dtype, eps, sizes):
    case = Planned(kind, (8, 9), 50, dtype, eps=eps, **options)
    run, data = case.plan.execute_adjoint if adjoint else case.plan.execute, case.random(3, adjoint=adjoint)
    sizes = torch.tensor(sizes, dtype=torch.float64)[:, None]
    scaled = (data.flatten(1) * sizes).to(dtype).view_as(data)
    for result, expected in (
        (run(scaled.real), case.exact(data.real, adjoint)),
        (run(scaled, real=True), case.exact(data, adjoint).real),
    ):
        assert result.dtype == (dtype if expected.is_complex() else dtype.to_real())
        for ours, exact in zip(result.flatten(1) / sizes, expected.flatten(1), strict=True):
            assert relative_error(ours, exact) <= 2 * eps


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [1, 2])
@pytest.mark.parametrize("odd", [0.0, math.nan, math.inf])
def test_a_real_transform_does_not_leak_into_the_next(options, proven, kind, odd):
    case = Planned(kind, (16,), 40, eps=1e-4, **options)
    data = case.random(2).real.clone()
    data[0] = 0
    data[0, 3] = odd
    result, expected = case.plan.execute(data, real=kind == 2), case.exact(data[1])
    assert relative_error(result[1], expected if kind == 1 else expected.real) <= 2e-4
    assert not (result[0].isfinite() if odd else result[0]).any()


def test_real_values_reach_the_kernels_as_one_part(kernels, proven, monkeypatch):
    case, passes = Planned(1, (16,), 40, eps=1e-2, config={"method": "points"}), []
    transfer = pipeline.Stage.transfer
    monkeypatch.setattr(
        pipeline.Stage, "transfer", lambda *facts, **more: passes.append(facts[3]) or transfer(*facts, **more)
    )
    case.plan.execute_adjoint(case.plan.execute(case.random(4).real), real=True)
    assert passes == [1, 1]


def test_one_call_functions_take_and_give_real_values(options):
    case = Planned(1, (10,), 30, **options)
    modes = nufft.nufft1d1(*case.points, strengths := torch.randn(30), 10, **options)
    assert relative_error(modes, case.exact(strengths)) <= 2e-6
    out = torch.full((30,), torch.nan)
    assert nufft.nufft1d2(*case.points, modes, out, real=True, **options) is out
    assert relative_error(out, case.exact(modes, adjoint=True).real) <= 2e-6


@every_type
def test_each_item_of_a_batch_has_its_own_points(options, kind):
    cases = [Planned(kind, (6, 7), 20, eps=1e-4, **options) for _ in range(2)]
    points, targets = (
        [*map(torch.stack, zip(*(getattr(x, side) for x in cases), strict=True))] for side in ("points", "targets")
    )
    data = cases[0].random(2, 3)
    expected = torch.stack([case.exact(values) for case, values in zip(cases, data, strict=True)])
    more = [(6, 7)] if kind == 1 else targets
    result = getattr(nufft, f"nufft2d{kind}")(*points, data, *more, eps=1e-4, isign=1, **options)
    assert relative_error(result, expected) <= 2e-4

    plan = cases[0].plan
    plan.setpts(*points, None, *targets)
    points[1][1, 4] = math.nan
    with pytest.raises(ValueError, match=r"y\[(1, )?4\] is nan"):
        plan.setpts(points[0].flip(0), points[1], None, *targets)
    expected = torch.stack([case.exact(values, adjoint=True) for case, values in zip(cases, result[:, 0], strict=True)])
    assert relative_error(plan.execute_adjoint(result[:, 0]), expected) <= 2e-4


def test_sets_of_points_may_share_their_targets_and_write_over_their_data(options):
    x, (s,), data = torch.rand(2, 9), uniform(1, 9), torch.randn(2, 9, dtype=C64)
    expected = torch.stack([nufft.nufft1d3(*item, s, **options) for item in zip(x, data, strict=True)])
    memory = torch.cat([data, data[:1]])
    assert relative_error(nufft.nufft1d3(x, memory[:2], s, out=memory[1:], **options), expected) <= 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan, x: plan.execute_adjoint(x[0].cfloat()), r"data must have shape \(8,\)"),
        (lambda plan, x: plan.execute(x.double()), "data is float64"),
        (lambda plan, x: plan.execute(x, torch.empty(3, 8)), "real=True asks for its real part"),
        (lambda plan, x: plan.setpts(x) or plan.execute(x[:2]), "a first axis for the 3 sets"),
        (lambda plan, x: plan.setpts(x[None]), r"\(sets, points\)"),
        (lambda plan, x: nufft.nufft1d3(x, x, x[:2]), "3 sets of points and 2 of targets"),
    ],
)
def test_bad_input_gets_a_clear_error(kernels, call, message):
    plan, x = nufft.Plan(1, 8), torch.zeros(3, 5)
    plan.setpts(x[0])
    with pytest.raises(TypeError, match=message):
        call(plan, x)
