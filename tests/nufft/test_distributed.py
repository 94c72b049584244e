"""Three ranks on gloo, started by torchrun. With a GPU they share it, and run rooftune's kernels."""

import textwrap

import pytest
import torch
from support import python

from rooftune.nufft import distributed

PROGRAM = """
import pathlib, torch, torch.distributed as dist
from rooftune import nufft
from rooftune.nufft import distributed

dist.init_process_group("gloo")
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
rank, checked = dist.get_rank(), 0
mine = [slice(0, 30), slice(30, 30), slice(30, 50)][rank]  # one rank has no points
x, y, weights = 6 * torch.rand(3, 50)
s, t = 5 * torch.randn(2, 7)
strengths = torch.randn(2, 50, dtype=torch.complex128)


def same(ours, whole):
    global checked
    torch.testing.assert_close(ours, whole, rtol=1e-7, atol=1e-7)
    checked += 1


def leaf(tensor):
    return tensor.clone().requires_grad_()


for kind in (1, 2, 3):
    found = []
    for make, share in ((distributed.Plan, mine), (nufft.Plan, slice(None))):
        plan = make(kind, 2 if kind == 3 else (6, 8), eps=1e-11, dtype="complex128")
        own_x, own_s, values = leaf(x[share]), leaf(s), leaf(strengths[:, share])
        plan.setpts(own_x, y[share], None, *[own_s, t] * (kind == 3))
        gather, scatter = (plan.execute_adjoint, plan.execute) if kind == 2 else (plan.execute, plan.execute_adjoint)
        modes = gather(values)
        fields = scatter(modes.sin() / 100 if kind == 3 else modes / 100)
        # The whole loss has each rank's own terms, and the shared term once.
        (fields.abs().square().sum() + modes.real.sum()).backward()
        local, shared = [fields, values.grad, own_x.grad], [modes, *[own_s.grad] * (kind == 3)]
        with torch.no_grad():
            out = torch.empty(2, *modes.shape, dtype=modes.dtype).movedim(0, -1)[..., 0]
            shared += [gather(values), gather(values, out), gather(values.real, real=True)]
            if kind != 3:
                shared.append(plan.normal(weights[share])(modes))
                local.append(plan.density_weights(3))
        found.append((local, shared))
    for ours, whole in zip(*(local for local, _ in found)):
        same(ours, whole[..., mine])
    for ours, whole in zip(*(shared for _, shared in found)):
        same(ours, whole)
plan = distributed.Plan(1, 8, 2, eps=1e-11, dtype="complex128")
plan.setpts(x[mine])
whole = nufft.nufft1d1(x, strengths, 8, eps=1e-11)
same(plan.execute(strengths[:, mine].flatten()), whole)
same(plan.execute(strengths[0, mine]), whole[0])
pathlib.Path(f"rank{rank}").write_text(str(checked))
dist.destroy_process_group()
"""


def test_the_ranks_together_give_what_one_plan_gives(tmp_path):
    if not torch.cuda.is_available():
        pytest.importorskip("finufft")
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"
    done = python(*launcher, "program.py", cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(3)] == ["28"] * 3


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        distributed.Plan(1, 8)
