import copy
import math
import sys
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from nufft_support import matrix, mode_grid, random_problem, uniform
from support import relative_error, run_script

import rooftune
from rooftune import nufft
from rooftune.core import store
from rooftune.nufft import rule
from rooftune.nufft.problem import grids

C64 = torch.complex64


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("kind", [1, 2, 3])
def test_one_call_functions_and_their_default_signs(options, kind, dim):
    points, data, modes, targets = random_problem(kind, (4, 5, 6)[:dim], 30)
    more = [modes] if kind == 1 else targets or []
    result = getattr(nufft, f"nufft{dim}d{kind}")(*points, data[0], *more, eps=1e-3, **options)
    assert result.shape == {1: modes, 2: (30,), 3: (33,)}[kind]
    waves = matrix(points, targets or mode_grid(modes), -1 if kind == 2 else 1)
    assert relative_error(result.flatten(), data.flatten().cdouble() @ (waves if kind == 2 else waves.T)) <= 2e-3


@pytest.mark.parametrize("n_modes", [[4, 6], np.array([4, 6]), torch.tensor([4, 6]), (np.int64(4), 6)])
def test_a_plans_attributes(n_modes):
    plan = nufft.Plan(2, n_modes, 3, dtype=np.complex128, gpu_method=2, gpu_binsizex=32, gpu_sort=0, debug=1)
    assert (plan.type, plan.dim, plan.n_modes, plan.n_trans, plan.dtype) == (2, 2, (4, 6), 3, np.complex128)
    with pytest.raises(AttributeError):
        plan.n_trans = 1


def test_shapes_of_data_and_results(options):
    plan = nufft.Plan(2, (4, 6), **options)
    plan.setpts(*uniform(2, 9))
    data = torch.randn(4, 6, dtype=C64)
    assert [plan.execute(x).shape for x in (data, data[None], data.flatten(), data.view(2, 2, 6))] == [
        (9,),
        (1, 9),
        (9,),
        (9,),
    ]


def test_views_and_lazy_conjugates(options):
    coordinates, memory = torch.rand(41, 2), torch.randn(2, 83, dtype=C64)
    x, y, c = coordinates[1:, 0], coordinates[1:, 1], memory[:, 1:81:2].conj()
    expected = nufft.nufft2d1(x.contiguous(), y.contiguous(), c.resolve_conj().contiguous(), (6, 8), **options)
    whole = torch.zeros(2, 10, 10, dtype=C64)
    out = whole[:, 2:8, 1:9].fill_(torch.nan)
    assert nufft.nufft2d1(x, y, c, out=out, **options) is out
    assert relative_error(out, expected) <= 1e-6
    assert whole.count_nonzero() == out.numel()


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_data_and_out_off_the_16_byte_line_and_out_over_the_data(options, kind):
    (x,), _, _, _ = random_problem(kind, (64,), 64)
    plan = nufft.Plan(kind, 1 if kind == 3 else 64, **options)
    plan.setpts(x, s=x if kind == 3 else None)
    memory = torch.randn(131, dtype=C64)
    data = memory[1:65]
    expected = plan.execute(data.clone())
    assert relative_error(plan.execute(data, out=memory[67:].fill_(torch.nan)), expected) <= 1e-6
    assert relative_error(plan.execute(data, out=data), expected) <= 1e-6


def test_no_points_and_no_modes(options):
    none, some = torch.empty(0), torch.rand(5)
    assert nufft.nufft1d1(none, none.to(C64), 4, **options).tolist() == [0] * 4
    assert nufft.nufft1d2(none, torch.ones(4, dtype=C64), **options).shape == (0,)
    assert nufft.nufft1d2(some, none.to(C64), **options).tolist() == [0] * 5
    assert nufft.nufft1d3(none, none.to(C64), some, **options).tolist() == [0] * 5
    assert nufft.nufft1d3(some, some.to(C64), none, **options).shape == (0,)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [math.nan, math.inf, -(2.0**45)])
