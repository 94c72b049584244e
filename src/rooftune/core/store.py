"""Tuned configs on disk: the user's own, and the tables shipped with the package."""

import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from rooftune.core.cache import Cache, clear_cache

FORMAT = "rooftune-configs"
VERSION = 1


class StoreError(ValueError):
    """A file of configs that cannot be read. The message names the file and the cause."""


class NewerFormatError(StoreError):
    """A file from a later release. It is never overwritten."""


@dataclass(frozen=True)
class Entry:
    """The config that won for one op, problem bucket, GPU model and toolchain."""

    op: str
    problem: str
    gpu: str
    config: dict[str, Any]
    triton: str = ""
    source: str = ""
    """A digest of the op's source when it was tuned."""
    seconds: float | None = None
    default_seconds: float | None = None
    date: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return self.op, self.problem, self.gpu, self.triton, self.source


Table = dict[tuple[str, str], list[Entry]]

_tables: Cache[Path, Table] = Cache(16)
_unsaved: dict[Path, list[Entry]] = {}
"""Winners that could not be written. They serve this process all the same."""


def home() -> Path:
    """The folder of the user's tuned configs."""
    if folder := os.environ.get("ROOFTUNE_HOME"):
        return Path(folder).expanduser()
    import typer

    return Path(typer.get_app_dir("rooftune"))


def user_file() -> Path:
    return home() / "configs.json"


def _entry(raw: Any) -> Entry:
    if not isinstance(raw, dict):
        raise ValueError("is not an object")
    known = {field.name: field for field in fields(Entry)}
    for name, value in raw.items():
        if name not in known:
            raise ValueError(f"has the unknown key {name!r}; the keys are {', '.join(known)}")
        kind: Any = dict if name == "config" else int | float | None if name.endswith("seconds") else str
        if not isinstance(value, kind):
            raise ValueError(f"has the wrong kind of value for {name!r}: {value!r}")
    for name, field in known.items():
        if field.default is MISSING and name not in raw:
            raise ValueError(f"has no {name!r}")
    return Entry(**raw)


def read(path: Path) -> list[Entry]:
    """The entries of one file."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise StoreError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise StoreError(f'{path}: not a file of rooftune configs (no "format": "{FORMAT}")')
    version = document.get("version")
    if isinstance(version, int | float) and version > VERSION:
        raise NewerFormatError(f"{path}: format version {version} needs a newer rooftune; this one reads {VERSION}")
    if version != VERSION or not isinstance(document.get("entries"), list):
        raise StoreError(f'{path}: needs "version": {VERSION} and a list of "entries"')
    entries = []
    for number, raw in enumerate(document["entries"], 1):
        try:
            entries.append(_entry(raw))
        except ValueError as error:
            raise StoreError(f"{path}: entry {number} {error}") from None
    return entries


def write(path: Path, entries: Iterable[Entry]) -> None:
    """Replace a file in one step, so that no reader sees half of it. One entry a line keeps diffs small."""
    path = path.resolve()  # a link stays one
    latest = {entry.key: entry for entry in entries}
    lines = ",\n".join(" " + json.dumps(asdict(latest[key])) for key in sorted(latest))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{lines}\n]}}\n')
        os.replace(draft, path)


def table(path: Path, strict: bool = False) -> Table:
    """A file's entries by op and problem. Unless `strict`, one that cannot be read gets a warning and is empty."""
    found = _tables.get(path)
    if found is None:
        entries = []
        try:
            entries = read(path) if strict or os.path.exists(path) else []
        except StoreError as error:
            if strict:
                raise
            warnings.warn(f"{error}. Its configs are not used.", stacklevel=2)
        found = {}
        for entry in reversed(entries + _unsaved.get(path, [])):
            found.setdefault((entry.op, entry.problem), []).append(entry)
        _tables.put(path, found)
    return found


def _read_for_update(path: Path) -> list[Entry]:
    if not path.exists():
        return []
    try:
        return read(path)
    except NewerFormatError:
        raise
    except StoreError as error:
        handle, kept = tempfile.mkstemp(dir=path.parent, prefix=f"{path.stem}.damaged-", suffix=path.suffix)
        os.close(handle)
        os.replace(path, kept)
        warnings.warn(f"{error}. It is kept as {kept}, and a new file is started.", stacklevel=3)
        return []


def save(entry: Entry) -> bool:
    """Add an entry to the user's file, beside whatever other processes add. Says whether it was written."""
    from filelock import FileLock

    path = user_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            write(path, [*_read_for_update(path), entry])
        _unsaved[path] = [other for other in _unsaved.get(path, []) if other.key != entry.key]
        return True
    except (OSError, StoreError) as error:
        warnings.warn(f"Could not write {path} ({error}). The config serves this process only.", stacklevel=2)
        _unsaved.setdefault(path, []).append(entry)
        return False
    finally:
        clear_cache()


def remove(unwanted: Callable[[Entry], bool]) -> list[Entry]:
    """Take entries out of the user's file, and return them."""
    from filelock import FileLock

    path = user_file()
    if not path.exists():
        return []
    try:
        with FileLock(path.with_suffix(".lock")):
            entries = _read_for_update(path)
            write(path, (entry for entry in entries if not unwanted(entry)))
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}") from error
    clear_cache()
    return list(filter(unwanted, entries))
