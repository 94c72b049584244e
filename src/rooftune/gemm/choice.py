"""From a call to its config, and to a launch that takes bare addresses."""

from typing import Any

import torch

from rooftune.core.declaration import Call
from rooftune.core.op import registry
from rooftune.core.shortcut import Bare
from rooftune.core.space import Config
from rooftune.gemm import trial
from rooftune.gemm.problem import Problem, describe

Tensor = torch.Tensor


def choose(a: Tensor, b: Tensor, config: Any, **named: Any) -> tuple[Problem, Config]:
    op, problem = registry["gemm"], describe(a, b, **named)
    call = Call(
        a.detach(), b.detach(), **{name: x.detach() if isinstance(x, Tensor) else x for name, x in named.items()}
    )
    chosen = op.choose(call, config).config
    if not trial.is_trusted(problem, chosen, op.function):
        chosen = op.choose(call, {"method": "portable"}).config
    return problem, chosen


def bare(problem: Problem, config: Config, out: Tensor | None) -> Bare:
    """The launch takes the addresses of the result, a, b and the bias, then alpha and beta."""
    from rooftune.gemm.plan import product

    assert problem.gpu is not None
    launch = product(problem, problem.gpu, config)
    result = torch.empty(problem.shape, dtype=problem.out_dtype, device="meta") if out is None else out
    return Bare((lambda c, a, b, *rest: launch(c, b, a, *rest)) if problem.swapped else launch, result)
