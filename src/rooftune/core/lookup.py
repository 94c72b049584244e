"""Where a call's config comes from: the frozen file or the user's tuned entries, then the shipped table."""

import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rooftune.core import store
from rooftune.core.cache import clear_cache
from rooftune.core.gpu import Gpu

_frozen: Path | None = None


class Found(NamedTuple):
    entry: store.Entry
    path: Path
    source: str


def freeze(path: str | os.PathLike | None) -> None:
    """Take configs from this exported file in place of the user's own, and tune nothing in passing. None undoes it."""
    global _frozen
    if path is not None:
        store.read(Path(path))
    _frozen = None if path is None else Path(path).resolve()
    clear_cache()


def frozen_file() -> Path | None:
    return _frozen or (Path(path) if (path := os.environ.get("ROOFTUNE_CONFIGS")) else None)


def _changes(entry: store.Entry, wanted: store.Entry, digest: Callable[[], str]) -> str:
    """What is no longer as it was when the entry was tuned. An entry written by hand may leave these open."""
    changes = [
        f"the GPU (then {entry.gpu})" * (entry.gpu != wanted.gpu),
        f"Triton (then {entry.triton})" * (entry.triton not in ("", wanted.triton)),
        "its source" * (bool(entry.source) and entry.source != digest()),
    ]
    return " and ".join(filter(None, changes))


def own_entries(wanted: store.Entry, digest: Callable[[], str]) -> Iterator[Found]:
    """The frozen or tuned entry for a problem, if there is one to trust."""
    frozen = frozen_file()
    path = frozen or store.user_file()
    entries = store.table(path, strict=bool(frozen)).get((wanted.op, wanted.problem), [])
    entries = [entry for entry in entries if entry.gpu == wanted.gpu] or (entries if frozen else [])
    if not entries:
        return
    changed, entry = min(((_changes(entry, wanted, digest), entry) for entry in entries), key=lambda x: len(x[0]))
    if changed:
        outcome = "is used because it is frozen, though" if frozen else "is not used:"
        warnings.warn(
            f"{path}: the config for {wanted.op} {wanted.problem} {outcome} {changed} has changed. Tune it again.",
            stacklevel=2,
        )
    if frozen or not changed:
        yield Found(entry, path, f"frozen in {path}" if frozen else "tuned")


def warn_if_unrounded(exact: store.Entry, wanted: store.Entry) -> None:
    """An entry written by hand may have a problem's true sizes, and is then never found."""
    path = frozen_file() or store.user_file()
    if exact.problem != wanted.problem and (exact.op, exact.problem) in store.table(path):
        warnings.warn(
            f"{path}: the config for {exact.op} {exact.problem} is not used. Sizes are rounded up, "
            f"so name the problem {wanted.problem}.",
            stacklevel=2,
        )


def table_card(gpu: Gpu) -> str | None:
    """The card whose shipped table serves this one. A GH200 has the H200's memory."""
    if not gpu.hopper:
        return None
    return "H200" if "H200" in gpu.name else "H100"


def shipped_entries(path: Path, wanted: store.Entry, gpu: Gpu | None) -> Iterator[Found]:
    card = gpu and table_card(gpu)
    for entry in store.table(path).get((wanted.op, wanted.problem), []) if card else ():
        if entry.gpu == card:
            yield Found(entry, path, f"shipped table for the {card}, made with Triton {entry.triton}")
