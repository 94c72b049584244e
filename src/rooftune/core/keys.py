"""How problems and sources are told apart."""

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from enum import Enum
from numbers import Integral
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import dtype_name, is_array

_SCALARS = (bool, int, float, str, type(None), torch.dtype)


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
    if isinstance(value, _SCALARS) and not isinstance(value, float):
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
        elif isinstance(value, _SCALARS):
            signature += type(value), value
        elif is_array(value) and hasattr(value, "device"):
            signature += type(value), value.shape, getattr(value, "strides", ()), value.dtype, str(value.device)
        else:
            return None
    return tuple(signature)


def _code_texts(code: CodeType) -> Iterator[str]:
    yield f"{code.co_code.hex()} {code.co_names}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_texts(constant)
        else:
            yield repr(sorted(constant, key=repr) if isinstance(constant, frozenset) else constant)


def names_in(code: CodeType) -> list[str]:
    """The global and attribute names that a function's code mentions, inner functions included."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant)]
    return sorted({*code.co_names, *inner})


def is_installed(value: Any) -> bool:
    """Whether a module or function comes from an installed package, and not from the user's own files."""
    module = value if inspect.ismodule(value) else inspect.getmodule(value)
    file = getattr(module, "__file__", None) or ""
    return "-packages" in file or file.startswith(str(Path(inspect.__file__).parent))


def _is_code(value: Any) -> bool:
    return (
        inspect.isfunction(value)
        or isinstance(value, staticmethod | classmethod | functools.partial)
        or hasattr(type(value), "warmup")
    )


def _texts(value: Any, seen: set[int], root: Any = None) -> Iterator[str]:
    """The code of a function, and of the kernels, helpers and constants that it refers to."""
    if id(value) in seen:
        return
    if isinstance(value, _SCALARS):
        yield repr(value)
        return
    seen.add(id(value))
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, Path):
        yield from (file.read_text() for file in sorted(value.glob("*.py")))
    elif package == "triton":  # a kernel, a wrapper around one, or a constexpr
        yield from _texts(getattr(value, "fn", None) or getattr(value, "value", None), seen)
    elif package == "cupy":  # a RawKernel, RawModule or ElementwiseKernel
        yield str(getattr(value, "code", None) or getattr(value, "operation", ""))
    elif isinstance(value, dict | tuple | list):
        # Only what is code: a list or a dict may be a cache or a log, which changes as the program runs.
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, tuple) else filter(_is_code, items):
            yield from _texts(item, seen)
    elif isinstance(value, functools.partial):
        for item in (value.func, *value.args, *value.keywords.values()):
            yield from _texts(item, seen)
    elif inspect.ismethod(value):
        yield from _texts(value.__func__, seen)
        yield from _texts(type(value.__self__), seen)
    elif hasattr(value, "__wrapped__"):
        yield from _texts(value.__wrapped__, seen)
    elif inspect.isfunction(value) and (value is root or not is_installed(value) or "triton" in value.__globals__):
        yield from _code_texts(value.__code__)
        names = names_in(value.__code__)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        used += [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        used += (value.__kwdefaults__ or {}).values()
        for item in used:
            if inspect.ismodule(item) and not is_installed(item):
                for name in names:
                    yield from _texts(vars(item).get(name), seen)
            else:
                yield from _texts(item, seen)
    elif not (inspect.isfunction(value) or inspect.ismodule(value)):
        kind = value if inspect.isclass(value) else type(value)
        for member in filter(
            _is_code, () if is_installed(kind) or kind.__module__ == "builtins" else vars(kind).values()
        ):
            yield from _texts(member, seen)


def source_digest(*roots: Any) -> str:
    """A digest of some functions with all that they use, or of a folder's Python files."""
    return hashlib.sha256("\0".join(text for root in roots for text in _texts(root, set(), root)).encode()).hexdigest()[
        :16
    ]
