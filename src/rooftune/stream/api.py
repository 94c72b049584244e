"""The public streaming functions, and their declarations as ops."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.autograd import forward_ad

from rooftune.core.arrays import (
    as_tensor,
    dtype_name,
    in_dynamo,
    outside_graph,
    refuse_gradients,
    refuse_tangents,
    refuse_transforms,
    same_device,
    same_dtype,
    through_torch,
)
from rooftune.core.cache import PlanCache
from rooftune.core.declaration import Call
from rooftune.core.op import Op
from rooftune.core.shortcut import Bare, on_cupy
from rooftune.core.space import Config
from rooftune.core.views import check_output, guard, is_lazy, materialised
from rooftune.stream import cases, reference, space
from rooftune.stream.plan import Plan, Tensor, bare_dot, bare_elementwise, dot_plan, elementwise_plan

Array = Any
Options = Mapping[str, Any] | None

_NAMES = {  # what each function calls the kernels' x, y and out
    "copy": ("a", "a", "out"),
    "mul": ("c", "c", "out"),
    "add": ("a", "b", "out"),
    "triad": ("b", "c", "out"),
    "nstream": ("b", "c", "a"),
    "dot": ("a", "b", "out"),
}
_plans = PlanCache(1024)


def copy(a: Array, *, out: Array = None, config: Options = None) -> Array:
    """A copy of `a`."""
    return _run("copy", a, a, 1.0, out, config)


def mul(c: Array, s: float, *, out: Array = None, config: Options = None) -> Array:
    """`s * c`."""
    return _run("mul", c, c, _factor(s), out, config)


def add(a: Array, b: Array, *, out: Array = None, config: Options = None) -> Array:
    """`a + b`."""
    return _run("add", a, b, 1.0, out, config)


def triad(b: Array, c: Array, s: float, *, out: Array = None, config: Options = None) -> Array:
    """`b + s * c`."""
    return _run("triad", b, c, _factor(s), out, config)


def nstream(a: Array, b: Array, c: Array, s: float, *, config: Options = None) -> Array:
    """`a += b + s * c`, in place. Returns `a`."""
    if a is None:
        raise TypeError("a must be an array; got None")
    return _run("nstream", b, c, _factor(s), a, config)


def dot(a: Array, b: Array, *, out: Array = None, config: Options = None) -> Array:
    """The sum of `a * b`, with the same bits on every run. Half-precision inputs give float32."""
    return _run("dot", a, b, 1.0, out, config)


def _factor(s: Any) -> float:
    if type(s) is not float and isinstance(s, Tensor):  # the first test is far quicker
        refuse_gradients("rooftune.stream", s)
        refuse_tangents("rooftune.stream", [s])
    return float(s)


def _run(kind: str, x: Array, y: Array, s: float, out: Array, config: Options) -> Array:
    if in_dynamo():
        return outside_graph(_run, kind, x, y, s, out, config)
    if forward_ad._current_level >= 0:
        refuse_tangents(f"rooftune.stream.{kind}", [z for z in (x, y, out) if isinstance(z, Tensor)])
    try:
        at_x, at_y, at_out = x.data_ptr(), y.data_ptr(), 0 if out is None else out.data_ptr()
        misaligned = (at_x | at_y | at_out) & 15 and (at_x & 15, at_y & 15, at_out & 15)
        key = (kind, x.shape, misaligned, config is None or repr(config))
    except AttributeError:
        key = None
    except RuntimeError as error:
        raise TypeError("rooftune.stream takes plain dense tensors: not sparse ones, nor torch.func's") from error
    if key is None:
        if config is None and (result := on_cupy(_bare, (kind, None), (out, x, y), s)) is not None:
            return result
        names = _NAMES[kind]
        return through_torch(
            lambda **named: _run(kind, named[names[0]], named[names[1]], s, named.get(names[2]), config),
            dict(zip(names, (x, y, out), strict=True)),
            written=names[2],
        )
    for x_fits, y_fits, out_fits, plan in _plans.get(key, ()):
        if x_fits(x) and y_fits(y) and out_fits(out):
            return plan(x, y, s, out, at_x, at_y, at_out)
    plan = _make_plan(kind, x, y, out, config)
    _plans.add(key, guard(x), guard(y), guard(out), plan)
    return plan(x, y, s, out, at_x, at_y, at_out)


def _checked(kind: str, x: Tensor, y: Tensor, out: Tensor | None) -> space.Problem:
    x_name, y_name, out_name = _NAMES[kind]
    inputs = {x_name: as_tensor(x, x_name), y_name: as_tensor(y, y_name)}
    same_device(inputs if out is None else inputs | {out_name: out})
    same_dtype(inputs, space.DTYPES)
    if x.shape != y.shape:
        raise ValueError(f"{x_name} has shape {tuple(x.shape)} and {y_name} has {tuple(y.shape)}; they must match")
    problem = space.Problem.of(kind, x)
    if out is not None:
        check_output(out, () if kind == "dot" else x.shape, out_name)
        if out.dtype != problem.result_dtype():
            raise TypeError(
                f"{out_name} is {dtype_name(out.dtype)}; the result is {dtype_name(problem.result_dtype())}"
            )
    return problem


def _config(kind: str, x: Tensor, y: Tensor, out: Tensor | None, config: Options) -> Config:
    operands = {"copy": (x,), "mul": (x, 1.0), "triad": (x, y, 0.4), "nstream": (out, x, y, 0.4)}.get(kind, (x, y))
    return OPS[kind].choose(Call(*operands, **({} if kind == "nstream" else {"out": out})), config).config


def _bare(x: Tensor, y: Tensor, out: Tensor | None, kind: str, config: Options) -> Bare:
    problem = _checked(kind, x, y, out)
    assert problem.gpu is not None
    make = bare_dot if kind == "dot" else bare_elementwise
    return make(problem, problem.gpu, _config(kind, x, y, out, config), x, y, out)


def _make_plan(kind: str, x: Tensor, y: Tensor, out: Tensor | None, config: Options) -> Plan:
    refuse_transforms(f"rooftune.stream.{kind}")
    problem = _checked(kind, x, y, out)
    flagged = any(tensor.requires_grad or is_lazy(tensor) for tensor in (x, y, out) if tensor is not None)

    def by_way_of_plain_tensors(x: Tensor, y: Tensor, s: float, out: Tensor | None, *addresses: int) -> Tensor:
        refuse_gradients(f"rooftune.stream.{kind}", x, y, out)
        target = None if out is None else materialised(out.detach())
        result = _run(kind, materialised(x.detach()), materialised(y.detach()), s, target, config)
        return result if out is None else out.copy_(result) if is_lazy(out) else out

    if flagged:
        return by_way_of_plain_tensors
    if problem.gpu is None:
        _config(kind, x, y, out, config)  # which refuses one that is not valid
        return lambda x, y, s, out, *addresses: reference.on_cpu(kind, x, y, s, out)
    return (dot_plan if kind == "dot" else elementwise_plan)(_bare(x, y, out, kind, config), x, y, out)


def _declare(function: Any) -> Op:
    kind = function.__name__
    return Op(
        function,
        name=f"stream.{kind}",
        problem=functools.partial(space.Problem.of, kind),
        key=space.Problem.key,
        space=space.DOT_SPACE if kind == "dot" else space.ELEMENTWISE_SPACE,
        default=space.default,
        reference=reference.REFERENCES[kind],
        tolerance=space.Problem.tolerance,
        mutates=(_NAMES[kind][2],),
        peers=reference.PEERS[kind],
        cost=space.Problem.cost,
        cases={name: cases.sized(kind, name) for name in cases.BENCHMARKS},
        checks={name: cases.sized(kind, name) for name in cases.CHECKS},
        sized=functools.partial(cases.sized, kind),
        drawn=cases.drawn,
        folder=Path(__file__).parent,
    )


OPS = {function.__name__: _declare(function) for function in (copy, mul, add, triad, nstream, dot)}
