import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nufft_support import HAS_GPU, matrix, mode_grid, random_problem, transform, uniform, worst_case_error
from support import relative_error

from rooftune import Call, ConfigError, nufft
from rooftune.measure.checker import run_checks, some_configs
from rooftune.measure.inputs import build
from rooftune.nufft import stage
from rooftune.nufft.declaration import OP
from rooftune.nufft.reference import direct_sum

C64, C128 = torch.complex64, torch.complex128
MODES = {1: (301,), 2: (36, 41), 3: (17, 18, 20)} if HAS_GPU else {1: (61,), 2: (12, 17), 3: (5, 6, 8)}
COUNT = 3000 if HAS_GPU else 96
EPS = [(C64, 1e-1), (C64, 1e-3), (C64, 1e-6), (C128, 1e-5), (C128, 1e-9), (C128, 1e-14)]
if HAS_GPU:
    EPS += [(C64, 1e-2), (C64, 1e-4), (C64, 1e-5), (C128, 1e-7), (C128, 1e-12)]


def floor(eps, modes):
    return max(eps, 1e-16 * max(modes))


def skip_if_too_slow_to_interpret(dim, eps, options):
    if not HAS_GPU and options and dim == 3 and eps < 1e-6:
        pytest.skip("too slow in the interpreter; runs on a GPU")


@pytest.mark.parametrize(("dtype", "eps"), EPS)
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_sweep(options, dim, dtype, eps):
    """Random data, then a tight cluster and a single corner mode, for each type."""
    skip_if_too_slow_to_interpret(dim, eps, options)
    modes, eps = MODES[dim], floor(eps, MODES[dim])
    for kind in (1, 2, 3):
        if kind == 3 and eps < 1e-13 and options.get("config") == {"method": "tiles"} and dim > 1:
            continue  # its window is wider than any tile
        points, data, _, targets = random_problem(kind, modes, COUNT, dtype)
        eps_here = max(eps, 4.4e-16 * max(modes)) if kind == 3 else eps
        assert (
            relative_error(*transform(kind, points, data, modes, targets, -1, eps=eps_here, **options)) <= 2 * eps_here
        )
        if kind == 2:
            data = torch.zeros_like(data)
            data.view(-1)[0] = 1
        else:
            points, data = [x[0] + 1e-4 * x for x in points], torch.ones_like(data)
        result, expected = transform(kind, points, data, modes, targets, eps=eps_here, **options)
        assert worst_case_error(result, expected, data) <= 10 * eps_here


@pytest.mark.gpu
@pytest.mark.parametrize("upsampling", OP.space.parameters["upsampling"])
@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("precision", ["float16", "float32", "float64"])
def test_each_upsampling_and_precision_at_the_tightest_eps_that_it_takes(kernels, precision, dim, upsampling):
    """The constraints rest on a model of rounding. This is where it has the least to spare."""
    modes = {1: (512,), 2: (64, 64), 3: (32, 32, 32)}[dim]
    config = {"method": "tiles", "precision": precision, "upsampling": upsampling}
    for kind in (1, 2):
        points, data, _, _ = random_problem(kind, modes, 1500, C128)
        for eps in (10 ** (-tenths / 10) for tenths in range(132, 9, -3)):
            try:
                result, expected = transform(kind, points, data, modes, eps=eps, config=config)
                break
            except ConfigError:
                continue
        assert relative_error(result, expected) <= 2 * eps
        data = torch.zeros_like(data)
        data.view(-1)[0] = 1
        assert worst_case_error(*transform(kind, points, data, modes, eps=eps, config=config), data) <= 10 * eps


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(4))
@pytest.mark.parametrize("kind", [1, 2])
@pytest.mark.parametrize("size", ["500:n=7", "40x52:n=7", "20x18x22:n=3"])
def test_every_kernel_shape(kernels, size, kind, share):
    given, data = build(OP.sized(f"{size}:m=20000:eps=3e-3:type{kind}")).args
    expected, _ = direct_sum(given, data)
    configs = [c for c in some_configs(OP, Call(given, data), 0) if (c["upsampling"], c["job_points"]) == (2, 256)]
    for config in configs[share::4]:
        assert relative_error(OP(given, data, config=config).reshape(expected.shape), expected) <= 6e-3, config


