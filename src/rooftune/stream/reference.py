"""The streaming ops in PyTorch: the references, the peers, and what runs on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch

from rooftune.core.declaration import Expected, Peer

Tensor = torch.Tensor


def copy(a: Tensor, out: Tensor | None = None) -> Tensor:
    return (torch.empty_like(a) if out is None else out).copy_(a)


def mul(c: Tensor, s: float, out: Tensor | None = None) -> Tensor:
    return torch.mul(c, s, out=out)


def add(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.add(a, b, out=out)


def triad(b: Tensor, c: Tensor, s: float, out: Tensor | None = None) -> Tensor:
    return torch.add(b, c, alpha=s, out=out)


def nstream(a: Tensor, b: Tensor, c: Tensor, s: float) -> Tensor:
    return a.add_(b).add_(c, alpha=s)


def dot(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.dot(a.flatten(), b.flatten(), out=out)


def dot_expected(a: Tensor, b: Tensor, out: Tensor | None = None) -> Expected:
    """A sum of terms of either sign may cancel, so its error is relative to the terms' size too."""
    terms = a * b
    return Expected(terms.sum(), norm=float(torch.linalg.vector_norm(terms)))


def on_cpu(kind: str, x: Tensor, y: Tensor, s: float, out: Tensor | None) -> Tensor:
    """The kernels' results from PyTorch: half precision is widened for the arithmetic and rounded once."""
    wide = torch.promote_types(x.dtype, torch.float32)
    s = s if abs(s) <= torch.finfo(wide).max else s * math.inf  # as the kernels round it; PyTorch would raise
    if kind == "dot":
        result = (x.to(wide) * y.to(wide)).sum(dtype=torch.float64).to(wide)
    elif kind == "nstream":
        assert out is not None
        result = triad(x.to(wide), y.to(wide), s).add_(out)
    elif kind == "copy":
        result = copy(x)
    else:
        result = (mul(x.to(wide), s) if kind == "mul" else triad(x.to(wide), y.to(wide), s)).to(x.dtype)
    return result if out is None else out.copy_(result)


REFERENCES: dict[str, Callable[..., Any]] = {
    "copy": lambda a, out=None: a.clone(),
    "mul": lambda c, s, out=None: s * c,
    "add": lambda a, b, out=None: a + b,
    "triad": lambda b, c, s, out=None: triad(b, c, s),
    "nstream": nstream,
    "dot": dot_expected,
}

PEERS: dict[str, dict[str, Callable[..., Any] | Peer]] = {
    "copy": {"torch.copy_": copy, "torch.mul": lambda a, out=None: mul(a, 1, out)},
    "mul": {"torch": mul},
    "add": {"torch": add},
    "triad": {"torch": triad},
    "nstream": {"torch": nstream},
    "dot": {"cuBLAS": dot},
}
