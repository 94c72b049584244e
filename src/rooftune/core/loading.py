"""Finding ops and their cases from what a user types."""

import fnmatch
import importlib.util
import itertools
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rooftune.core.op import Op, registry


class UsageError(ValueError):
    """A request that names something that is not there."""


def _load_file(path: Path) -> list[Op]:
    folder = path.resolve().parent
    packages = list(itertools.takewhile(lambda parent: (parent / "__init__.py").exists(), (folder, *folder.parents)))
    name = ".".join([*(package.name for package in packages[::-1]), f"rooftune_ops_{path.stem}"])
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"{path}: no such Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Workers start with this path, and a neighbour called random.py must not stand in for the standard module there.
    standard = [entry for entry in sys.path if entry == sysconfig.get_path("stdlib") or entry.endswith("lib-dynload")]
    root = packages[-1].parent if packages else folder
    sys.path[:] = dict.fromkeys([*standard, str(root), *sys.path, str(folder), str(Path.cwd())])
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path}: {type(error).__name__}: {error}") from error
    ops = list(dict.fromkeys(value for value in vars(module).values() if isinstance(value, Op)))
    if not ops:
        raise UsageError(f"{path} declares no op; decorate a function with @rooftune.op")
    return ops


def builtin_ops() -> list[Op]:
    return sorted(
        (op for op in registry.values() if op.folder), key=lambda op: (op.name.partition(".")[0], "." in op.name)
    )


def split_target(target: str) -> tuple[str, str]:
    """The two parts of FILE:NAME, or the whole and nothing."""
    file, _, name = target.rpartition(":") if ".py:" in target else (target, "", "")
    return file, name


def load(target: str) -> list[Op]:
    """The ops of a built-in family (stream), one built-in op (stream.dot), a file, or FILE:NAME."""
    file, name = split_target(target)
    if file.endswith(".py"):
        ops = _load_file(Path(file))
    else:
        ops, name = builtin_ops(), target
    found = [op for op in ops if name in ("", op.name)] or [
        op for op in ops if name in (op.name.partition(".")[0], op.function.__name__) and not name.startswith("_")
    ]
    if not found:
        raise UsageError(f"no op named {name!r}; give a Python file or one of {', '.join(op.name for op in ops)}")
    return found


def matches(case: str, patterns: Iterable[str]) -> bool:
    return any(pattern in case or fnmatch.fnmatchcase(case, f"*{pattern}*") for pattern in patterns)


def select_cases(
    op: Op, declared: dict[str, Callable[[], Any]], patterns: Iterable[str] = (), sizes: Iterable[str] = ()
) -> dict[str, Callable[[], Any]]:
    """The declared cases that contain one of the patterns, and a case for each size. Neither means all."""
    patterns, sizes = list(patterns), list(sizes)
    if not patterns and not sizes:
        return declared
    cases = {name: case for name, case in declared.items() if matches(name, patterns)}
    for size in sizes:
        if op.sized is None:
            raise UsageError(f"{op.name} takes no sizes: add a case to its declaration, or declare sized=")
        try:
            cases[size] = op.sized(size)
        except ValueError as error:
            raise UsageError(f"size {size!r} does not suit {op.name}: {error}") from None
    return cases


def drawn_cases(op: Op, count: int, seed: int) -> dict[str, Callable[[], Any]]:
    """Random cases, each named by its size, so that `--size` can repeat it."""
    assert op.drawn is not None and op.sized is not None
    generator = random.Random(seed)
    return {f"random/{size}": op.sized(size) for size in (op.drawn(generator) for _ in range(count))}