@pytest.mark.parametrize("name", OP.checks)
def test_configs_drawn_at_random(kernels, name):
    assert [checked.fault for checked in run_checks(OP, {name: OP.checks[name]}, 3)] == [None] * 3


@settings(max_examples=12 if HAS_GPU else 6)
@given(st.lists(st.integers(1, 14), min_size=1, max_size=2), st.integers(1, 70), st.sampled_from([0, 1]))
def test_type_2_is_the_adjoint_of_type_1(options, modes, count, modeord):
    points, c, f = uniform(len(modes), count), torch.randn(count, dtype=C64), torch.randn(modes, dtype=C64)
    plans = [nufft.Plan(kind, modes, eps=1e-5, modeord=modeord, **options) for kind in (1, 2)]
    for plan in plans:
        plan.setpts(*points)
    left, right = torch.vdot(f.flatten(), plans[0].execute(c).flatten()), torch.vdot(plans[1].execute(f), c)
    assert abs(left - right) <= 4e-5 * c.norm() * f.norm() * math.sqrt(max(count, f.numel()))


@pytest.mark.parametrize("kind", [1, 2, 3])
@pytest.mark.parametrize("modeord", [0, 1])
def test_finufft_agrees(kernels, kind, modeord):
    finufft = pytest.importorskip("finufft")
    points, data, modes, targets = random_problem(kind, (9, 12), 80, C128, transforms=2)
    more = [modes] if kind == 1 else targets or []
    ours = getattr(nufft, f"nufft2d{kind}")(*points, data, *more, eps=1e-8, modeord=modeord)
    arguments = [x.cpu().numpy() if isinstance(x, torch.Tensor) else x for x in (*points, data, *more)]
    theirs = getattr(finufft, f"nufft2d{kind}")(*arguments, eps=1e-12, modeord=modeord)
    assert relative_error(ours, torch.from_numpy(theirs)) <= 2e-8


@pytest.mark.parametrize(("dtype", "eps"), [(C64, 1e-6), (C128, 1e-11)])
@pytest.mark.parametrize("kind", [1, 2])
def test_points_on_nodes_at_pi_at_their_neighbours_and_far_away(options, kind, dtype, eps):
    special = torch.cat(
        [torch.arange(-48, 49) * (math.pi / 48), torch.tensor([1000 * math.pi, -1000 * math.pi, 1e-30])]
    )
    special = special.double().to(dtype.to_real())
    x = torch.cat([special, special.nextafter(special + 1), special.nextafter(special - 1)])
    data = torch.randn((12, 12) if kind == 2 else len(x), dtype=dtype)
    assert relative_error(*transform(kind, [x, x.flip(0)], data, (12, 12), eps=eps, **options)) <= 2 * eps


@pytest.mark.parametrize("modes", [(1,), (1, 8), (2, 1, 3), (7,), (13, 3)])
@pytest.mark.parametrize("kind", [1, 2])
def test_few_modes(options, kind, modes):
    problem = random_problem(kind, modes, 40, transforms=3)
    assert relative_error(*transform(kind, *problem, eps=1e-4, **options)) <= 2e-4


@pytest.mark.parametrize(("dtype", "scales"), [(C64, [1e-25, 1, 1e25]), (C128, [1e-200, 1, 1e200])])
@pytest.mark.parametrize("kind", [1, 2, 3])
def test_transforms_of_very_different_size_in_one_batch(options, kind, dtype, scales):
    points, data, modes, targets = random_problem(kind, (9, 10), 60, dtype, transforms=3)
    scales = torch.tensor(scales, dtype=torch.float64)[:, None]
    data = (data.flatten(1) * scales).to(dtype).view_as(data)
    result, expected = transform(kind, points, data, modes, targets, eps=1e-5, **options)
    for ours, exact in zip(result / scales, expected / scales, strict=True):
        assert relative_error(ours, exact) <= 2e-5


