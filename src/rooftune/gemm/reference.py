"""The matrix product in PyTorch: the reference, what runs on the CPU, and the peers."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from rooftune.core.declaration import Expected, Peer
from rooftune.gemm.activations import find

Tensor = torch.Tensor


def in_pytorch(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    activation: Any = None,
    alpha: float = 1,
    beta: float = 0,
    precision: str | None = None,
) -> Tensor:
    """Step by step in the operands' own type. Reads `out`, and does not write it."""
    result = a @ b if alpha == 1 else alpha * (a @ b)
    if bias is not None:
        result = result + bias
    if beta != 0 and out is not None:
        result = result + beta * out
    found = find(activation)
    return found.in_pytorch(result) if found else result


def expected(a: Tensor, b: Tensor, **options: Any) -> Expected:
    """A few sums may cancel, so errors are relative to the terms' size too."""
    result, k = in_pytorch(a, b, **options), a.shape[-1]
    few = 0 < result.numel() < 64 and k > 0
    typical = (a.square().mean() * b.square().mean() * k * result.numel()).sqrt().nan_to_num(0, 0) if few else 0
    return Expected(result, norm=float(typical))


def on_cpu(a: Tensor, b: Tensor, out_dtype: torch.dtype, **options: Any) -> Tensor:
    """As the kernels do it: half precision is widened for the epilogue, and rounded once."""
    wide = torch.promote_types(a.dtype, torch.float32)
    if options.get("out") is not None and options.get("beta"):
        options["out"] = options["out"].to(wide)
    return in_pytorch(a.to(wide), b.to(wide), **options).to(out_dtype)


def _fastest_eager(a: Tensor, b: Tensor, *, out: Tensor | None = None, **options: Any) -> Tensor:
    """cuBLAS through PyTorch, with the epilogue fused as far as PyTorch can."""
    if not options or options.keys() == {"precision"}:
        return torch.matmul(a, b, out=out)
    bias, activation, out_dtype = options.get("bias"), options.get("activation"), options.get("out_dtype")
    if a.ndim == b.ndim == 2 and options.keys() == {"out_dtype"} and out_dtype == torch.float32 and a.is_cuda:
        result = torch.mm(a, b, out_dtype)
    elif a.ndim == b.ndim == 2 and bias is not None and options.keys() <= {"bias", "activation"}:
        if activation in ("relu", "gelu_tanh") and a.is_cuda:
            result = torch._addmm_activation(bias, a, b, use_gelu=activation == "gelu_tanh")
        else:
            result, found = torch.addmm(bias, a, b), find(activation)
            result = found.in_pytorch(result) if found else result
    else:
        result = in_pytorch(a, b, out=out, **options).to(out_dtype or a.dtype)
    return result if out is None else out.copy_(result)


def _compiled(*args: Any, config: Mapping[str, Any], **kwargs: Any) -> Any:
    torch.compiler.reset()  # or it gives up after a few shapes
    return torch.compile(functools.partial(_fastest_eager), mode="max-autotune-no-cudagraphs", dynamic=False)


PEERS = {
    "cuBLAS": Peer(_fastest_eager),
    "torch.compile": Peer(
        lambda *args, prepared, **kwargs: prepared(*args, **kwargs), prepare=_compiled, optional=True
    ),
}