def test_a_coordinate_that_is_not_finite_or_too_far(options, bad):
    x, y = uniform(2, 20)
    plan, data = nufft.Plan(2, (6, 6), **options), torch.randn(6, 6, dtype=C64)
    plan.setpts(x, y)
    expected = plan.execute(data)
    y[7] = bad
    with pytest.raises(ValueError, match=rf"y\[7\] is {bad}"):
        plan.setpts(x, y)
    assert torch.equal(plan.execute(data), expected)
    plan.setpts(x, y, check=False)
    assert plan.execute(data).isnan().nonzero().flatten().tolist() == [7]
    assert nufft.nufft2d1(x, y, expected, (6, 6), check=False, **options).isnan().all()
    with pytest.raises(ValueError, match="type 3 transform needs" if math.isfinite(bad) else r"s\[7\]"):
        nufft.nufft1d3(x, expected, y, **options)


def test_the_plan_keeps_the_points_that_it_was_given_and_takes_new_ones(options):
    plan, data = nufft.Plan(2, 16, **options), torch.randn(16, dtype=C64)
    for count in (20, 20, 7):
        (x,) = uniform(1, count)
        expected = data.cdouble() @ matrix([x], mode_grid((16,)), -1)
        plan.setpts(x)
        x.zero_()
        assert relative_error(plan.execute(data), expected) <= 2e-6


def test_eps_below_the_floor_warns_and_the_default_never_does():
    with pytest.warns(UserWarning, match="floor of 1e-06 for complex64"):
        nufft.Plan(1, 8, eps=1e-9)
    with pytest.warns(UserWarning, match="floor of 1e-10 for complex128 with 1000000 modes"):
        nufft.Plan(1, 1_000_000, eps=1e-12, dtype="complex128")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nufft.Plan(1, 1 << 28)
        nufft.Plan(1, 8, eps=np.float32(1e-6))


def test_a_type_3_whose_grid_cannot_fit(options):
    x = torch.tensor([-1e4, 1e4])
    with pytest.raises(ValueError, match=r"GB, which cannot fit.*6\.37e\+07 × 6\.37e\+07 modes"):
        nufft.nufft2d3(x, x, x.to(C64), x, x, **options)


@pytest.mark.parametrize("size", [40, 33])
def test_spreadinterponly_shows_the_window_and_is_its_own_adjoint(options, size):
    x = torch.tensor([-math.pi + 2 * math.pi * 10.25 / size])
    window = nufft.nufft1d1(x, torch.ones(1, dtype=C64), size, eps=1e-3, gpu_spreadinterponly=1, **options)
    assert window.abs().argmax() == 10
    assert 3 <= window.count_nonzero() <= 5
    grid = torch.randn(size, dtype=C64)
    value = nufft.nufft1d2(x, grid, eps=1e-3, gpu_spreadinterponly=1, **options)
    assert abs(value - (window * grid).sum()) <= 2e-3 * window.norm() * grid.norm()


@pytest.mark.parametrize("eps", [1e-1, 1e-2, 5e-4, 1e-6])
def test_spreadinterponlys_window_does_not_depend_on_the_points(eps):
    problem = nufft.Plan(1, (128, 128), eps=eps, gpu_spreadinterponly=1)._problem
    sized = [problem._replace(points=count) for count in (10, 1000, 10**7)]
    assert len({grids(x, rule.default(x), short=True)[0].window for x in sized}) == 1


def test_ever_new_batch_sizes_keep_few_fft_plans(kernels, monkeypatch):
    monkeypatch.setattr("rooftune.nufft.pipeline._MOST_WAYS", 2)
    plan = nufft.Plan(2, 4, eps=0.1, config={"method": "points"})
    plan.setpts(torch.rand(3))
    assert [len(plan.execute(torch.ones(count, 4))) for count in range(1, 6)] == [1, 2, 3, 4, 5]
    assert len(plan._own.target.pipeline._steps) <= 2


