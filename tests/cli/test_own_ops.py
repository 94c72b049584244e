"""The commands on ops as their authors first write them."""

import pytest
import torch
from support import python

from rooftune.core import store

HEAD = "import functools, sys, time, torch, triton, triton.language as tl, rooftune\n"
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is how a machine without a GPU checks")


@pytest.fixture
def ops(tmp_path):
    def write(body="return x * 2", before="", cases="{'a': lambda: torch.ones(10, device='cpu')}", more=""):
        declaration = f"space={{'n': [1, 2]}}, reference=lambda x: x * 2, cases={cases}, {more}"
        text = f"{HEAD}{before}\n@rooftune.op({declaration})\ndef twice(x, *, config):\n    {body}\n"
        (tmp_path / "ops.py").write_text(text)
        return tmp_path / "ops.py"

    return write


SIZES = "{str(n): lambda n=n: torch.ones(n, device='cpu') for n in (14, 15, 16)}"


def test_a_winner_is_right_for_every_case_in_its_bucket(command, ops):
    body = "time.sleep(0.002 * (2 - config['n'])); return x * 2 + len(x) % config['n']"
    status, out, _ = command("tune", ops(body, cases=SIZES), "-k", "16", "--budget", 600)
    assert (status, "config={'n': 1}" in out, "in the case 15, the output is off" in out) == (0, True, True)


def test_an_op_with_a_memoised_helper_is_tuned(command, ops):
    file = ops("return x * factor(2)", "@functools.cache\ndef factor(n): return n and factor(n - 1) + 1")
    assert command("tune", file, "--budget", 600)[0] == 0


def test_bench_goes_on_after_a_case_that_raises(command, ops):
    status, out, _ = command("bench", ops("return x.view(-1, 2).flatten() * 2", cases=SIZES), "--seconds", 0)
    assert (status, out.count("WRONG"), "twice 16" in out, "invalid for input of size 15" in out) == (1, 1, True, True)


def test_explain_exits_with_1_for_a_wrong_result(command, ops):
    assert command("explain", ops("return x * 3"))[0] == 1


def test_a_peer_that_does_another_job_is_skipped(command, ops):
    _, out, _ = command("bench", ops(more="peers={'other': lambda x: x * 2.4}"), "--seconds", 0)
    assert "other skipped" in out


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ({"before": "sys.exit()"}, "SystemExit"),
        ({"more": "cost=lambda x: x.nbyte"}, "the cost of twice raised AttributeError"),
        ({"more": "constraints={'fits': lambda config, x, y: True}"}, "the constraint 'fits' raised TypeError"),
        ({"more": "tolerance=(1e-3, 1e-3)"}, "tolerance is one number"),
        ({"more": "clock='Wall'"}, "clock is"),
        ({"cases": "{'a': lambda: torch.load('no/gpu-data.pt')}"}, "FileNotFoundError"),
    ],
)
def test_a_mistake_in_the_declaration_is_named(command, ops, declaration, cause):
    status, _, err = command("bench", ops(**declaration), "--seconds", 0)
    assert (status, cause in err) == (2, True)


def test_slips_on_the_command_line_are_refused(command, ops):
    file = ops()
    text = file.read_text()
    assert command("check", "stream.copy", "--json", file)[0] == 2
    assert file.read_text() == text
    status, _, err = command("check", file, "-k", "a", "-k", "bgi")
    assert (status, "no case matches bgi" in err) == (2, True)


@without_gpu
@pytest.mark.parametrize(("body", "status"), [("return twice_cuda(x)", 1), ("assert x.is_cuda", 0), ("x.cuda()", 0)])
def test_only_an_op_that_asks_for_a_gpu_is_skipped(command, ops, body, status):
    found, out, _ = command("check", ops(body))
    assert (found, "skipped" in out) == (status, not status)


KERNEL = """
@triton.jit
def kernel(x, out):
    tl.store(out + tl.arange(0, 8), 2 * tl.load(x + tl.arange(0, 8)))
"""


@without_gpu
def test_the_limits_of_the_interpreter_and_of_compiling_alone_are_no_faults(ops):
    cases = "{str(t): lambda t=t: torch.ones(8, dtype=t) for t in (torch.bfloat16, torch.float32)}"
    body = "out = torch.zeros_like(x); kernel[(1,)](x, out); return out * (2 / out[0].item() if x.itemsize == 4 else 1)"
    done = python("-m", "rooftune", "check", ops(body, KERNEL, cases), "--configs", 1)
    assert (done.returncode, done.stdout.count("interpreted"), "lacks bfloat16" in done.stdout) == (0, 1, True)


@without_gpu
def test_a_slip_after_a_launch_is_a_fault_though_the_interpreter_cannot_check_the_kernel(ops):
    file = ops("kernel[(1,)](x, x + 0); return otu", KERNEL, "{'a': lambda: torch.ones(8).bfloat16()}")
    done = python("-m", "rooftune", "check", file, "--configs", 1)
    assert (done.returncode, "NameError" in done.stdout) == (1, True)


def test_a_file_of_ops_stands_for_its_own_entries_only(command, ops):
    store.save(other := store.Entry("twice", "float32[4]", "CPU", {"m": 3}, source="another project's"))
    command("tune", ops(), "--budget", 600)
    status, out, _ = command("configs", "clear", ops())
    assert (status, "1 removed" in out, "1 tuned for other source" in out) == (0, True, True)
    assert store.read(store.user_file()) == [other]
