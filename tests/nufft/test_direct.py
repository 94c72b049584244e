"""The direct method, which small problems take by default."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nufft_support import HAS_GPU, Planned, random_problem, transform
from support import relative_error

from rooftune import ConfigError, nufft
from rooftune.nufft import pipeline, rule

C64, C128 = torch.complex64, torch.complex128
DIRECT = {"method": "direct"}
pytestmark = pytest.mark.usefixtures("kernels")


@settings(max_examples=150 if HAS_GPU else 25)
@given(
    st.sampled_from([1, 2]),
    st.lists(st.integers(1, 40 if HAS_GPU else 19), min_size=1, max_size=3),
    st.integers(1, 3000 if HAS_GPU else 70),
    st.sampled_from([C64, C128]),
    st.tuples(st.sampled_from([1, -1]), st.sampled_from([0, 1]), st.integers(1, 3), st.booleans(), st.booleans()),
)
def test_any_shape_either_way_is_right_to_rounding(kind, modes, count, dtype, choices):
    isign, modeord, transforms, adjoint, real = choices
    case = Planned(kind, modes, count, dtype, isign, modeord=modeord, config=DIRECT)
    data = case.random(transforms, adjoint=adjoint)
    data = data.real if real else data
    expected = case.exact(data, adjoint)
    out = torch.full_like(expected, math.nan, dtype=dtype.to_real() if real else dtype)
    (case.plan.execute_adjoint if adjoint else case.plan.execute)(data, out, real=real)
    size = data.norm() * math.sqrt(expected[0].numel())
    assert (out - (expected.real if real else expected)).norm() <= (2e-7 if dtype == C64 else 4e-15) * size


@pytest.mark.parametrize(("kind", "modes", "count"), [(1, (5, 9), 1500), (2, (70, 130), 20), (2, (9000,), 3)])
def test_programs_that_share_a_sum_give_the_same_bits(kind, modes, count):
    case = Planned(kind, modes, count, C128, config=DIRECT)
    data = case.random(2)
    first, *others = (case.plan.execute(data) for _ in range(50 if HAS_GPU else 2))
    assert relative_error(first, case.exact(data)) <= max(1e-14, 1e-16 * max(modes))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("kind", [1, 2])
def test_far_points_and_data_of_any_size(kind):
    x = torch.tensor([math.pi, -math.pi, 0, 1000 * math.pi, -1e-30, 1e4], dtype=torch.float64)
    sizes = torch.tensor([[1e-290], [1e290]], dtype=torch.float64)
    data = torch.randn(2, 50 if kind == 2 else 6, dtype=C128) * sizes
    result, expected = transform(kind, [x], data, (50,), config=DIRECT)
    assert relative_error(result / sizes, expected / sizes) <= (
        1e-14 if HAS_GPU else 1e-10
    )  # the interpreter fuses no fma


def test_an_unchecked_nan_reaches_the_output():
    (x,), modes, _, _ = random_problem(2, (20,), 40)
    x[7] = math.nan
    values = nufft.nufft1d2(x, modes[0], check=False, config=DIRECT)
    assert values.isnan().tolist() == [index == 7 for index in range(40)]
    assert nufft.nufft1d1(x, torch.ones_like(values), 20, check=False, config=DIRECT).isnan().all()


def test_the_rule_takes_it_for_small_problems_only():
    assert Planned(1, (16, 16), 200).plan.config["method"] == "direct"
    problem = nufft.Plan(1, (256, 256))._problem
    assert rule.default(problem._replace(points=10_000))["method"] != "direct"
    with pytest.raises(ConfigError, match="2\\^30 pairs"):
        rule.default(problem._replace(points=10**6), DIRECT)


@pytest.mark.parametrize("method", ["tiles", "points"])
@pytest.mark.parametrize("kind", [1, 2])
def test_a_batch_far_beyond_the_planned_one_takes_one_grid_for_both_directions(monkeypatch, request, kind, method):
    """Tiles, unless the call would have to wait for their trial."""
    monkeypatch.setattr(pipeline.trust, "proven", lambda gpu: method == "tiles")
    case = Planned(kind, (12, 12), 60, eps=1e-3)
    monkeypatch.setattr(rule, "direct_time", lambda problem: 1e9 * (problem.transforms > 2))
    monkeypatch.setattr(rule, "_points_time", lambda *facts: 1e7)
    request.addfinalizer(rule._best.cache_clear)
    for transforms, others in ((2, []), (8, [method])):
        x, y = case.random(transforms), case.random(transforms, adjoint=True)
        forth, back = case.plan.execute(x), case.plan.execute_adjoint(y)
        assert relative_error(forth, case.exact(x)) <= 2e-3
        assert relative_error(back, case.exact(y, adjoint=True)) <= 2e-3
        assert [config["method"] for config in case.plan._placement().target._others] == others
