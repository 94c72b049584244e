"""Activations by name, each with PyTorch's definition. Kernels and `torch.library` both find them here."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional


class Activation(NamedTuple):
    name: str
    function: Callable[[torch.Tensor], torch.Tensor] | None
    """The same in PyTorch: for the CPU, the reference and the gradient."""
    kernel: Any = None
    """A user's Triton function. The built-in ones are in epilogue.py, under their names."""

    def in_pytorch(self, x: torch.Tensor) -> torch.Tensor:
        if self.function is None:
            raise TypeError(
                f"the activation {self.name} exists in Triton only. For the CPU, gradients, tuning or benchmarks, "
                "pass activation=(triton_function, the_same_in_pytorch)"
            )
        return self.function(x)


BUILT_IN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_known: dict[Any, Activation] = {name: Activation(name, function) for name, function in BUILT_IN.items()}


def find(activation: Any) -> Activation | None:
    """From a name, a Triton function, or a pair of that and its twin in PyTorch."""
    if activation is None:
        return None
    if activation not in _known:
        kernel, twin = activation if isinstance(activation, tuple) and len(activation) == 2 else (activation, None)
        if not type(kernel).__module__.startswith("triton."):
            raise ValueError(
                f"activation must be one of {', '.join(BUILT_IN)}, or a @triton.jit function; got {activation!r}"
            )
        name = f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"
        while name in _known:
            name += "'"
        _known[name] = _known[activation] = Activation(name, twin, kernel)
    return _known[activation]
