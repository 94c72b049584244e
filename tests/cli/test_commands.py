import csv
import json

import pytest
import torch
from support import ROOT, python

from rooftune.stream import api

EXAMPLE = ROOT / "examples" / "vector_add.py"
CPU_OPS = """
import numpy as np
import rooftune

@rooftune.op(space={"step": [1, 2]}, reference=lambda x: x + 1, peers={"numpy": lambda x: np.add(x, 1)},
             cases={"[red]<b>": lambda: np.ones(100), "other": lambda: (np.ones(9),)})
def increment(x, *, config):
    return x + config["step"]
"""


@pytest.fixture
def ops_file(tmp_path):
    (tmp_path / "ops.py").write_text(CPU_OPS)
    return tmp_path / "ops.py"


def test_bench_a_file_with_a_filter_and_json(command, ops_file, tmp_path):
    status, out, err = command("bench", ops_file, "-k", "<b>", "--seconds", 0, "--json", tmp_path / "run.json")
    assert status == 0
    assert "increment [red]<b>" in out
    assert "other" not in out
    assert "[1/1]" in err
    document = json.loads((tmp_path / "run.json").read_text())
    assert (document["format"], document["version"]) == ("rooftune-bench", 1)
    assert set(document["results"][0]["ratios"]["numpy"]) == {"value", "low", "high"}


def test_a_wrong_result_exits_with_1(command, ops_file):
    status, out, _ = command("bench", ops_file, "--config", "{'step': 2}")
    assert (status, "WRONG" in out) == (1, True)
    status, out, _ = command("check", ops_file)
    assert (status, "{'step': 2}: the output is off by" in out) == (1, True)


def test_configs_are_chosen_by_a_file_of_ops_and_an_empty_export_is_refused(command, ops_file, tmp_path):
    frozen = tmp_path / "frozen.json"
    status, _, err = command("configs", "export", frozen, ops_file)
    assert (status, "nothing is tuned for increment" in err, frozen.exists()) == (2, True, False)
    command("tune", ops_file, "-k", "other", "--budget", 600)
    assert "1 written" in command("configs", "export", frozen, ops_file)[1]


def test_a_file_inside_a_package_imports_its_neighbours(command, tmp_path):
    (package := tmp_path / "some_project" / "kernels").mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").write_text("ONE = 1")
    (package / "ops.py").write_text("from .. import ONE\nfrom some_project.kernels import ONE\n" + CPU_OPS)
    assert command("bench", package / "ops.py", "--seconds", 0)[0] == 0
    assert command("tune", package / "ops.py", "-k", "other", "--budget", 600)[0] == 0


def test_a_neighbour_with_the_name_of_a_standard_module_does_not_break_the_workers(command, ops_file):
    for name in ("random", "select", "signal"):
        (ops_file.parent / f"{name}.py").write_text("raise SystemExit('not the standard module')")
    assert command("tune", ops_file, "-k", "other", "--budget", 600)[0] == 0


def test_an_exception_is_shown_once_with_its_line(command, ops_file):
    ops_file.write_text(CPU_OPS.replace("    return x +", "    assert x.ndim == 2\n    return x +"))
    status, out, _ = command("check", ops_file, "-k", "other")
    assert (status, out.count("and 1 more: AssertionError (at ops.py:8, `assert x.ndim == 2`)")) == (1, 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_op_that_insists_on_cuda_is_skipped_with_the_remedy(command, ops_file):
    ops_file.write_text(CPU_OPS.replace("    return x +", "    assert hasattr(x, 'is_cuda')\n    return x +"))
    status, out, _ = command("check", ops_file)
    assert (status, "must not ask for CUDA" in out) == (0, True)


@pytest.mark.gpu
def test_check_stops_at_the_config_that_loses_the_gpu(tmp_path):
    (tmp_path / "ops.py").write_text(
        "import torch, rooftune\n"
        "cases = {name: lambda: torch.ones(2) for name in 'ab'}\n"
        "@rooftune.op(space={'at': [0, 99, 1]}, reference=lambda x: x[:1], cases=cases)\n"
        "def pick(x, *, config):\n"
        "    return x[torch.tensor([config['at']], device=x.device)]\n"
    )
    done = python("-m", "rooftune", "check", tmp_path / "ops.py")
    assert (done.returncode, done.stdout.count("FAILED"), "pick a {'at': 99}" in done.stdout) == (1, 1, True)


def test_tune_then_info(command, ops_file):
    status, out, _ = command("tune", ops_file, "-k", "other", "--budget", 600)
    assert (status, "config={'step': 1}" in out) == (0, True)
    status, out, _ = command("info")
    assert (status, "1 in " in out) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nothing", "no op named 'nothing'"),
        ("bench missing.py", "no such Python file"),
        ("bench gemm -k nothing", "no case matches"),
        ("bench gemm --size 12x12", "MxNxK"),
        ("bench stream --size many", "not a count"),
        ("bench --size 12", "needs an op"),
        ("bench gemm --config stages", "Python dict"),
        ("bench gemm --json /no/such/folder/x.json", "cannot write"),
        ("babelstream --only Fly", "Copy, Mul"),
        ("babelstream -n 1", "numtimes"),
        ("babelstream --device 99", "no device 99"),
    ],
)
def test_bad_usage_exits_with_2(command, arguments, message):
    status, _, err = command(*arguments.split())
    assert (status, message in err) == (2, True), err


