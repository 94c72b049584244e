"""How problems are told apart, and the user's code from installed code."""

import inspect
import math
from collections.abc import Callable
from enum import Enum
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import dtype_name, is_array

SCALARS = (bool, int, float, str, type(None), torch.dtype)


def bucket(size: int, per_octave: int = 2) -> int:
    """Round a size up to one of a few steps per power of two: 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    step = max(1, (1 << max(0, (size - 1).bit_length() - 1)) // per_octave)
    return math.ceil(size / step) * step


def _describe(value: Any, bucket: Callable[[int], int]) -> str:
    if is_array(value):
        strides = (
            value.stride()
            if isinstance(value, torch.Tensor) and value.layout == torch.strided
            else getattr(value, "strides", ())
        )
        steps = [abs(stride) for stride, size in zip(strides, value.shape, strict=False) if size > 1]
        order = "" if steps == sorted(steps, reverse=True) else ".T"
        return f"{dtype_name(value.dtype)}[{'x'.join(str(bucket(size)) for size in value.shape)}]{order}"
    if isinstance(value, dict):
        return f"{{{_key((), {str(name): item for name, item in value.items()}, bucket)}}}"
    if isinstance(value, tuple | list):
        return f"({', '.join(_describe(item, bucket) for item in value)})"
    if isinstance(value, Enum | np.dtype | type):
        return str(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(bucket(int(value)) if int(value) > 0 else value)
    if isinstance(value, SCALARS) and not isinstance(value, float):
        return str(value)
    return type(value).__name__


def _key(args: tuple, kwargs: dict[str, Any], bucket: Callable[[int], int]) -> str:
    named = (f"{name}={_describe(kwargs[name], bucket)}" for name in sorted(kwargs))
    return ", ".join([*(_describe(value, bucket) for value in args), *named])


def exact_key(*args: Any, **kwargs: Any) -> str:
    """As the default key, with no size rounded."""
    return _key(args, kwargs, int)


def default_key(*args: Any, **kwargs: Any) -> str:
    """Types, rounded sizes and flags. The values of arrays and of floats play no part."""
    return _key(args, kwargs, bucket)


def exact_signature(args: tuple, kwargs: dict[str, Any]) -> tuple | None:
    """Equal for two calls only if they are sure to get the same config. None if that cannot be told."""
    signature: list[Any] = [*kwargs]
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                return None
            signature += value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15
        elif isinstance(value, SCALARS):
            signature += type(value), value
        elif is_array(value) and hasattr(value, "device"):
            signature += type(value), value.shape, getattr(value, "strides", ()), value.dtype, str(value.device)
        else:
            return None
    return tuple(signature)


def is_installed_file(file: str) -> bool:
    path = Path(file)
    in_packages = bool({"site-packages", "dist-packages"} & {*path.parts})
    return in_packages or path.is_relative_to(Path(inspect.__file__).parent)


def is_installed(value: Any) -> bool:
    """Whether a module or function comes from an installed package, and not from the user's own files."""
    module = value if inspect.ismodule(value) else inspect.getmodule(value)
    return is_installed_file(getattr(module, "__file__", None) or "")
