"""`rooftune.matmul`, and its declaration as an op."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from rooftune.core.arrays import refuse_gradients, through_torch
from rooftune.core.cache import PlanCache
from rooftune.core.declaration import Call
from rooftune.core.op import Op
from rooftune.core.views import extent_bytes, guard, mark_changed
from rooftune.gemm import cases, space
from rooftune.gemm.problem import Problem, describe

Tensor = torch.Tensor
Plan = Callable[[Tensor, Tensor, Tensor | None, int, int], Tensor]
"""Takes a, b, out, and the addresses of a and b."""

_plans = PlanCache(1024)


def matmul(a: Any, b: Any, *, out: Any = None, config: Mapping[str, Any] | None = None) -> Any:
    """The matrix product of `a` and `b`, with the shapes and broadcasting of `torch.matmul`.

    Half precision accumulates in float32. The result is the same kind of array as `a`, or `out` if given.
    """
    try:
        at_a, at_b = a.data_ptr(), b.data_ptr()
        key = (a.shape, b.shape, at_a & 15, at_b & 15, out is None or out.data_ptr() & 15 == 0, config and repr(config))
    except AttributeError:
        key = None
    if key is None:
        return through_torch(lambda **named: matmul(**named, config=config), {"a": a, "b": b, "out": out})
    for a_fits, b_fits, out_fits, plan in _plans.get(key, ()):
        if a_fits(a) and b_fits(b) and out_fits(out):
            return plan(a, b, out, at_a, at_b)
    plan = _make_plan(a, b, out, config)
    _plans.add(key, guard(a), guard(b), guard(out), plan)
    return plan(a, b, out, at_a, at_b)


def _make_plan(a: Tensor, b: Tensor, out: Tensor | None, config: Mapping[str, Any] | None) -> Plan:
    problem = describe(a, b, out=out)

    def by_way_of_plain_tensors(a: Tensor, b: Tensor, out: Tensor | None, *addresses: int) -> Tensor:
        refuse_gradients("rooftune.matmul", a, b, out)
        result = matmul(a.detach().resolve_neg(), b.detach().resolve_neg(), config=config)
        return result if out is None else out.copy_(result)

    if any(x.is_neg() for x in (a, b, out) if x is not None):
        return by_way_of_plain_tensors
    chosen = OP.choose(Call(a.detach(), b.detach(), out=None if out is None else out.detach()), config).config
    tracked = any(x.requires_grad for x in (a, b, out) if x is not None)
    if problem.gpu is None:

        def on_cpu(a: Tensor, b: Tensor, out: Tensor | None, *addresses: int) -> Tensor:
            refuse_gradients("rooftune.matmul", a, b, out)
            return torch.matmul(a, b) if out is None else out.copy_(torch.matmul(a, b))

        return on_cpu

    if chosen["method"] == "hopper":
        from rooftune.gemm.hopper import hopper_launch as make_launch
    else:
        from rooftune.gemm.portable import portable_launch as make_launch
    launch = make_launch(problem, problem.gpu, chosen)
    shape, dtype, device, swapped = problem.shape, problem.dtype, a.device, problem.swapped
    strides = torch.empty(shape, device="meta").stride()
    a_bytes, b_bytes, out_bytes = (0 if x is None else extent_bytes(x) for x in (a, b, out))

    def run(a: Tensor, b: Tensor, out: Tensor | None, at_a: int, at_b: int) -> Tensor:
        if tracked:
            refuse_gradients("rooftune.matmul", a, b, out)
        if out is None:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            at_out = out.data_ptr()
        else:
            at_out = out.data_ptr()
            if -a_bytes < at_a - at_out < out_bytes or -b_bytes < at_b - at_out < out_bytes:
                return by_way_of_plain_tensors(a, b, out)
            mark_changed((out,))
        if swapped:
            at_a, at_b = at_b, at_a
        launch(at_a, at_b, at_out)
        return out

    return run


OP = Op(
    matmul,
    name="gemm",
    problem=describe,
    key=Problem.key,
    space=space.SPACE,
    constraints=space.CONSTRAINTS,
    default=space.default,
    reference=lambda a, b, out=None: a @ b,
    tolerance=Problem.tolerance,
    mutates=("out",),
    peers={"cuBLAS": lambda a, b, out=None: torch.matmul(a, b, out=out)},
    cost=Problem.cost,
    cases={name: cases.sized(name) for name in cases.BENCHMARKS},
    checks={name: cases.sized(name) for name in cases.CHECKS},
    sized=cases.sized,
    folder=Path(__file__).parent,
)
