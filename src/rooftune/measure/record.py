"""Results as JSON, with what it takes to know where they came from."""

import datetime
import json
import math
import platform
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch

import rooftune
from rooftune.core import toolchain
from rooftune.core.gpu import default_device, gpu_of
from rooftune.core.space import plain
from rooftune.measure.benchmark import Result

VERSION = 1


def machine() -> dict[str, Any]:
    gpu = gpu_of(default_device())
    return {
        "gpu": gpu.name if gpu else None,
        "rooftune": rooftune.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "triton": toolchain.VERSION,
    }


def _json(value: Any) -> Any:
    if is_dataclass(value):
        derived = {"seconds": value.seconds, "ratios": value.ratios} if isinstance(value, Result) else {}
        value = {field.name: getattr(value, field.name) for field in fields(value)} | derived
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else plain(value)


def write(path: Path, command: str, results: Any) -> None:
    """Write a command's results. Times are in seconds, and a figure that is not finite is null."""
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    document = {"format": f"rooftune-{command}", "version": VERSION, "date": date, "machine": machine()}
    path.write_text(json.dumps(document | {"results": _json(results)}, indent=1) + "\n")
