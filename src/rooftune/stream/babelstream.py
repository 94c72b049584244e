"""BabelStream's benchmark on rooftune's kernels: its start values, order, timing and validation."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from rooftune.stream import api
from rooftune.stream.space import ARRAYS_MOVED

START_A, START_B, START_C, SCALAR = 0.1, 0.2, 0.0, 0.4
CLASSIC = ("Copy", "Mul", "Add", "Triad", "Dot")
SELECTIONS = {"Classic": CLASSIC, "All": (*CLASSIC, "Nstream")} | {name: (name,) for name in (*CLASSIC, "Nstream")}


@dataclass
class Timed:
    function: str
    bytes: int
    seconds: list[float] = field(default_factory=list)
    """One figure per repeat but the first."""

    @property
    def megabytes_per_second(self) -> float:
        return self.bytes / min(self.seconds) / 1e6

    @property
    def spread(self) -> tuple[float, float, float]:
        return min(self.seconds), max(self.seconds), statistics.fmean(self.seconds)


def _steps(a: Any, b: Any, c: Any) -> dict[str, Callable[[], Any]]:
    return {
        "Copy": lambda: api.copy(a, out=c),
        "Mul": lambda: api.mul(c, SCALAR, out=b),
        "Add": lambda: api.add(a, b, out=c),
        "Triad": lambda: api.triad(b, c, SCALAR, out=a),
        "Dot": lambda: api.dot(a, b),
        "Nstream": lambda: api.nstream(a, b, c, SCALAR),
    }


def _expected(functions: tuple[str, ...], repeats: int, dtype: torch.dtype) -> dict[str, float]:
    """The same steps on single numbers, worked out apart from the kernels."""
    a, b, c, s = (torch.tensor(value, dtype=dtype) for value in (START_A, START_B, START_C, SCALAR))
    term = 0.0
    for function in functions * repeats:
        match function:
            case "Copy":
                c = a
            case "Mul":
                b = s * c
            case "Add":
                c = a + b
            case "Triad":
                a = b + s * c
            case "Dot":
                term = float(a) * float(b)
            case "Nstream":
                a = a + b + s * c
    return {"a": float(a), "b": float(b), "c": float(c), "sum": term}


def run(
    size: int, repeats: int, dtype: torch.dtype, functions: tuple[str, ...], device: torch.device
) -> tuple[list[Timed], list[str]]:
    """The times of each function, and what validation found wrong."""
    a, b, c = (torch.full((size,), value, dtype=dtype, device=device) for value in (START_A, START_B, START_C))
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    steps, total = _steps(a, b, c), None
    timed = [Timed(name, ARRAYS_MOVED[name.lower()] * size * dtype.itemsize) for name in functions]
    wait()
    for repeat in range(repeats):
        for entry in timed:
            start = time.perf_counter()
            result = steps[entry.function]()
            if entry.function == "Dot":
                total = result.item()
            else:
                wait()
            if repeat:
                entry.seconds.append(time.perf_counter() - start)

    expected, limits = _expected(functions, repeats, dtype), torch.finfo(dtype)
    found = {name: [float(x) for x in array.aminmax()] for name, array in zip("abc", (a, b, c), strict=True)}
    if total is not None and not (total == math.inf and expected["sum"] * size > limits.max):  # a right overflow
        found["sum"] = [total / size]
    # Each repeat may round differently from the single numbers, as the kernels fuse multiply and add.
    tolerance = limits.eps * max(100, 4 * repeats)
    return timed, [
        f"{name}: {value!r} per element, and {expected[name]!r} was expected"
        for name, values in found.items()
        for value in dict.fromkeys(values)
        if value != expected[name] and not abs(value - expected[name]) <= tolerance * abs(expected[name]) + limits.tiny
    ]