def test_upsampfac_is_honoured_where_it_can_reach_eps(kernels):
    for eps, expected in ((1e-3, 1.25), (1e-13, 1.5)):
        plan = nufft.Plan(1, 64, eps=eps, dtype="complex128", upsampfac=1.25)
        plan.setpts(torch.rand(99, dtype=torch.float64))
        assert plan.config["upsampling"] == expected


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"precision": "float16"}, "no window reaches eps"),
        ({"tile": (16,)}, "one side for each dimension"),
        ({"method": "tiles", "sort": False}, "tiles need sorted points"),
        ({"bin": 3}, "unknown parameter"),
    ],
)
def test_an_invalid_config_is_refused_with_its_reason(kernels, config, reason):
    with pytest.raises(rooftune.ConfigError, match=reason):
        nufft.Plan(1, (8, 8), config=config).setpts(*uniform(2, 5))


X, C = torch.zeros(5), torch.zeros(5, dtype=C64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nufft.Plan(1, 8, foo=1), TypeError, "Invalid option 'foo'"),
        (lambda: nufft.Plan(1, 8, dtype="float32"), TypeError, "complex64 or complex128"),
        (lambda: nufft.Plan(4, 8), ValueError, "nufft_type"),
        (lambda: nufft.Plan(1, (2, 2, 2, 2)), ValueError, "1, 2 or 3 axes"),
        (lambda: nufft.Plan(1, 8.5), ValueError, "integer"),
        (lambda: nufft.Plan(1, 1 << 40), ValueError, r"2\^28"),
        (lambda: nufft.Plan(3, (8, 8)), ValueError, "is the dimension"),
        (lambda: nufft.Plan(1, 8, eps=0), ValueError, "eps"),
        (lambda: nufft.Plan(1, 8, upsampfac=0.5), ValueError, "upsampfac"),
        (lambda: nufft.Plan(1, 8).execute(C), RuntimeError, "call setpts"),
        (lambda: nufft.Plan(1, 8).setpts(X, X), TypeError, "y was given"),
        (lambda: nufft.Plan(1, (8, 8)).setpts(X), TypeError, "needs y"),
        (lambda: nufft.Plan(3, 1).setpts(X), TypeError, "needs s"),
        (lambda: nufft.nufft1d1(X.double(), C, 8), TypeError, "x is float64, and complex64 needs float32"),
        (lambda: nufft.nufft2d1(X, X[:4], C, (8, 8)), TypeError, "y must have the shape of x"),
        (lambda: nufft.nufft1d1(X, C[:4], 8), TypeError, r"data must have shape \(5,\), with any batch axes in front"),
        (lambda: nufft.nufft1d1(X, C), ValueError, "n_modes or out"),
        (lambda: nufft.nufft1d2(X, C, out=C[:4]), TypeError, r"out must have shape \(5,\)"),
        (lambda: nufft.nufft1d1(X, [1j] * 5, 8), TypeError, "data must be a"),
    ],
)
def test_bad_input_gets_a_clear_error(kernels, call, error, message, monkeypatch):
    monkeypatch.setitem(globals(), "X", X.to(kernels))
    monkeypatch.setitem(globals(), "C", C.to(kernels))
    with pytest.raises(error, match=message):
        call()


def test_numpy_arrays_go_to_finufft_and_come_back_as_numpy():
    pytest.importorskip("finufft")
    x, c = np.linspace(0, 1, 9, dtype=np.float32)[::-1], np.ones(9, np.complex64)
    result = nufft.nufft1d1(x, c, 4)
    assert (type(result), result.dtype) == (np.ndarray, np.complex64)
    np.testing.assert_allclose(result, np.exp(1j * np.outer([-2, -1, 0, 1], x)).sum(1), rtol=2e-6)


def test_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cufinufft", None)
    nufft.install()
    import cufinufft

    assert cufinufft.Plan is nufft.Plan
    assert cufinufft.__version__.startswith("2.5")


