"""`matmul` under autograd, autocast and `torch.compile`. The plain eager call never comes here.

The compiler needs a `torch.library` operator. That takes longer than a small product, so eager calls go around it.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from rooftune.core.arrays import in_dynamo, is_traced, outside_graph, refuse_tangents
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


def _operands_gradients(
    ctx: Any, gradient: Tensor, a: Tensor | None, b: Tensor | None, multiply: Callable
) -> list[Tensor | None]:
    """In a way that autograd and the compiler can follow."""
    (_, alpha, precision), working = ctx.facts, next((x.dtype for x in (a, b) if x is not None), gradient.dtype)
    if working == torch.float16 != gradient.dtype:  # the gradient of a wider result may be beyond float16's range
        working = torch.float32
    a, b = (x if x is None else x.to(working) for x in (a, b))
    return [
        found and found.finish(multiply(found.x, found.y, None, None, None, alpha, precision, None))
        for found in gradients.factors(gradient.to(working), a, b, ctx.outline)
    ]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, call: tuple) -> Tensor:
        """`call` holds the activation, alpha and the precision, a function that gives the result, and its arguments."""
        (ctx.facts, function, arguments), wanted = call, ctx.needs_input_grad
        ctx.outline = a.shape, b.shape, b.stride(-1) != 1
        if bias is not None:
            ctx.bias = bias.shape, bias.dtype
        if call[0][0] is None:  # a frozen layer need not keep its input
            ctx.save_for_backward(a if wanted[1] else None, b if wanted[0] else None, None)
        else:
            ctx.save_for_backward(a, b, bias)
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple:
        (gradient,), (a, b, bias), (activation, alpha, precision) = incoming, ctx.saved_tensors, ctx.facts
        traced, wanted = is_traced(gradient) or torch._C._are_functorch_transforms_active(), ctx.needs_input_grad
        multiply = torch.ops.rooftune.matmul if traced else _run
        if found := find(activation):
            before = multiply(a, b, bias, gradient.dtype, None, alpha, precision, None)
            (gradient,) = torch.func.vjp(found.in_pytorch, before)[1](gradient)
            a, b = a if wanted[1] else None, b if wanted[0] else None
        for_bias = gradient.sum_to_size(ctx.bias[0]).to(ctx.bias[1]) if wanted[2] else None
        followed = traced or torch.is_grad_enabled() or forward_ad._current_level >= 0
        both = None if followed else gradients.directly(gradient, a, b, ctx.outline, float(alpha), precision)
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


def _divide(activation: Any, tracked: bool) -> tuple[str | None, Callable[[Tensor], Tensor] | None]:
    """The activation by name, for the kernel to fuse, or as a function of the product."""
    if isinstance(activation, tuple) and len(activation) == 2 and torch.compiler.is_compiling():
        return None, activation[1]  # the compiler cannot look into a Triton function, even for its name
    if isinstance(activation, str | None):
        name = activation
    else:
        name = outside_graph(_name, activation) if torch.compiler.is_compiling() else _name(activation)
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
    plain = all(isinstance(x, Tensor) for x in tensors)
    if in_dynamo() and not (plain and all(isinstance(x, int | float) for x in (alpha, beta))):
        named = {"out": out, "out_dtype": out_dtype, "bias": bias, "activation": activation, "precision": precision}
        return outside_graph(registry["gemm"].function, a, b, alpha=alpha, beta=beta, **named, config=config)
    if not plain:
        raise TypeError("under torch.export, rooftune.matmul takes PyTorch tensors only")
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
