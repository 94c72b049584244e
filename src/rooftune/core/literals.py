"""Configs and options as text, the one form in which they can cross a `torch.library` operator."""

from collections.abc import Mapping
from typing import Any

import torch


def literal(value: Any) -> str:
    """What `ast.literal_eval` turns back into this value. `torch.compile` specialises on the numbers in it."""
    if isinstance(value, Mapping):
        return "{" + "".join([f"{literal(name)}: {literal(item)}, " for name, item in value.items()]) + "}"
    if isinstance(value, tuple | list):
        return "(" + "".join([f"{literal(item)}, " for item in value]) + ")"
    if isinstance(value, int | float) and torch.compiler.is_compiling():
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return repr(value) if isinstance(value, str) else str(value)
