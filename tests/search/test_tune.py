import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support import ROOT, python, run_script
from virtual_clock import spend

import rooftune
from rooftune import Call, nufft
from rooftune.core import store
from rooftune.search.compiling import CompilerError, Compilers, Pending
from rooftune.search.trials import TuningError

WAYS = ["slow", "wrong", "half", "raises", "crashes", "hangs", "overruns", "fast"]


def declare(ways=("slow", "fast")):
    @rooftune.op(space={"way": ways}, reference=lambda x, y: y + x, mutates=("y",))
    def accumulate(x, y, *, config):
        way = config["way"]
        if way == "raises":
            raise RuntimeError("out of luck")
        if way == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        if way == "hangs":
            time.sleep(1000)
        spend(0.004 if way == "slow" else 0.001)
        if way == "overruns":
            y.as_strided((len(y) + 1,), (1,))[-1] = 0
        if way != "wrong":
            count = len(x) // 2 if way == "half" else len(x)
            y[:count] += x[:count]

    return accumulate


def test_every_kind_of_bad_config_is_dropped_with_its_reason_and_the_search_goes_on():
    op, x, y = declare(WAYS), torch.ones(500), torch.ones(500)
    tuned = rooftune.tune(op, x, y, budget=600)
    assert (tuned.config, tuned.exhaustive) == ({"way": "fast"}, True)
    faults = {trial.config["way"]: trial.fault for trial in tuned.trials}
    reasons = {
        "wrong": "is off by",
        "half": "is off by",
        "raises": "RuntimeError: out of luck",
        "crashes": "SIGSEGV",
        "hangs": "did not finish",
        "overruns": "wrote outside",
    }
    for way, reason in reasons.items():
        assert reason in faults[way]
    assert y.sum() == 500
    assert op.choose(Call(x, y)) == ({"way": "fast"}, "tuned")
    assert "config={'way': 'fast'}" in repr(tuned)
    assert list(rooftune.explain(op, x, y).importance) in ([], ["way"])


def test_tuning_meets_each_problem_once_and_the_data_changes_once():
    op, x, y = declare(), torch.ones(500), torch.zeros(500)
    op(x, y)
    with rooftune.tuning(budget=600):
        op(x, y)
        written = store.user_file().stat().st_mtime_ns
        op(x, y)
    assert store.user_file().stat().st_mtime_ns == written
    assert y.tolist() == [3] * 500
    assert not psutil.Process().children()


def test_trials_keep_the_kinds_strides_and_aliasing_of_the_arguments():
    @rooftune.op(space={"n": [1]}, reference=lambda x, y: x + y)
    def demanding(x, y, *, config):
        assert isinstance(x, np.ndarray) and x.strides == (16,) and np.shares_memory(x, y)
        return x + y

    memory = np.arange(100.0)
    assert rooftune.tune(demanding, memory[:50:2], memory[10:35], budget=5).trials[0].fault is None


def test_no_gain_keeps_the_default_and_explain_names_what_mattered():
    @rooftune.op(space={"idle": range(6), "pause": [2, 6]}, reference=lambda x: x)
    def pausing(x, *, config):
        spend(config["pause"] / 1024)
        return x.clone()

    tuned = rooftune.tune(pausing, torch.ones(4), budget=600)
    assert (tuned.config, tuned.gain) == ({"idle": 0, "pause": 2}, None)
    explained = rooftune.explain(pausing, torch.ones(4))
    assert explained.source == "tuned"
    assert explained.importance["pause"] > 0.8


def test_a_wrong_default_is_replaced_and_all_wrong_is_an_error():
    x = torch.ones(9)
    assert "THE DEFAULT FAILED" in repr(rooftune.tune(declare(["wrong", "fast"]), x, x.clone(), budget=600))
    with pytest.raises(TuningError, match="none of 2 configs"):
        rooftune.tune(declare(["half", "raises"]), torch.ones(99), torch.ones(99), budget=600)


