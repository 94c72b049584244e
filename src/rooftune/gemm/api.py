"""`rooftune.matmul`, and its declaration as an op."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd import forward_ad

from rooftune.core import trust
from rooftune.core.arrays import refuse_tangents, refuse_transforms, through_torch
from rooftune.core.cache import PlanCache
from rooftune.core.gpu import gpu_of
from rooftune.core.op import Op
from rooftune.core.shortcut import Bare, on_cupy
from rooftune.core.views import extent_bytes, guard, is_lazy, mark_changed, materialised
from rooftune.gemm import cases, reference, rule, space
from rooftune.gemm.choice import bare, choose
from rooftune.gemm.library import differentiable, refuse_tensor_factors, through_library, uncast
from rooftune.gemm.problem import Problem, describe, tf32_is_on

Tensor = torch.Tensor
Plan = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float, float, int, int], Tensor]
"""Takes a, b, out, the bias, alpha, beta, and the addresses of a and b."""

_plans = PlanCache(1024)
_is_compiling = torch.compiler.is_compiling


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: torch.dtype | None = None,
    bias: Any = None,
    activation: Any = None,
    alpha: float = 1,
    beta: float = 0,
    precision: str | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """`activation(alpha * a @ b + bias + beta * out)`, with the shapes and broadcasting of `torch.matmul`.

    Half precision accumulates in float32. float32 runs on the tensor cores and is as accurate as plain float32,
    unless `precision` is "ieee" or "tf32". The result is the same kind of array as `a`, or `out` if given.
    """
    if _is_compiling():
        return through_library(a, b, out, out_dtype, bias, activation, alpha, beta, precision, config)
    if forward_ad._current_level >= 0:
        refuse_tangents("rooftune.matmul", [x for x in (a, b, out, bias) if isinstance(x, Tensor)])
    try:
        at_a, at_b = a.data_ptr(), b.data_ptr()
        aligned = at_a & 15, at_b & 15, out is None or out.data_ptr() & 15 == 0, bias is None or bias.data_ptr() >= 0
        tf32 = a.dtype == torch.float32 and tf32_is_on()
        key = (
            a.shape,
            b.shape,
            aligned,
            out_dtype,
            activation,
            alpha != 1,
            beta != 0,
            precision,
            tf32,
            config is None or repr(config),
        )
    except AttributeError:
        key = None
    except RuntimeError as error:
        raise TypeError("rooftune.matmul takes plain dense tensors: not sparse ones, nor torch.func's") from error
    for a_fits, b_fits, out_fits, bias_fits, plan in _plans.get(key, ()) if key else ():
        if a_fits(a) and b_fits(b) and out_fits(out) and bias_fits(bias):
            return plan(a, b, out, bias, alpha, beta, at_a, at_b)
    refuse_tensor_factors(alpha, beta)
    refuse_transforms("rooftune.matmul")
    if key is None and config is None:
        facts = out_dtype, activation, precision, alpha != 1, beta != 0, tf32_is_on()
        if (result := on_cupy(_bare_call, facts, (out, a, b, bias), float(alpha), float(beta))) is not None:
            return result
    options = {"out_dtype": out_dtype, "activation": activation, "precision": precision}
    if key is None:
        arrays = {"a": a, "b": b, "out": out} | ({} if bias is None else {"bias": bias})
        function = matmul if isinstance(a, Tensor) else uncast  # autocast is for PyTorch's own arrays
        return through_torch(functools.partial(function, alpha=alpha, beta=beta, config=config, **options), arrays)
    plan = _make_plan(a, b, out, bias, alpha, beta, options, config)
    if not trust.is_postponed(gpu_of(a.device)):
        _plans.add(key, guard(a), guard(b), guard(out), guard(bias), plan)
    return plan(a, b, out, bias, alpha, beta, at_a, at_b)


def _make_plan(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    options: dict[str, Any],
    config: Any,
) -> Plan:
    """The guards tell autocast, gradients and lazy tensors apart, so each has a plan of its own."""
    tensors = [x for x in (a, b, out, bias) if x is not None]

    def as_operator(
        a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None, alpha: float, beta: float, *_: int
    ) -> Tensor:
        return through_library(
            a, b, out, options["out_dtype"], bias, options["activation"], alpha, beta, options["precision"], config
        )

    def on_copies(
        a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None, alpha: float, beta: float, *_: int
    ) -> Tensor:
        """For lazy tensors, and for an output that overlaps an input."""
        a, b, bias = materialised(a), materialised(b), bias if bias is None else materialised(bias)
        target = out if out is None else out.clone()
        result = matmul(a, b, out=target, bias=bias, alpha=alpha, beta=beta, **options, config=config)
        return result if out is None else out.copy_(result)

    if out is None and a.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(a.device.type):
        return as_operator
    if any(is_lazy(x) for x in tensors):
        return on_copies
    problem, chosen = choose(a, b, config, out=out, bias=bias, alpha=float(alpha), beta=float(beta), **options)
    direct = _on_cpu(problem, options) if problem.gpu is None else _on_gpu(problem, chosen, a, b, out, bias, on_copies)
    if not any(x.requires_grad for x in tensors):
        return direct
    plain, precision = out is None and options["activation"] is None, options["precision"]

    def tracked(
        a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None, alpha: float, beta: float, at_a: int, at_b: int
    ) -> Tensor:
        if plain and torch.is_grad_enabled():
            arguments = a, b, out, bias, alpha, 0, at_a, at_b
            return differentiable(a, b, bias, ((None, alpha, precision), direct, arguments))
        return (as_operator if torch.is_grad_enabled() else direct)(a, b, out, bias, alpha, beta, at_a, at_b)

    return tracked


def _bare_call(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor | None, *facts: Any) -> Bare:
    out_dtype, activation, precision, scaled, accumulating, _ = facts
    options = {"out_dtype": out_dtype, "activation": activation, "precision": precision}
    factors = {"alpha": 0.5 if scaled else 1.0, "beta": float(accumulating)}
    return bare(*choose(a, b, None, out=out, bias=bias, **factors, **options), out)


def _on_cpu(problem: Problem, options: dict[str, Any]) -> Plan:
    def run(
        a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None, alpha: float, beta: float, *_: int
    ) -> Tensor:
        named = {"out": out, "bias": bias, "alpha": float(alpha), "beta": float(beta)}
        with torch._C._DisableAutocast():
            result = reference.on_cpu(a, b, problem.out_dtype, activation=options["activation"], **named)
        return result.contiguous() if out is None else out.copy_(result)

    return run


def _on_gpu(
    problem: Problem, config: Any, a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None, on_copies: Plan
) -> Plan:
    launch, result, _ = bare(problem, config, out)
    shape, strides, dtype, device = problem.shape, result.stride(), problem.out_dtype, a.device
    a_bytes, b_bytes, out_bytes, bias_bytes = (0 if x is None else extent_bytes(x) for x in (a, b, out, bias))

    def run(
        a: Tensor, b: Tensor, out: Tensor | None, bias: Tensor | None, alpha: float, beta: float, at_a: int, at_b: int
    ) -> Tensor:
        at_bias = 0 if bias is None else bias.data_ptr()
        if out is None:
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            at_out = out.data_ptr()
        else:
            at_out = out.data_ptr()
            if (
                -a_bytes < at_a - at_out < out_bytes
                or -b_bytes < at_b - at_out < out_bytes
                or -bias_bytes < at_bias - at_out < out_bytes
            ):
                return on_copies(a, b, out, bias, alpha, beta, at_a, at_b)
            mark_changed((out,))
        launch(at_out, at_a, at_b, at_bias, float(alpha), float(beta))
        return out

    return run


OP = Op(
    matmul,
    name="gemm",
    problem=describe,
    key=Problem.key,
    space=space.SPACE,
    constraints=space.CONSTRAINTS,
    default=rule.default,
    reference=reference.expected,
    tolerance=Problem.tolerance,
    mutates=("out",),
    peers=reference.PEERS,
    cost=Problem.cost,
    cases={name: cases.sized(name) for name in cases.BENCHMARKS},
    checks={name: cases.sized(name) for name in cases.CHECKS},
    sized=cases.sized,
    drawn=cases.drawn,
    folder=Path(__file__).parent,
)
