"""cuFINUFFT's one-call functions. What is costly to plan is cached; the points' memory is given back."""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from rooftune.core.arrays import in_dynamo, outside_graph, shape_and_dtype
from rooftune.nufft.plan import Plan

_describing = ContextVar("describing", default=False)
_COMPLEX_OF = {
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
    "float32": "complex64",
    "float64": "complex128",
}


class _OneCall(Plan):
    _one_call = True


def _call(
    nufft_type: int,
    points: tuple,
    data: Any,
    targets: tuple,
    n_modes: Any,
    out: Any,
    eps: float,
    isign: int,
    options: dict,
) -> Any:
    if in_dynamo() and not (isinstance(data, torch.Tensor) and isinstance(n_modes, int | tuple | list | None)):
        return outside_graph(_call, nufft_type, points, data, targets, n_modes, out, eps, isign, options)
    dim = len(points)
    shape, dtype = shape_and_dtype(data, "data")
    dtype = _COMPLEX_OF.get(dtype if isinstance(dtype, torch.dtype) else dtype.name, dtype)
    item = dim if nufft_type == 2 else 1
    sets = any(len(getattr(side[0], "shape", ())) == 2 for side in (points, targets) if side)
    if len(shape) < item + sets:
        raise TypeError(f"data must have {item + sets} dimensions, or more for a batch; got shape {shape}")
    if nufft_type != 1:
        n_modes = shape[-dim:] if nufft_type == 2 else dim
    elif n_modes is None:
        if out is None:
            raise ValueError("a type 1 transform needs n_modes or out")
        n_modes = shape_and_dtype(out, "out")[0][-dim:]
    elif dim > 1 and not getattr(n_modes, "ndim", hasattr(n_modes, "__len__")):
        n_modes = (n_modes,) * dim
    check, real = options.pop("check", True), options.pop("real", False)
    plan = _OneCall(nufft_type, n_modes, math.prod(shape[sets:-item]), eps, isign, dtype, **options)
    if plan.dim != dim:
        raise TypeError(f"n_modes must have {dim} axes; got {plan.n_modes}")
    plan.setpts(*points, *(None,) * (3 - dim), *targets, check=check)
    if not torch.compiler.is_compiling() and _describing.get():
        return plan.as_op_call(data)
    return plan.execute(data, out, real=real)


def _as_op_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What `rooftune.tune(nufft2d1, x, y, ...)` and its kin work on."""
    token = _describing.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _describing.reset(token)


def nufft1d1(
    x: Any, data: Any, n_modes: Any = None, out: Any = None, eps: float = 1e-6, isign: int = 1, **options: Any
) -> Any:
    """f[k] = Σ_j data[j] exp(±i k x[j]). Takes `Plan`'s options."""
    return _call(1, (x,), data, (), n_modes, out, eps, isign, options)


def nufft2d1(
    x: Any, y: Any, data: Any, n_modes: Any = None, out: Any = None, eps: float = 1e-6, isign: int = 1, **options: Any
) -> Any:
    """f[k, l] = Σ_j data[j] exp(±i (k x[j] + l y[j])). Takes `Plan`'s options."""
    return _call(1, (x, y), data, (), n_modes, out, eps, isign, options)


def nufft3d1(
    x: Any,
    y: Any,
    z: Any,
    data: Any,
    n_modes: Any = None,
    out: Any = None,
    eps: float = 1e-6,
    isign: int = 1,
    **options: Any,
) -> Any:
    """f[k, l, m] = Σ_j data[j] exp(±i (k x[j] + l y[j] + m z[j])). Takes `Plan`'s options."""
    return _call(1, (x, y, z), data, (), n_modes, out, eps, isign, options)


def nufft1d2(x: Any, data: Any, out: Any = None, eps: float = 1e-6, isign: int = -1, **options: Any) -> Any:
    """c[j] = Σ_k data[k] exp(±i k x[j]). Takes `Plan`'s options."""
    return _call(2, (x,), data, (), None, out, eps, isign, options)


def nufft2d2(x: Any, y: Any, data: Any, out: Any = None, eps: float = 1e-6, isign: int = -1, **options: Any) -> Any:
    """c[j] = Σ_kl data[k, l] exp(±i (k x[j] + l y[j])). Takes `Plan`'s options."""
    return _call(2, (x, y), data, (), None, out, eps, isign, options)


def nufft3d2(
    x: Any, y: Any, z: Any, data: Any, out: Any = None, eps: float = 1e-6, isign: int = -1, **options: Any
) -> Any:
    """c[j] = Σ_klm data[k, l, m] exp(±i (k x[j] + l y[j] + m z[j])). Takes `Plan`'s options."""
    return _call(2, (x, y, z), data, (), None, out, eps, isign, options)


def nufft1d3(x: Any, data: Any, s: Any, out: Any = None, eps: float = 1e-6, isign: int = 1, **options: Any) -> Any:
    """f[k] = Σ_j data[j] exp(±i s[k] x[j]). Takes `Plan`'s options."""
    return _call(3, (x,), data, (s,), None, out, eps, isign, options)


def nufft2d3(
    x: Any, y: Any, data: Any, s: Any, t: Any, out: Any = None, eps: float = 1e-6, isign: int = 1, **options: Any
) -> Any:
    """f[k] = Σ_j data[j] exp(±i (s[k] x[j] + t[k] y[j])). Takes `Plan`'s options."""
    return _call(3, (x, y), data, (s, t), None, out, eps, isign, options)


def nufft3d3(
    x: Any,
    y: Any,
    z: Any,
    data: Any,
    s: Any,
    t: Any,
    u: Any,
    out: Any = None,
    eps: float = 1e-6,
    isign: int = 1,
    **options: Any,
) -> Any:
    """f[k] = Σ_j data[j] exp(±i (s[k] x[j] + t[k] y[j] + u[k] z[j])). Takes `Plan`'s options."""
    return _call(3, (x, y, z), data, (s, t, u), None, out, eps, isign, options)


for _function in (nufft1d1, nufft1d2, nufft1d3, nufft2d1, nufft2d2, nufft2d3, nufft3d1, nufft3d2, nufft3d3):
    vars(_function)["as_op_call"] = functools.partial(_as_op_call, _function)
