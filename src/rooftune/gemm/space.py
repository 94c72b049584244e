"""The configs of a matrix product, what each implies, and the hardware's reasons against some."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rooftune.core.gpu import H100, Gpu
from rooftune.core.workspace import COUNTER_BYTES
from rooftune.gemm.problem import Operand, Problem

Values = Mapping[str, Any]
Test = Callable[[Values, Problem], bool]

SPACE: dict[str, list] = {
    "method": ["hopper", "portable"],
    "operands": ["in place", "realigned", "halves"],
    "block_m": [16, 32, 64, 128, 256],
    "block_n": [16, 32, 64, 128, 256],
    "block_k": [16, 32, 64, 128, 256],
    "stages": [2, 3, 4, 5, 6, 8],
    "split": [1, 2, 3, 4, 6, 8, 12, 16, 32, 64],
    "group": [4, 8, 16],
}

MOST_PARTIAL_BYTES = 40 << 20
LEAST_K_FOR_HALVES = 128


def gpu_for(problem: Problem) -> Gpu:
    """A call on the CPU ignores its config, but refuses the same ones as on the reference card."""
    return problem.gpu or H100


def is_misaligned(x: Operand) -> bool:
    """TMA cannot read rows that start off 16 bytes, and is much slower on rows that start inside a 32-byte sector."""
    stored = x.stored
    return x.vector(2) < 8 or (
        stored.rows > 1 and (not stored.row_stride or (stored.row_stride % 16 > 0 and stored.columns >= 1024))
    )


@functools.lru_cache(maxsize=64)
def prepared(problem: Problem, operands: str) -> Problem:
    """The problem as the product kernel sees it, after any copies."""
    if operands == "halves":
        return problem._replace(a=problem.a.padded(), b=problem.b.padded(), halved=True)
    if operands == "realigned":
        a, b = (x.padded() if is_misaligned(x) else x for x in (problem.a, problem.b))
        return problem._replace(a=a, b=b)
    return problem


class Schedule(NamedTuple):
    tiles: int
    steps: int
    programs: int
    whole: int
    """Tiles that one program does alone."""
    sharers: int
    """Programs that share the other tiles."""
    parts: int
    """The most parts that a tile is cut into."""
    partial_bytes: int


def schedule(config: Values, problem: Problem) -> Schedule:
    tiles, steps = problem.tiles(config["block_m"], config["block_n"]), -(-problem.k // config["block_k"])
    split, sms = config["split"], gpu_for(problem).sms
    tile_bytes = config["block_m"] * config["block_n"] * problem.accumulator.itemsize
    if config["method"] == "portable":
        sharers = tiles * split * (split > 1)
        return Schedule(tiles, steps, tiles * split, tiles * (split == 1), sharers, split, sharers * tile_bytes)
    shared = tiles % sms * (split > 1)
    if not shared:
        return Schedule(tiles, steps, min(tiles, sms), tiles, 0, 1, 0)
    sharers = min(sms, shared * split)
    slots = sharers + shared * (sharers % shared > 0)
    parts = -(-sharers // shared) + (sharers % shared > 0)
    return Schedule(tiles, steps, sms if tiles > sms else sharers, tiles - shared, sharers, parts, slots * tile_bytes)


def hopper_consumers(config: Values) -> int:
    return min(2, config["block_m"] // 64)


def store_columns(config: Values, problem: Problem) -> int:
    """The Hopper kernel writes in strips of 8 KiB: 128 bytes of 64 rows, one period of the swizzle."""
    return 8192 // max(64, config["block_m"] // 2) // problem.out_dtype.itemsize


def _accumulator_words(config: Values, problem: Problem) -> int:
    copies = 3 if config["operands"] == "halves" else problem.accumulator.itemsize // 4
    return config["block_m"] * config["block_n"] * copies


def portable_warps(config: Values, problem: Problem) -> int:
    return 8 if _accumulator_words(config, problem) >= 128 * 128 else 4


def shared_bytes(config: Values, problem: Problem) -> int:
    ring = config["stages"] * (config["block_m"] + config["block_n"]) * config["block_k"] * problem.dtype.itemsize
    if config["method"] == "portable":
        return ring
    strips = 1 if store_columns(config, problem) >= config["block_n"] else 2
    return ring + hopper_consumers(config) * strips * 8192 + 2048


def tma_can_load(problem: Problem) -> bool:
    operands = problem.a, problem.b
    return (
        all(x.vector(2) == 8 and (x.stored.rows == 1 or x.stored.row_stride > 0) for x in operands)
        and len(problem.batch) == 1
        and all(0 < size < 1 << 30 for size in (problem.batches, problem.m, problem.n, problem.k))
    )


def tma_can_store(problem: Problem) -> bool:
    """A TMA store rounds the end of a row up to 16 bytes."""
    per_vector = 16 // problem.out_dtype.itemsize
    c = problem.c
    return c.vector(problem.out_dtype.itemsize) == per_vector and problem.n % per_vector == 0 and not c.column_major


def _split_is_sound(config: Values, problem: Problem) -> bool:
    plan = schedule(config, problem)
    shared = plan.tiles - plan.whole
    counters = shared * (2 if config["method"] == "hopper" else 1)
    return (
        4 * counters <= COUNTER_BYTES
        and plan.partial_bytes <= MOST_PARTIAL_BYTES
        and shared * plan.steps * (plan.sharers + 1) < 1 << 31
    )


def _uses_its_split(config: Values, problem: Problem) -> bool:
    """Beyond the split that fills the card, all would give the same schedule."""
    smaller = SPACE["split"][SPACE["split"].index(config["split"]) - 1]
    shared, sms = problem.tiles(config["block_m"], config["block_n"]) % gpu_for(problem).sms, gpu_for(problem).sms
    return config["split"] == 1 or 0 < shared * smaller < sms


def _when(name: str, value: Any, test: Test) -> Test:
    return lambda config, problem: config[name] != value or test(config, problem)


def _on_half_cores(config: Values, problem: Problem) -> bool:
    return problem.dtype.itemsize == 2 or config["operands"] == "halves"


CONSTRAINTS: dict[str, Test] = {
    "the hopper method needs a Hopper GPU": _when("method", "hopper", lambda _, problem: gpu_for(problem).hopper),
    "the hopper method takes float16 and bfloat16, or float32 as halves": _when("method", "hopper", _on_half_cores),
    f"halves are for float32 at the default precision, and keep its accuracy from K = {LEAST_K_FOR_HALVES} on": _when(
        "operands",
        "halves",
        lambda _, problem: (
            (problem.dtype, problem.precision) == (torch.float32, None) and problem.k >= LEAST_K_FOR_HALVES
        ),
    ),
    "only half-precision operands with misaligned rows are realigned": _when(
        "operands", "realigned", lambda _, p: p.dtype.itemsize == 2 and (is_misaligned(p.a) or is_misaligned(p.b))
    ),
    "a copy of the operands needs one batch stride, and sizes from 1 to 2^30": lambda config, problem: (
        config["operands"] == "in place"
        or (
            len(problem.batch) == 1 and all(0 < n < 1 << 30 for n in (problem.batches, problem.m, problem.n, problem.k))
        )
    ),
    "halves stay accurate for 64 terms in the tensor cores": _when(
        "operands", "halves", lambda config, _: config["block_k"] <= 64
    ),
    "wgmma works on 64 rows, and the 128-byte swizzle on 64 columns and a depth of 64": _when(
        "method", "hopper", lambda config, _: min(config["block_m"], config["block_n"], config["block_k"]) >= 64
    ),
    "a consumer holds one stage while it reads the next, so two would leave none to load": _when(
        "method", "hopper", lambda config, _: config["stages"] >= 3
    ),
    "TMA needs rows that start on 16 bytes, one batch stride and no empty dimension": _when(
        "method", "hopper", lambda config, problem: tma_can_load(prepared(problem, config["operands"]))
    ),
    "the accumulators would not fit in registers": lambda config, problem: (
        _accumulator_words(config, problem)
        <= (
            128 * 256 if problem.dtype.itemsize == 2 else 128 * 128 if config["operands"] != "halves" else 3 * 128 * 128
        )
        and (config["operands"] != "halves" or max(config["block_m"], config["block_n"]) <= 128)
    ),
    "without half-precision tensor cores, a step deeper than 32 spills its operands": lambda config, problem: (
        _on_half_cores(config, problem)
        or config["block_k"] <= 32
        or config["block_m"] * config["block_n"] <= 1024 >= 8 * config["block_k"]
    ),
    "the stages would not fit in shared memory": lambda config, problem: (
        shared_bytes(config, problem) <= gpu_for(problem).shared_bytes
    ),
    "each part of a split tile needs at least one step": lambda config, problem: (
        config["split"] == 1 or config["split"] * config["block_k"] < problem.k + config["block_k"]
    ),
    "a smaller split already fills the card": _when("method", "hopper", _uses_its_split),
    f"a split may have {COUNTER_BYTES // 4} counters and {MOST_PARTIAL_BYTES >> 20} MiB of parts": _split_is_sound,
}
