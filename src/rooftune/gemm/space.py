"""The configs of a matrix product, the hardware's reasons against some, and the rule that picks one."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from rooftune.core.gpu import H100, Gpu
from rooftune.gemm.problem import Problem

Values = Mapping[str, Any]

SPACE: dict[str, list] = {
    "method": ["hopper", "portable"],
    "block_m": [16, 32, 64, 128, 256],
    "block_n": [16, 32, 64, 128, 256],
    "block_k": [16, 32, 64, 128],
    "stages": [2, 3, 4, 5, 6, 8],
    "group": [4, 8, 16],
}

STORE_COLUMNS = 64
"""The Hopper kernel writes its tile in strips of 128 bytes a row, one period of the swizzle."""


def _gpu(problem: Problem) -> Gpu:
    """A call on the CPU ignores its config, but refuses the same ones as on the reference card."""
    return problem.gpu or H100


def hopper_consumers(config: Values) -> int:
    return min(2, config["block_m"] // 64)


def _accumulator_words(config: Values, problem: Problem) -> int:
    return config["block_m"] * config["block_n"] * max(1, problem.dtype.itemsize // 4)


def portable_warps(config: Values, problem: Problem) -> int:
    return 8 if _accumulator_words(config, problem) >= 128 * 128 else 4


def shared_bytes(config: Values, problem: Problem) -> int:
    ring = config["stages"] * (config["block_m"] + config["block_n"]) * config["block_k"] * problem.dtype.itemsize
    if config["method"] == "portable":
        return ring
    staging = min(config["block_m"] * config["block_n"], hopper_consumers(config) * 2 * 64 * STORE_COLUMNS) * 2
    return ring + staging + 1024


def tma_can_reach(problem: Problem) -> bool:
    operands = problem.a, problem.b, problem.c
    return (
        all(x.vector(2) == 8 and (x.stored.rows == 1 or x.stored.row_stride > 0) for x in operands)
        and problem.n % 8 == 0  # a TMA store rounds the end of a row up to 16 bytes
        and not problem.c.column_major
        and len(problem.batch) == 1
        and all(0 < size < (1 << 31) - 256 for size in (problem.batches, problem.m, problem.n, problem.k))
    )


def _for_hopper(test: Callable[[Values, Problem], bool]) -> Callable[[Values, Problem], bool]:
    return lambda config, problem: config["method"] != "hopper" or test(config, problem)


CONSTRAINTS: dict[str, Callable[[Values, Problem], bool]] = {
    "the hopper method needs a Hopper GPU": _for_hopper(lambda config, problem: _gpu(problem).hopper),
    "the hopper method takes float16 and bfloat16": _for_hopper(lambda config, problem: problem.dtype.itemsize == 2),
    "TMA needs rows that start on 16 bytes, N a multiple of 8, one batch stride and no empty dimension": _for_hopper(
        lambda config, problem: tma_can_reach(problem)
    ),
    "wgmma works on 64 rows, and the 128-byte swizzle on 64 columns and a depth of 64": _for_hopper(
        lambda config, problem: min(config["block_m"], config["block_n"], config["block_k"]) >= 64
    ),
    "a consumer holds one stage while it reads the next, so two would leave none to load": _for_hopper(
        lambda config, problem: config["stages"] >= 3
    ),
    "the accumulators would not fit in registers": lambda config, problem: (
        _accumulator_words(config, problem) <= (128 * 256 if problem.dtype.itemsize == 2 else 128 * 128)
    ),
    "without half-precision tensor cores, a step deeper than 32 spills its operands": lambda config, problem: (
        problem.dtype.itemsize == 2 or config["block_k"] <= 32
    ),
    "the stages would not fit in shared memory": lambda config, problem: (
        shared_bytes(config, problem) <= _gpu(problem).shared_bytes
    ),
}


def _cycles(problem: Problem, block_m: int, block_n: int) -> float:
    """A rough time for a tile shape: waves of tiles, each bound by its products or by its loads."""
    per_depth = max(block_m * block_n / 2048, (block_m + block_n) / 26)
    waves = -(-problem.tiles(block_m, block_n) // _gpu(problem).sms)
    return (
        waves * (problem.k * per_depth + block_m * block_n / 32 + 300) * (1 + (block_m + block_n) / block_m / block_n)
    )


def _depth(problem: Problem, hopper: bool, area: int) -> int:
    if problem.dtype.itemsize > 2:
        return 16
    if area > 64 * 128:
        return 64
    if hopper:  # a small tile's step is too short to hide its barriers
        return 128 if problem.k >= 512 else 64
    return 64 if min(problem.a.vector(2), problem.b.vector(2)) > 1 else 32  # single elements pass through registers


def default(problem: Problem) -> dict[str, Any]:
    """The tile with the least modelled time, and as many stages as fit."""
    half = problem.dtype.itemsize == 2
    hopper = half and _gpu(problem).hopper and tma_can_reach(problem)
    if hopper:
        shapes = [(128, 256), (128, 128), (64, 256), (64, 128), (128, 64), (64, 64)]
    else:
        sides = (128, 64, 32, 16) if problem.dtype.itemsize <= 4 else (64, 32, 16)
        shapes = list(itertools.product(sides, sides))
    block_m, block_n = min(shapes, key=lambda shape: _cycles(problem, *shape))
    config: dict[str, Any] = {
        "method": "hopper" if hopper else "portable",
        "block_m": block_m,
        "block_n": block_n,
        "block_k": _depth(problem, hopper, block_m * block_n),
        "group": 16 if block_n > block_m else 8,
    }
    room = _gpu(problem).shared_bytes
    stages = [
        n for n in SPACE["stages"] if (hopper or n <= 4) and shared_bytes(config | {"stages": n}, problem) <= room
    ]
    return config | {"stages": stages[-1]}
