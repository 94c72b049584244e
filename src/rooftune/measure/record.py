"""Run records: a command's results as JSON, with what it takes to know where they came from."""

import datetime
import json
import math
import types
import typing
from collections import Counter
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from rooftune.core.loading import UsageError
from rooftune.core.space import plain
from rooftune.measure import provenance, timer
from rooftune.measure.provenance import Code, Facts
from rooftune.measure.result import OURS, Result

VERSION = 1

T = TypeVar("T")


class RecordError(UsageError):
    """A record that cannot be read. The message names the file and the cause."""


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


@dataclass
class Record(Generic[T]):
    """Times are in seconds."""

    results: T
    machine: Facts
    protocol: dict[str, Any]
    code: Code | None = None
    date: str = field(default_factory=_now)


Run = Record[list[Result]]


def here(results: T, code: Code | None = None) -> Record[T]:
    """The record of what this process has just measured."""
    return Record(results, provenance.machine(), dict(timer.PROTOCOL), code)


def _json(value: Any) -> Any:
    if isinstance(value, timer.Samples):  # no clock gives more digits
        return {clock: [float(f"{seconds:.6g}") for seconds in times] for clock, times in vars(value).items()}
    if is_dataclass(value):
        derived = {"seconds": value.seconds, "ratios": value.ratios} if isinstance(value, Result) else {}
        value = {field.name: getattr(value, field.name) for field in fields(value)} | derived
    elif isinstance(value, np.generic | torch.Tensor):
        value = value.item()
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else plain(value)


def write(path: Path, command: str, record: Record) -> None:
    """One result a line keeps diffs small. A figure that is not finite is null."""
    document = {"format": f"rooftune-{command}", "version": VERSION, **_json(record)}
    results = document.pop("results")
    listed = (
        "[\n " + ",\n ".join(map(json.dumps, results)) + "\n]" if isinstance(results, list) else json.dumps(results)
    )
    path.write_text(f'{json.dumps(document)[:-1]}, "results": {listed}}}\n')


def _typed(raw: Any, kind: Any, where: str, variable: Any = Any) -> Any:
    """A JSON value as the type that an annotation names. `variable` is what the annotation's `T` stands for."""
    kind = variable if kind is T else kind
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any or (raw is None and type(None) in parts):
        return raw
    if origin in (types.UnionType, typing.Union):
        return _typed(raw, parts[0], where)
    if kind is float and (raw is None or type(raw) in (int, float)):
        return math.inf if raw is None else float(raw)
    if kind in (str, int, bool) and type(raw) is kind:
        return raw
    if kind is torch.dtype and isinstance(dtype := vars(torch).get(str(raw).removeprefix("torch.")), torch.dtype):
        return dtype
    if origin is list and isinstance(raw, list):
        return [_typed(item, parts[0], f"{where}[{place}]") for place, item in enumerate(raw)]
    if origin in (dict, Mapping, Counter) and isinstance(raw, dict):
        inner = int if origin is Counter else parts[1]
        items = {key: _typed(item, inner, f"{where}[{key!r}]") for key, item in raw.items()}
        return Counter(items) if origin is Counter else items
    if (is_dataclass(origin) or hasattr(origin, "_fields")) and isinstance(raw, dict):
        return _built(raw, origin, where, *parts)
    raise ValueError(f"{where.lstrip('.')} has the wrong kind of value: {json.dumps(raw)[:40]}")


def _built(raw: dict[str, Any], kind: Any, where: str, variable: Any = Any) -> Any:
    hints = typing.get_type_hints(kind)
    optional = getattr(kind, "_field_defaults", ())
    if is_dataclass(kind):
        optional = [x.name for x in fields(kind) if (x.default, x.default_factory) != (MISSING, MISSING)]
    for name in hints:
        if name not in raw and name not in optional:
            raise ValueError(f"{where.lstrip('.') or 'it'} has no {name!r}")
    built = kind(**{name: _typed(raw[name], hints[name], f"{where}.{name}", variable) for name in hints.keys() & raw})
    if isinstance(built, Result) and (problem := _unsound(built)):
        raise ValueError(f"{where.lstrip('.')} {problem}")
    return built


def _unsound(result: Result) -> str | None:
    """What keeps a result's ratios from being worked out, if anything does."""
    if result.timings and OURS not in result.timings:
        return f"has no timings for {OURS!r}"
    for timing in result.timings.values():
        ours = result.timings[OURS]
        for samples, own in [
            (timing.samples, ours.samples),
            *((x, ours.parts.get(name)) for name, x in timing.parts.items()),
        ]:
            times = samples.on(result.clock)
            if own is None or len(times) != len(own.on(result.clock)) or not times:
                return "has contenders without a sample for each round"
            if not all(0 < seconds < math.inf for seconds in times):
                return "has a time that is not above 0"
    return None


def read(path: Path, kinds: Mapping[str, Any]) -> tuple[str, Record]:
    """The command that wrote a record, and the record. `kinds` has the type of each wanted command's results."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise RecordError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path}: damaged, or not JSON: {error}") from error
    name = document.get("format") if isinstance(document, dict) else None
    if not isinstance(name, str) or not name.startswith("rooftune-"):
        raise RecordError(f'{path}: not a rooftune record (no "format": "rooftune-bench")')
    command, version = name.removeprefix("rooftune-"), document.get("version")
    if command not in kinds:
        raise RecordError(f"{path}: it holds {name}, and this needs what --json writes for {' or '.join(kinds)}")
    if isinstance(version, int | float) and version > VERSION:
        raise RecordError(f"{path}: format version {version} needs a newer rooftune; this one reads {VERSION}")
    if version != VERSION:
        raise RecordError(f'{path}: damaged: it needs "version": {VERSION}')
    try:
        return command, _built(document, Record, "", kinds[command])
    except ValueError as error:
        raise RecordError(f"{path}: damaged: {error}") from None


def read_run(path: Path) -> Run:
    return read(path, {"bench": list[Result]})[1]