def test_a_field_that_spans_a_range_of_a_million(options):
    """The faint values must be as good as the FFT's float32 noise allows, not as float16's range would."""
    k = mode_grid((64,))[0]
    data = (torch.exp(-(k**2) / 60.0) + 1e-5 * (k == 0)).to(C64)
    x = torch.linspace(1.5, 3, 50)
    result, expected = transform(2, [x], data, (64,), **options)
    assert expected.abs().max() < 1e-6 * data.abs().sum()
    assert (result - expected).abs().max() <= 2e-7 * data.abs().sum()


@pytest.mark.parametrize("where", [(0.3, -2.1), (math.pi, 0.0)])
@pytest.mark.parametrize("spread", [0, 1e-3])
def test_all_points_in_one_cell_with_equal_strengths(options, where, spread):
    count = 1 << 24 if HAS_GPU and options else 9000 if options.get("config") != {"method": "points"} else 800
    offsets = spread * torch.rand(2, 8)
    points = [(centre + row).repeat(count // 8) for centre, row in zip(where, offsets, strict=True)]
    result = nufft.nufft2d1(*points, torch.ones(2, count, dtype=C64), (10, 12), **options)
    expected = matrix([x[:8] for x in points], mode_grid((10, 12)), 1).sum(1) * (count // 8)
    assert relative_error(result, expected.view(10, 12).expand(2, 10, 12)) <= 2e-6


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_points_beyond_one_segment(kernels, kind, monkeypatch):
    monkeypatch.setattr(stage, "SEGMENT", 32)
    for method in ("tiles", "points"):
        problem = random_problem(kind, (20,), 70, transforms=2)
        assert relative_error(*transform(kind, *problem, config={"method": method})) <= 2e-6


@pytest.mark.parametrize("kind", [1, 2])
def test_a_grid_beyond_the_cache_skips_empty_planes(kernels, kind, monkeypatch):
    monkeypatch.setattr("rooftune.nufft.fft._worth_pruning", lambda *arguments: True)
    assert relative_error(*transform(kind, *random_problem(kind, (7, 4, 6), 30, transforms=2), eps=1e-2)) <= 2e-2


@pytest.mark.parametrize(
    ("points", "targets"),
    [([5.0], [3.0]), ([1e3, 1e3 + 1], [-2e3, -2e3 + 9]), ([0.0, 0.0], [-5.0, 7.0]), ([-1e-9, 1e-9], [-3e9, 1e9])],
)
def test_type_3_with_degenerate_or_distant_sets(options, points, targets):
    x, s = (torch.tensor(values, dtype=torch.float64) for values in (points, targets))
    data = torch.randn(len(x), dtype=C128)
    assert worst_case_error(*transform(3, [x], data, (1,), [s], eps=1e-8, **options), data) <= 1e-7


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "kind"), list(itertools.product(["2^20:m=2^20", "200x200x200:m=1e6:radial"], [1, 2])))
def test_float32_stays_accurate_on_large_grids(size, kind):
    (checked,) = run_checks(OP, {"": OP.sized(f"{size}:type{kind}")}, 1)
    assert checked.fault is None


@pytest.mark.huge
def test_more_than_2_to_the_31_values(kernels):
    count, transforms = (1 << 26) + 64, 16
    x = uniform(1, 64)[0]
    data = torch.ones(transforms, count, dtype=C64)
    data[-1] = 3
    modes = nufft.nufft1d1(x.repeat(count // 64), data, 256, eps=1e-4)
    waves = matrix([x], mode_grid((256,)), 1)
    assert relative_error(modes[-1], 3 * (count // 64) * waves.sum(1)) <= 1e-3
    nufft.nufft1d2(x.repeat(count // 64), modes, out=data, eps=1e-4)
    assert relative_error(data[-1, -64:], modes[-1].to(C128) @ waves.conj()) <= 1e-3
