"""The same bits on every run. The interpreter runs programs one by one, so there the order is shuffled by hand."""

import pytest
import torch
from nufft_support import HAS_GPU, Planned
from support import relative_error, run_script

from rooftune import nufft
from rooftune.nufft import exact, pipeline

C64, C128 = torch.complex64, torch.complex128


@pytest.fixture
def in_any_order(monkeypatch):
    """Each sort meets the points of a bin in another order, and each launch takes the jobs in another."""
    place = pipeline.Stage.place

    def shuffling(stage, *arguments):
        parts = place(stage, *arguments)
        for layout, (records, table) in zip(stage.layouts, parts, strict=True):
            rows = records.view(layout.count, -1)
            if layout.tiled:
                jobs = table[: 4 * layout.jobs].view(-1, 4)
                for bin in jobs[:, 0].unique():
                    if len(own := jobs[(jobs[:, 0] == bin) & (jobs[:, 2] > jobs[:, 1])]):
                        stretch = rows[own[:, 1].min() : own[:, 2].max()]
                        stretch.copy_(stretch[torch.randperm(len(stretch))])
                jobs.copy_(jobs[torch.randperm(len(jobs))])
            elif layout.sorted:
                order, cells = torch.randperm(len(rows)), table.view(layout.count, -1)
                rows[:], cells[:] = rows[order], cells[order]
        return parts

    if not HAS_GPU:
        monkeypatch.setattr(pipeline.Stage, "place", shuffling)


def two_runs(case, data, adjoint=False):
    for _ in range(2):
        case.plan.setpts(*case.points, **dict(zip("stu", case.targets, strict=False)))
        yield (case.plan.execute_adjoint if adjoint else case.plan.execute)(data)


def planned(kind, modes, dtype, eps, options, **more):
    options = {"config": {**options["config"], "sort": True}} if options else {}
    return Planned(kind, modes, (5000 if kind == 3 else 50_000) if HAS_GPU else 300, dtype, eps=eps, **options, **more)


@pytest.mark.parametrize(
    ("kind", "adjoint", "modes", "dtype", "eps"),
    [
        (1, False, (10, 12), C64, 1e-6),
        (1, False, (30,), C128, 1e-14),
        (1, False, (4, 4, 4), C64, 1e-2),
        (2, True, (30,), C128, 1e-5),
        (2, False, (10, 12), C64, 1e-4),
        (3, False, (20,), C128, 1e-9),
        (3, True, (20,), C64, 1e-4),
    ],
)
def test_the_same_bits_and_the_same_accuracy(options, in_any_order, kind, adjoint, modes, dtype, eps):
    case = planned(kind, modes, dtype, eps, options, deterministic=True)
    sizes = torch.tensor([1e-20, 1e20] if dtype == C64 else [1e-200, 1e200], dtype=torch.float64)[:, None]
    data = case.random(2, adjoint=adjoint)
    first, second = two_runs(case, (data.flatten(1) * sizes).to(dtype).view_as(data), adjoint)
    assert torch.equal(first, second)
    for ours, expected in zip(first.flatten(1) / sizes, case.exact(data, adjoint).flatten(1), strict=True):
        assert relative_error(ours, expected) <= 2 * eps


@pytest.mark.parametrize("method", ["tiles", "points"])
def test_pytorchs_switch_is_obeyed_even_after_setpts(kernels, in_any_order, method):
    case = planned(1, (30,), C128, 1e-12, {"config": {"method": method}})
    data, results = case.random(), []
    assert HAS_GPU or not torch.equal(*two_runs(case, data))
    try:
        for before_setpts in (False, False, True):
            torch.use_deterministic_algorithms(before_setpts)
            case.plan.setpts(*case.points)
            torch.use_deterministic_algorithms(True)
            results.append(case.plan.execute(data))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("method", ["tiles", "points"])
def test_one_crowded_cell_and_a_grid_narrower_than_the_window(kernels, in_any_order, method):
    count, config = 1 << 22 if HAS_GPU else 600, {"method": method, "sort": True}
    for modes, options in ((16, {}), (2 if method == "points" else 32, {"gpu_spreadinterponly": 1})):
        x, data = 1e-3 * torch.rand(count), 1 + torch.rand(count)
        first, second, plain = (
            nufft.nufft1d1(x, data, modes, config=config, deterministic=flag, **options) for flag in (True, True, False)
        )
        assert torch.equal(first, second)
        assert relative_error(first, plain) <= 2e-6


@pytest.mark.parametrize(
    ("count", "precision", "eps", "limbs"),
    [(1 << 24, "float32", 1e-5, 1), (1 << 24, "float64", 1e-9, 2), (1 << 30, "float64", 1e-13, 3)],
)
def test_limbs_grow_with_the_accuracy_and_the_points(kernels, count, precision, eps, limbs):
    problem = nufft.Plan(1, (128,) * 3, eps=eps, dtype=C128)._problem._replace(points=count)
    config = nufft.rule.default(problem, {"precision": precision, "method": "tiles"})
    (grid,) = nufft.problem.grids(problem, config)
    stage = pipeline.Stage(nufft.space.H100, config, grid, count, problem, torch.float64)
    assert exact._limbs(stage, precision) == limbs


def test_the_compiler_keeps_the_rounding(tmp_path):
    """Adding a number and taking it away again must not be simplified."""
    pytest.importorskip("triton")
    printed = run_script(
        tmp_path,
        """
        from rooftune.core import toolchain
        from rooftune.core.gpu import H100
        from rooftune.nufft.declaration import OP

        for method in ("tiles", "points"):
            for words in ("", ":deterministic"):
                with toolchain.record_launches(compile_for=H100) as launches:
                    OP(*OP.sized(f"40x40:m=999:eps=1e-5{words}")(), config={"method": method})
                (used,) = (toolchain.resources(x.compiled) for x in launches if x.compiled.name[:2] in ("sp", "po"))
                print(used.instructions["DADD"], used.spill_bytes)
        """,
    )
    tiles, exact_tiles, points, exact_points = ([*map(int, line.split())] for line in printed.splitlines())
    assert exact_tiles[0] >= tiles[0] + 16
    assert exact_points[0] > points[0]
    assert exact_tiles[1] == exact_points[1] == 0
