"""A digest of an op's source, which tells whether a tuned config is still for the same code."""

import ast
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from rooftune.core.keys import SCALARS, is_installed, is_installed_file


def _code_texts(code: CodeType) -> Iterator[str]:
    yield f"{code.co_code.hex()} {code.co_names}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_texts(constant)
        else:
            yield repr(sorted(constant, key=repr) if isinstance(constant, frozenset) else constant)


def _names_in(code: CodeType) -> list[str]:
    """The global and attribute names that a function's code mentions, inner functions included."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return sorted({*code.co_names, *inner})


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The full names that some code imports, each after the packages that it lies in."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from itertools.accumulate(name.split("."), "{}.{}".format)
                yield from (f"{name}.{member}" for member in members.argval or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant, package)


def _imported_texts(code: CodeType, package: str | None, found: dict[str, list[str]]) -> Iterator[str]:
    """The whole of each module of the user's that a function imports when it runs. None is run for this.

    `found` gives the folders to look in for each package's modules, and under "" those for the top level.
    """
    for name in _imports(code, package):
        if name in found or not (folders := found.get(name.rpartition(".")[0])):
            continue
        found[name] = []
        with suppress(ImportError, KeyError, SyntaxError):
            spec = PathFinder.find_spec(name, folders)
            if spec and name != "rooftune" and not is_installed_file(spec.origin or ""):
                found[name] = list(spec.submodule_search_locations or ())
                if isinstance(spec.loader, SourceFileLoader) and (whole := spec.loader.get_code(name)):
                    yield from _code_texts(whole)
                    yield from _imported_texts(whole, spec.parent, found)


def _roots(names: dict[str, Any]) -> list[str]:
    """A module's folder and the one that holds its package. `sys.path` would vary with how a program is started."""
    folder = Path(names["__file__"]).resolve().parent if names.get("__file__") else Path.cwd()
    return [str(folder), str(next(x for x in (folder, *folder.parents) if not (x / "__init__.py").exists()))]


def _definitions(names: dict[str, Any], name: str, hops: int = 8) -> Iterator[str]:
    """How a module defines a name. A dict, a list or a class may be a cache or a log, so its value says too much."""
    file = names.get("__file__")
    if not (hops and file and isinstance(names.get(name), dict | list | set | type)) or is_installed_file(file):
        return
    with suppress(OSError, SyntaxError, ValueError, ImportError):
        for node in _statements(Path(file).read_bytes()):
            if isinstance(node, ast.ImportFrom):
                for alias in (alias for alias in node.names if (alias.asname or alias.name) == name):
                    origin = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), names.get("__package__")
                    )
                    yield from _definitions(getattr(sys.modules.get(origin), "__dict__", {}), alias.name, hops - 1)
            elif isinstance(node, ast.ClassDef) and node.name == name:
                yield from (ast.dump(x) for x in node.body if isinstance(x, ast.Assign | ast.AnnAssign))
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(isinstance(x, ast.Name) and x.id == name for target in targets for x in ast.walk(target)):
                    yield ast.dump(node)


@functools.lru_cache(16)
def _statements(source: bytes) -> list[ast.stmt]:
    return ast.parse(source).body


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
    if isinstance(value, (*SCALARS, Enum, np.generic, np.dtype)):
        yield str(value) if isinstance(value, np.generic) else repr(value)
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
        names = _names_in(value.__code__)
        roots = {"": _roots(value.__globals__)}
        yield from _imported_texts(value.__code__, value.__globals__.get("__package__"), roots)
        for name in filter(value.__globals__.__contains__, names):
            yield from _definitions(value.__globals__, name)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        used += [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        used += (value.__kwdefaults__ or {}).values()
        for item in used:
            if inspect.ismodule(item) and not is_installed(item):
                for name in names:
                    yield from _definitions(vars(item), name)
                    yield from _texts(vars(item).get(name), seen)
            else:
                yield from _texts(item, seen)
    elif inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, np.ufunc):
        yield getattr(value, "__name__", "")
    else:
        kind = value if inspect.isclass(value) else type(value)
        yield kind.__name__ if callable(value) else ""
        own = not (is_installed(kind) or kind.__module__ == "builtins")
        for member in filter(_is_code, vars(kind).values() if own else ()):
            yield from _texts(member, seen)


def _contents(value: Any, depth: int = 4) -> tuple:
    if isinstance(value, SCALARS):
        return (value,)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    items = value.items() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return tuple(x for item in items for x in _contents(item, depth - 1)) if depth else ()


def captured_values(function: Any) -> tuple:
    """What the lists, dicts and dataclasses in a closure hold now. Later they may have served as caches."""
    values: list[Any] = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it has no value yet
            values.append(cell.cell_contents)
    return _contents(values)


def source_digest(*roots: Any) -> str:
    """A digest of some functions with all that they use, or of a folder's Python files."""
    texts = (text for root in roots for text in _texts(root, set(), root) if text)
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