def test_the_tile_kernels_compile_to_tensor_core_instructions(tmp_path):
    pytest.importorskip("triton")
    printed = run_script(
        tmp_path,
        """
        from rooftune.core import toolchain
        from rooftune.core.gpu import H100
        from rooftune.nufft.declaration import OP

        for size, bits in (("20x20x20:eps=1e-5", 32), ("20x20x20:c128:eps=1e-9", 64), ("40x40:n=4:eps=1e-3", 16)):
            with toolchain.record_launches(compile_for=H100) as launches:
                OP(*OP.sized(f"{size}:m=99:type3")(), config={"method": "tiles", "precision": f"float{bits}"})
            for used in (toolchain.resources(launch.compiled) for launch in launches if launch.gluon):
                assert used.spill_bytes <= (64 if toolchain.RELEASE < (3, 9) else 72), used
                print(used.name, *(name for name in ("HMMA", "DMMA") if used.instructions[name]))
        """,
    )
    kinds = ("HMMA", "DMMA", "HMMA")
    assert printed.splitlines() == [f"{name}_tiles {kind}" for kind in kinds for name in ("spread", "interpolate")]


@pytest.mark.parametrize("changed", [False, True])
def test_a_tuned_config_is_taken_at_once_unless_the_coordinates_have_changed(kernels, changed):
    (x,), data = uniform(1, 200), torch.randn(16, dtype=C64)
    plan = nufft.Plan(2, 16, eps=0.1)
    plan.setpts(x)
    op, call = plan.as_op_call(data)
    tuned = op.choose(call, {"upsampling": 3.0, "method": "tiles"}).config
    store.save(op.entry(call, op.space.plain(tuned)))
    if changed:
        x[[3, 4]] = x[[4, 3]]
    plan.take_tuned_config()
    assert (plan.config == tuned) != changed


def test_explain_describes_the_config_that_a_plan_was_given(tmp_path):
    pytest.importorskip("triton")
    printed = run_script(
        tmp_path,
        """
        import torch, rooftune
        device = "cuda" if torch.cuda.is_available() else "cpu"
        plan = rooftune.nufft.Plan(1, 40, eps=1e-2, config={"method": "points", "precision": "float64"})
        plan.setpts(torch.rand(99, device=device))
        print(rooftune.explain(plan, torch.ones(99, device=device)).config["precision"])
        """,
    )
    assert printed.split() == ["float64"]


def test_far_points_on_the_cpu_are_folded_exactly():
    pytest.importorskip("finufft")
    x, modes = 2.46e6 + torch.arange(50, dtype=torch.float64) / 8, torch.arange(-512, 512)
    expected = torch.exp(1j * modes[:, None] * x).sum(1)  # these products are exact
    assert relative_error(nufft.nufft1d1(x, torch.ones_like(x), 1024, eps=1e-9), expected) <= 2e-9


def test_a_normal_operator_refuses_to_be_copied(device):
    plan = nufft.Plan(2, 8)
    plan.setpts(torch.rand(9))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(plan.normal())


def test_a_setpts_that_is_cut_short_leaves_no_mixture_of_points(kernels, monkeypatch):
    plan = nufft.Plan(1, 32, eps=1e-4, config={"method": "tiles"}, deterministic=True)
    x, data = torch.rand(60), torch.randn(60, dtype=C64)
    plan.setpts(x)
    expected = plan.execute(data)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr("rooftune.nufft.placement.make_point_set", mock.Mock(side_effect=RuntimeError))
        plan.setpts(torch.rand(400))
    assert torch.equal(plan.execute(data), expected)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr("rooftune.nufft.records.in_order", mock.Mock(side_effect=torch.OutOfMemoryError))
        plan.setpts(torch.rand(400))
    with pytest.raises(RuntimeError, match="cut short"):
        plan.execute(data)
    plan.setpts(x)
    assert torch.equal(plan.execute(data), expected)


def test_a_forked_loader_transforms_after_its_parent_has(tmp_path):
    pytest.importorskip("finufft")
    script = """
        import torch, rooftune.nufft as nufft
        def transform(_):
            return nufft.nufft2d1(*torch.rand(2, 20000), torch.ones(20000), (256, 256))
        transform(0)
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 300}
        (modes,) = torch.utils.data.DataLoader([0], collate_fn=transform, **options)
        print(round(modes[128, 128].real.item()))
    """
    assert run_script(tmp_path, script).strip() == "20000"