def test_what_cannot_be_tuned_gets_a_clear_error():
    lock = threading.Lock()
    locked = rooftune.op(space={"n": [1]}, reference=lambda x: x)(lambda x, *, config: lock and x)
    with pytest.raises(TypeError, match=r"cannot be sent to a tuning worker.*lock"):
        rooftune.tune(locked, torch.ones(1))
    broken = rooftune.op(space={"n": [1]}, reference=lambda x: 1 / 0)(lambda x, *, config: x)
    with pytest.raises(TuningError, match="ZeroDivisionError"):
        rooftune.tune(broken, torch.ones(1))
    with pytest.raises(ValueError, match="budget"):
        rooftune.tune(broken, torch.ones(1), budget=0)
    with pytest.raises(TypeError, match="is not an op"):
        rooftune.tune(torch.add, torch.ones(1))


ENDLESS = """
import sys, torch, rooftune

@rooftune.op(space={name: range(10) for name in "abcdef"}, reference=lambda x: x)
def endless(x, *, config):
    return x.clone()

print(len(rooftune.tune(endless, torch.ones(4), budget=float(sys.argv[1])).trials))
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_search_of_a_million_configs_is_stopped_and_resumes(tmp_path, home, how):
    """The script has no __main__ guard."""
    (tmp_path / "endless.py").write_text(ENDLESS)
    process = psutil.Popen([sys.executable, tmp_path / "endless.py", "600"], stderr=subprocess.DEVNULL)

    def finished():
        return [
            json.loads(line)["config"] for path in home.glob("trials/*/*") for line in path.read_text().split("\n")[1:]
        ]

    while len(finished()) < 8:
        assert process.poll() is None
        time.sleep(0.1)
    workers = process.children()
    process.send_signal(how)
    process.wait()
    for worker in workers:
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    before = finished()
    done = python(tmp_path / "endless.py", 8)
    assert done.returncode == 0, done.stderr
    assert finished()[: len(before)] == before
    repeated = [config for config in finished()[len(before) :] if config in before]
    assert len(repeated) <= 4  # the default and the best three, which must be right on this call's data too
    assert int(done.stdout) == len(finished()) - len(repeated) > len(before)


def test_compilers_run_side_by_side_and_may_crash_or_hang():
    compilers = Compilers()
    jobs = {
        "fine": os.getpid,
        "refused": lambda: 1 / 0,
        "crashes": lambda: os._exit(9),
        "hangs": lambda: time.sleep(99),
    }
    for key, job in jobs.items():
        with pytest.raises(Pending):
            compilers(key, job)
    assert len(compilers.children) == 4
    while compilers.children:
        compilers.collect(limit=2)
        time.sleep(0.01)
    assert compilers("fine", None) != os.getpid()
    for key, reason in (("refused", "ZeroDivisionError"), ("crashes", "crashed"), ("hangs", "did not finish")):
        with pytest.raises(CompilerError, match=reason):
            compilers(key, None)


def test_a_notebooks_kernel_reaches_the_worker_with_its_source(tmp_path):
    pytest.importorskip("triton")
    cell = (ROOT / "examples" / "vector_add.py").read_text().replace("BLOCK: tl.constexpr", "BLOCK: constexpr")
    cell = cell.replace("import rooftune\n", "import rooftune\nfrom triton.language import constexpr\n")
    run_script(
        tmp_path,
        f"""
        import linecache, pathlib, torch, rooftune
        from rooftune.search import transport

        cell = {cell!r}
        linecache.cache["<cell 1>"] = (len(cell), None, cell.splitlines(keepends=True), "<cell 1>")
        exec(compile(cell, "<cell 1>", "exec"))
        transport.send(add, {{"": rooftune.Call(torch.ones(300), torch.ones(300))}}, pathlib.Path("parcel"))
        """,
    )
    printed = run_script(
        tmp_path,
        """
        import pathlib, time
        from rooftune.core import toolchain
        from rooftune.core.gpu import H100
        from rooftune.search import compiling, transport

        op, calls = transport.receive(pathlib.Path("parcel"))
        call = calls[""]
        compilers = compiling.Compilers()
        with toolchain.record_launches(compile_for=H100) as launches, compilers.in_use():
            try:
                call.to(op)
            except compiling.Pending:
                while compilers.children:
                    compilers.collect(limit=100)
                    time.sleep(0.01)
                call.to(op)
        print(*(f"{launch.compiled.name} {launch.programs}" for launch in launches), len(compilers.finished))
        """,
    )
    assert printed == "add_kernel 3 1\n"


def test_the_guides_example():
    pytest.importorskip("triton")
    done = python(ROOT / "examples" / "softmax.py", "6")
    assert done.returncode == 0, done.stderr
    assert "registers" in done.stdout
    assert ("from: tuned" in done.stdout) == torch.cuda.is_available()


@pytest.mark.gpu
def test_a_triton_kernel_that_faults_or_hangs_the_gpu(tmp_path):
    printed = run_script(
        tmp_path,
        """
        import torch, triton, triton.language as tl, rooftune

        @triton.jit
        def kernel(x, out, WAY: tl.constexpr):
            i = tl.arange(0, 128)
            tl.static_assert(WAY != "refused", "no thanks")
            if WAY == "hangs":
                while tl.load(x, volatile=True) > 0:
                    pass
            tl.store(out + i + (1 << 50) * (WAY == "faults"), tl.load(x + i), i < (64 if WAY == "half" else 128))

        @rooftune.op(space={"WAY": ["right", "half", "refused", "faults", "hangs"]}, reference=lambda x: x)
        def copy(x, *, config):
            out = torch.empty_like(x)
            kernel[(1,)](x, out, **config)
            return out

        x = torch.ones(128, device="cuda")
        for trial in rooftune.tune(copy, x, budget=60).trials:
            print(trial.config["WAY"], trial.fault)
        assert copy(x).sum() == 128
        """,
    )
    faults = dict(line.split(" ", 1) for line in printed.splitlines())
    reasons = {
        "right": "None",
        "half": "unwritten",
        "refused": "no thanks",
        "faults": "CUDA",
        "hangs": "did not finish",
    }
    assert all(reason in faults[way] for way, reason in reasons.items()), faults


@pytest.mark.gpu
def test_cuda_c_through_cupy():
    cupy = pytest.importorskip("cupy")
    source = """extern "C" __global__ void twice(const float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) y[i] = FACTOR * x[i]; }"""

    @rooftune.op(space={"threads": [32, 256], "factor": [2, 3]}, reference=lambda x: 2 * x)
    def twice(x, *, config):
        y = cupy.empty_like(x)
        kernel = cupy.RawKernel(textwrap.dedent(source), "twice", options=(f"-DFACTOR={config['factor']}",))
        kernel((-(-x.size // config["threads"]),), (config["threads"],), (x, y, cupy.int32(x.size)))
        return y

    tuned = rooftune.tune(twice, cupy.random.rand(1 << 22, dtype=cupy.float32), budget=40)
    assert tuned.config["factor"] == 2
    assert sorted(trial.config["factor"] for trial in tuned.trials if trial.fault) == [3, 3]


@pytest.mark.gpu
def test_built_in_ops_and_a_plan_on_its_own_points(device):
    a, x = torch.randn(512, 512, dtype=torch.float16), torch.randn(50_000)
    plan, data = nufft.Plan(1, (64, 64), eps=1e-4), torch.randn(50_000, dtype=torch.complex64)
    plan.setpts(x, x.flip(0))
    for target, arguments in ((rooftune.matmul, (a, a)), (plan, (data,))):
        tuned = rooftune.tune(target, *arguments, budget=6)
        assert not [trial for trial in tuned.trials if trial.fault]
        explained = rooftune.explain(target, *arguments)
        assert (explained.source, explained.config) == ("tuned", tuned.config)
        assert explained.kernels
        assert explained.bound in ("memory", "arithmetic", "launch")
    assert plan.config == tuned.config


def test_threads_inside_tuning_take_turns():
    ops = [rooftune.op(space={"n": [1]}, reference=abs, name=x)(lambda x, *, config: abs(x)) for x in "ab"]

    async def both():
        return await asyncio.gather(*(asyncio.to_thread(op, torch.ones(3)) for op in ops))

    with rooftune.tuning(600):
        asyncio.run(both())
    assert [op.choose(rooftune.Call(torch.ones(3))).source for op in ops] == ["tuned"] * 2