def test_bench_lists_its_cases(command):
    listed = command("bench", "--list")[1].splitlines()
    assert {"gemm hopper/2048x2048x8192:fp16:tn", "nufft.cg mri-3d"} <= set(listed)
    assert len(set(listed)) == len(listed)
    assert command("bench", "nufft", "--size", "64", "--list")[1] == "nufft 64\n"


@pytest.mark.parametrize("flags", [[], ["--float"], ["--only", "Nstream"], ["--only", "All"]])
def test_babelstream_csv(command, flags):
    status, out, _ = command("babelstream", "-s", 5000, "-n", 20, "--csv", *flags)
    assert status == 0
    assert out.startswith("function,num_times,n_elements,sizeof,max_MB_per_sec,min_runtime,max_runtime,avg_runtime\n")
    for row in csv.DictReader(out.splitlines()):
        arrays = {"Add": 3, "Triad": 3, "Nstream": 4}.get(row["function"], 2)
        moved = arrays * 5000 * int(row["sizeof"])
        assert float(row["max_MB_per_sec"]) == pytest.approx(moved / float(row["min_runtime"]) / 1e6, rel=1e-3)


def test_babelstream_validates_a_float32_dot_tightly(command, monkeypatch):
    monkeypatch.setattr(api, "dot", lambda a, b: torch.dot(a[1:], b[1:]))
    status, out, err = command("babelstream", "-s", 5000, "-n", 5, "--float")
    assert (status, "FAILED validation of sum" in err, "MB/s" in out) == (1, True, False)


@pytest.mark.parametrize("arguments", [["gemm", "--size", "64x64x64"], ["stream.dot", "--size", "5000"], [EXAMPLE]])
def test_bench_times_on_a_gpu_and_only_checks_without_one(arguments):
    pytest.importorskip("triton")
    done = python("-m", "rooftune", "bench", *arguments, "--seconds", 0)
    assert done.returncode == 0, done.stdout + done.stderr
    if torch.cuda.is_available():
        assert "x [" in done.stdout
    else:
        assert all(text in done.stdout for text in ("no GPU", "interpreted", "compiled for sm_90"))
        assert not any(unit in done.stdout for unit in ("µs", "GB/s", "TFLOP"))


def test_check_finds_a_wrong_triton_kernel(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "wrong.py").write_text(EXAMPLE.read_text().replace("index < count", "index < count - 1"))
    done = python("-m", "rooftune", "check", tmp_path / "wrong.py", "--configs", 1)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "1 of 5003 elements unwritten" in done.stdout


def test_a_kernel_under_tritons_autotuner_is_checked(tmp_path):
    pytest.importorskip("triton")
    tuner = "@triton.autotune([triton.Config({'BLOCK': size}) for size in (128, 256)], key=['count'])\n@triton.jit"
    source = EXAMPLE.read_text().replace("@triton.jit", tuner).replace(", **config)", ")")
    grid = "lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)"
    (tmp_path / "auto.py").write_text(source.replace('(triton.cdiv(x.numel(), config["BLOCK"]),)', grid))
    done = python("-m", "rooftune", "check", tmp_path / "auto.py", "--configs", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("ran" if torch.cuda.is_available() else "interpreted") in done.stdout


@pytest.mark.parametrize("name", ["gemm", "nufft", "stream.dot"])
def test_random_problems_follow_their_seed(command, name):
    first, again, other = (command("bench", name, "--random", 30, "--seed", seed, "--list")[1] for seed in (1, 1, 2))
    assert first == again != other
    assert first.count(f"{name} random/") == 30


def test_babelstream_accepts_a_dot_that_overflows_float32(command):
    assert command("babelstream", "--float", "--only", "All", "-s", 8)[0] == 0
