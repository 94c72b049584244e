"""The default rule: the valid config with the least modelled time."""

import functools
from collections.abc import Iterator
from typing import Any

from rooftune.core.space import ConfigError, first_refusal
from rooftune.gemm.model import microseconds
from rooftune.gemm.problem import Problem
from rooftune.gemm.space import (
    CONSTRAINTS,
    SPACE,
    Values,
    copy_bytes,
    gpu_for,
    is_vector,
    schedule,
    shared_bytes,
    tma_can_load,
)

MOST_DEFAULT_PARTIAL_BYTES = 9 << 20
"""Only a tuned or given config may take more."""
_SHARE_FOR_COPIES = 0.25
"""Of the card's memory. A larger copy of the operands may well not fit beside them."""

_HOPPER = [(128, 256, 64), (192, 128, 64), (128, 128, 64), (64, 256, 64), (192, 64, 64), (128, 64, 128)]
_HOPPER += [(64, 128, 128), (64, 64, 128), (64, 64, 64)]
_HOPPER_HALVES = [(128, 128, 64), (64, 128, 64), (64, 64, 64)]
_PORTABLE_HALF = [
    (128, 256, 32),
    (128, 128, 64),
    (128, 128, 32),
    (64, 128, 32),
    (64, 64, 128),
    (64, 64, 64),
    (64, 64, 16),
]
_PORTABLE_HALF += [(32, 32, 128), (32, 32, 32), (16, 16, 256), (16, 16, 32)]
_PORTABLE_HALF += [(16, 64, 128), (64, 16, 128), (16, 64, 32), (64, 16, 32)]
_PORTABLE_HALVES = [(128, 64, 32), (64, 64, 32)]
_PORTABLE_WIDE = [(64, 64, 16), (32, 32, 32), (16, 16, 64), (16, 64, 32), (64, 16, 32), (128, 64, 16), (32, 64, 32)]
_PORTABLE_FLOAT32 = [(128, 128, 16)]
_VECTORS = [(1, 16, 256), (1, 64, 64), (16, 1, 256), (64, 1, 64), (1, 1, 4096)]


def _ways(problem: Problem, asked: bool) -> list[tuple[str, str, list[tuple[int, int, int]]]]:
    """Each method with its kind of operands and the tiles that are worth a look, or that may be `asked` for."""
    if problem.dtype.itemsize == 2:
        operands = "in place" if tma_can_load(problem) else "realigned"
        return [
            ("hopper", operands, _HOPPER),
            ("portable", "in place", _PORTABLE_HALF + _VECTORS),
        ]
    return [
        ("hopper", "halves", _HOPPER_HALVES),
        ("portable", "halves", _PORTABLE_HALVES * (not gpu_for(problem).hopper or asked)),
        ("portable", "widened", _PORTABLE_WIDE * gpu_for(problem).fast_float64),
        ("portable", "in place", _PORTABLE_WIDE + _PORTABLE_FLOAT32 * (problem.dtype.itemsize == 4) + _VECTORS),
    ]


def _suits(side: int, size: int, least: int) -> bool:
    return size <= 4 if side == 1 else side <= max(least, 2 * size)


def _tiles(problem: Problem, given: Values) -> Iterator[dict[str, Any]]:
    """A few tiles for each way to the result, each with as many stages as pay, and no split."""
    for method, operands, tiles in _ways(problem, bool(given)):
        if not given and sum(copy_bytes(problem, operands)) > _SHARE_FOR_COPIES * gpu_for(problem).memory_bytes:
            continue
        least = 16 if method == "portable" else 64
        for m, n, k in tiles:
            if given or (_suits(m, problem.m, least) and _suits(n, problem.n, least)):
                config: dict[str, Any] = {"method": method, "operands": operands, "block_m": m, "block_n": n}
                config |= {"block_k": k, "stages": 2, "split": 1, "group": 16 if n > m else 8, **given}
                for stages in (8, 6, 5, 4, 3) if config["method"] == "hopper" else () if is_vector(config) else (4, 3):
                    if shared_bytes(config | {"stages": stages}, problem) <= gpu_for(problem).shared_bytes:
                        config["stages"] = given.get("stages", stages)
                        break
                yield config


def _splits(config: dict[str, Any], problem: Problem, splits: list[int]) -> Iterator[tuple[float, dict[str, Any]]]:
    """The config and ever finer splits of it, with their modelled times, until they have stopped paying."""
    least, worse = microseconds(config, problem), 0
    yield least, config
    for split in splits:
        finer = config | {"split": split}
        plan = schedule(finer, problem)
        if worse == 2 or plan.steps < 2 * split or plan.partial_bytes > MOST_DEFAULT_PARTIAL_BYTES:
            return
        time = microseconds(finer, problem)
        least, worse = (time, 0) if time < least else (least, worse + 1)
        yield time, finer


@functools.lru_cache(maxsize=2048)
def _best(problem: Problem, items: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    given, furthest = dict(items), 0
    timed: list[tuple[float, dict[str, Any]]] = []
    for config in _tiles(problem, given):
        refusal = first_refusal(CONSTRAINTS, config, problem)
        if refusal is None:
            timed += _splits(config, problem, [] if "split" in given else SPACE["split"][1:])
        furthest = max(furthest, refusal or 0)
    for _, config in sorted(timed, key=lambda pair: pair[0]):
        if first_refusal(CONSTRAINTS, config, problem) is None:
            return config
    raise ConfigError(f"no config with {given} is valid for this problem: {list(CONSTRAINTS)[furthest]}")


def _filled(size: int) -> int:
    """Raised to the end of its last tile."""
    unit = 64 if size > 512 else 16 if size > 64 else 1
    return -(-size // unit) * unit


def _stand_in(problem: Problem) -> Problem:
    """One problem for many counts of tokens, which are M in a layer and K in the gradient of its weights."""
    a, b, c, bias = problem.a, problem.b, problem.c, problem.bias
    if problem.batches == 1 and not a.column_major:
        rows = _filled(problem.m)
        a, c, bias = a._replace(rows=rows), c._replace(rows=rows), bias and bias._replace(rows=rows)
    elif problem.batches == 1 and not b.column_major:
        a, b = a._replace(columns=_filled(problem.k)), b._replace(rows=_filled(problem.k))
    return problem._replace(shape=(), a=a, b=b, c=c, bias=bias)


def default(problem: Problem, given: Values | None = None) -> dict[str, Any]:
    """The best config among those that have the `given` values."""
    if not given:
        config = _best(_stand_in(problem), ())
        if first_refusal(CONSTRAINTS, config, problem) is None:
            return dict(config)
    return dict(_best(problem, tuple((given or {}).items())))
