"""`matmul` under autograd, autocast and `torch.compile`. The plain eager call never comes here.

The compiler needs a `torch.library` operator. That takes longer than a small product, so eager calls go around it.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from rooftune.core.arrays import is_traced, refuse_tangents
from rooftune.core.literals import literal
from rooftune.core.op import registry
from rooftune.gemm import gradients
from rooftune.gemm.activations import BUILT_IN, find

Tensor = torch.Tensor

_library = torch.library.Library("rooftune", "FRAGMENT")
_library.define(
    "matmul(Tensor a, Tensor b, Tensor? bias, ScalarType? out_dtype, str? activation, Scalar alpha, str? precision,"
    " str? config) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)


def uncast(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    with torch._C._DisableAutocast():
        return registry["gemm"].function(a, b, **options)


def _run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out_dtype: Any,
    activation: Any,
    alpha: float,
    precision: Any,
    config: Any,
) -> Tensor:
    matmul = uncast if torch._C._is_any_autocast_enabled() else registry["gemm"].function
    config = config and ast.literal_eval(config)
    return matmul(
        a, b, out_dtype=out_dtype, bias=bias, activation=activation, alpha=alpha, precision=precision, config=config
    )


@torch.library.register_fake("rooftune::matmul")
def _fake(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: Any, *rest: Any) -> Tensor:
    return a.new_empty(torch.matmul(a, b).shape, dtype=out_dtype or a.dtype)


def _operands_gradients(ctx: Any, gradient: Tensor, a: Tensor, b: Tensor, multiply: Callable) -> list[Tensor | None]:
    """In a way that autograd and the compiler can follow."""
    _, alpha, precision = ctx.facts
    # The gradient of a wider result may be beyond float16's range.
    working = torch.float32 if a.dtype == torch.float16 and gradient.dtype != a.dtype else a.dtype
    return [
        found and found.finish(multiply(found.x, found.y, None, None, None, alpha, precision, None))
        for found in gradients.factors(gradient.to(working), a.to(working), b.to(working), ctx.needs_input_grad)
    ]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, call: tuple) -> Tensor:
        """`call` holds the activation, alpha and the precision, a function that gives the result, and its arguments."""
        ctx.facts, function, arguments = call
        ctx.save_for_backward(a, b, bias)
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        (gradient,), (a, b, bias), (activation, alpha, precision) = incoming, ctx.saved_tensors, ctx.facts
        traced, wanted = is_traced(gradient), ctx.needs_input_grad
        multiply = torch.ops.rooftune.matmul if traced else _run
        if found := find(activation):
            before = multiply(a, b, bias, gradient.dtype, None, alpha, precision, None)
            (gradient,) = torch.func.vjp(found.in_pytorch, before)[1](gradient)
        for_bias = gradient.sum_to_size(bias.shape).to(bias.dtype) if wanted[2] else None
        followed = traced or torch.is_grad_enabled() or forward_ad._current_level >= 0
        both = None if followed else gradients.directly(gradient, a, b, wanted, float(alpha), precision)
        return *(both or _operands_gradients(ctx, gradient, a, b, multiply)), for_bias, None


_apply = super(torch.autograd.Function, _Product).apply


def differentiable(a: Tensor, b: Tensor, bias: Tensor | None, call: tuple) -> Tensor:
    """`Function.apply` takes as long as a launch to look for `torch.func`, so that is done here."""
    return (_Product.apply if torch._C._are_functorch_transforms_active() else _apply)(a, b, bias, call)


@functools.cache
def _only_a_backend_is_left(bits: int) -> bool:
    keys = torch._C.DispatchKeySet.from_raw_repr(bits) & torch._C._after_autograd_keyset
    return keys.highestPriorityTypeId() in (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def _below_autograd(keys: Any, *arguments: Any) -> Tensor:
    """Where only the device's kernel is left, as in a compiled function, a second trip through C++ is spared."""
    if _only_a_backend_is_left(keys.raw_repr()):
        return _run(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.rooftune.matmul.default.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _under_autograd(keys: Any, *arguments: Any) -> Tensor:
    a, b, bias, _, activation, alpha, precision, _ = arguments
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)):
        return differentiable(a, b, bias, ((activation, alpha, precision), _below_autograd, (keys, *arguments)))
    return _below_autograd(keys, *arguments)


torch.library.impl("rooftune::matmul", ["cpu", "cuda"], _run)
_library.impl("matmul", _under_autograd, "Autograd", with_keyset=True)


def _name(activation: Any) -> str | None:
    found = find(activation)
    return found and found.name


# What `torch.compiler.disable` does, but it takes the second to import the compiler only when it is called.
_name_outside_graph = torch._disable_dynamo(_name)


def _divide(activation: Any, tracked: bool) -> tuple[str | None, Callable[[Tensor], Tensor] | None]:
    """The activation by name, for the kernel to fuse, or as a function of the product."""
    if isinstance(activation, tuple) and len(activation) == 2 and torch.compiler.is_compiling():
        return None, activation[1]  # the compiler cannot look into a Triton function, even for its name
    look_up = _name_outside_graph if torch.compiler.is_compiling() else _name
    name = activation if isinstance(activation, str | None) else look_up(activation)
    # The gradient needs the values before the activation. Keeping them costs less than a second product.
    return (None, BUILT_IN[name]) if tracked and name is not None and name in BUILT_IN else (name, None)


def refuse_tensor_factors(alpha: Any, beta: Any) -> None:
    """Reading one would wait for the GPU, and lose its gradient."""
    if isinstance(alpha, Tensor) or isinstance(beta, Tensor):
        raise TypeError("alpha and beta must be Python numbers; to scale by a tensor, multiply the result")


def through_library(
    a: Tensor,
    b: Tensor,
    out: Tensor | None,
    out_dtype: Any,
    bias: Tensor | None,
    activation: Any,
    alpha: float,
    beta: float,
    precision: Any,
    config: Any,
) -> Tensor:
    """The call under autocast, autograd or `torch.compile`."""
    refuse_tensor_factors(alpha, beta)
    tensors = [x for x in (a, b, bias, out) if x is not None]
    if not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError("under torch.compile, rooftune.matmul takes PyTorch tensors only")
    refuse_tangents("rooftune.matmul", tensors)
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if out is not None and tracked:
        raise RuntimeError("rooftune.matmul with out= is not differentiable: leave out= out, or use torch.no_grad()")
    if out is None and torch.is_autocast_enabled(a.device.type):
        low = torch.get_autocast_dtype(a.device.type)
        a, b = (x.to(low) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (a, b))
    if beta != 0:
        if out is None:
            raise ValueError("beta scales the existing out, and needs one")
        bias = beta * out.to(torch.promote_types(out.dtype, torch.float32)) + (0 if bias is None else bias)
    fused, apart = _divide(activation, tracked)
    if is_traced(a) or (tracked and fused):
        text = literal(config) if config else None
        result = torch.ops.rooftune.matmul(a, b, bias, out_dtype, fused, alpha * 1.0, precision, text)
    else:
        options = {"out_dtype": out_dtype, "alpha": alpha, "precision": precision, "config": config}
        result = uncast(a, b, bias=bias, activation=fused, **options)
    result = apart(result) if apart else result
    if out is not None and (out.shape != result.shape or out.dtype != result.dtype):
        raise ValueError("out must have the result's shape and type")
    return result if out is None else out.copy_(result)
