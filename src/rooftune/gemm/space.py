"""The configs of a matrix product, what each implies, and the hardware's reasons against some."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from rooftune.core import toolchain
from rooftune.core.gpu import H100, Gpu
from rooftune.core.workspace import COUNTER_BYTES
from rooftune.gemm.problem import Operand, Problem

Values = Mapping[str, Any]
Test = Callable[[Values, Problem], bool]

SPACE: dict[str, list] = {
    "method": ["hopper", "portable"],
    "operands": ["in place", "realigned", "halves", "widened"],
    "block_m": [1, 16, 32, 64, 128, 192, 256],
    "block_n": [1, 16, 32, 64, 128, 256],
    "block_k": [16, 32, 64, 128, 256, 4096],
    "stages": [2, 3, 4, 5, 6, 8],
    "split": [1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128],
    "group": [4, 8, 16],
}

MOST_PARTIAL_BYTES = 40 << 20
LEAST_K_FOR_HALVES = 128
PER_LAUNCH = 64
"""The most products of a group whose places travel in one launch's arguments."""


def gpu_for(problem: Problem) -> Gpu:
    """A call on the CPU ignores its config, but refuses the same ones as on the reference card."""
    return problem.gpu or H100


def table_length(count: int) -> int:
    """Each length is another kernel, so a group's table is padded to one of a few."""
    return next(size for size in (4, 16, PER_LAUNCH) if size >= count)


def is_vector(config: Values) -> bool:
    return min(config["block_m"], config["block_n"]) == 1


def in_float64(config: Values, problem: Problem) -> bool:
    return problem.dtype == torch.float64 or config["operands"] == "widened"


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
        # Both run along K, whatever the originals do, so that the split writes whole cache lines.
        a, b = (x._replace(row_stride=2 * x.columns, column_stride=1).padded() for x in (problem.a, problem.b.T))
        return problem._replace(a=a, b=b.T, halved=True)
    if operands == "realigned":
        a, b = (x.padded() if is_misaligned(x) else x for x in (problem.a, problem.b))
        return problem._replace(a=a, b=b)
    return problem


def copy_bytes(problem: Problem, operands: str) -> list[int]:
    """The memory that the copies of a and b take."""
    inner = prepared(problem, operands)
    pairs = (problem.a, inner.a), (problem.b, inner.b)
    return [2 * (1 + inner.halved) * problem.count(x) * copy.plane * (inner.halved or copy != x) for x, copy in pairs]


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
    return {128: 2, 192: 3, 256: 2}.get(config["block_m"], 1)


def store_columns(config: Values, problem: Problem) -> int:
    """The Hopper kernel writes in strips of 128 bytes, one period of the swizzle, where the ring leaves room."""
    return (64 if config["block_m"] == 256 else 128) // problem.out_dtype.itemsize


def slice_of(config: Values, problem: Problem) -> tuple[int, int, int] | None:
    """In the portable kernel, each program of a split tile sums a slice of it. Halves are judged by whole tiles.

    This gives the parts, rounded up to a power of two, and a slice's rows and columns.
    """
    cells, parts = config["block_m"] * config["block_n"], 1 << (config["split"] - 1).bit_length()
    if config["method"] == "hopper" or config["operands"] == "halves" or parts == 1:
        return None
    size = min(cells, max(cells, 2048) // parts)
    return parts, max(1, size // config["block_n"]), min(size, config["block_n"])


def _accumulator_words(config: Values, problem: Problem) -> int:
    copies = {"halves": 3, "widened": 2}.get(config["operands"], problem.accumulator.itemsize // 4)
    if is_vector(config):
        return config["block_m"] * config["block_n"] * config["block_k"] * copies
    return config["block_m"] * config["block_n"] * copies


def portable_warps(config: Values, problem: Problem) -> int:
    return 8 if _accumulator_words(config, problem) >= 128 * 128 * (1 + in_float64(config, problem)) else 4


def shared_bytes(config: Values, problem: Problem) -> int:
    ring = config["stages"] * (config["block_m"] + config["block_n"]) * config["block_k"] * problem.dtype.itemsize
    if config["method"] == "portable":
        return 4096 if is_vector(config) else ring
    staged = config["block_m"] * min(2 * store_columns(config, problem), config["block_n"])
    return ring + staged * problem.out_dtype.itemsize + 2048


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
    counters = shared * (max(2, hopper_consumers(config)) if config["method"] == "hopper" else 1)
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


def _fits_in_registers(config: Values, problem: Problem) -> bool:
    words, halved = _accumulator_words(config, problem), config["operands"] == "halves"
    if halved and max(config["block_m"], config["block_n"]) > 128:
        return False
    if config["method"] == "hopper":
        consumers = hopper_consumers(config)
        return words // (128 * consumers) <= (96 if consumers == 3 else 192 if halved else 128)
    if is_vector(config):
        return words <= 64 * 128
    return (
        words <= (3 if halved else 2 if problem.dtype.itemsize == 2 or in_float64(config, problem) else 1) * 128 * 128
    )


def _at_default_precision(config: Values, problem: Problem) -> bool:
    return (problem.dtype, problem.precision) == (torch.float32, None)


def _on_half_cores(config: Values, problem: Problem) -> bool:
    return problem.dtype.itemsize == 2 or config["operands"] == "halves"


CONSTRAINTS: dict[str, Test] = {
    "the hopper method needs a Hopper GPU": _when("method", "hopper", lambda _, problem: gpu_for(problem).hopper),
    "the hopper method takes float16 and bfloat16, or float32 as halves": _when("method", "hopper", _on_half_cores),
    "from Triton 3.7 the hopper method cannot write float64": _when(
        "method", "hopper", lambda _, problem: toolchain.FLOAT64_DESCRIPTORS or problem.out_dtype != torch.float64
    ),
    f"halves are for float32 at the default precision, and keep its accuracy from K = {LEAST_K_FOR_HALVES} on": _when(
        "operands",
        "halves",
        lambda config, problem: _at_default_precision(config, problem) and problem.k >= LEAST_K_FOR_HALVES,
    ),
    "only float32 at the default precision is widened": _when("operands", "widened", _at_default_precision),
    "a tile of one row or column uses no tensor cores, and reads its operands in place": lambda config, _: (
        not is_vector(config) or (config["operands"], config["stages"]) == ("in place", 2)
    ),
    "a step of 4096 is for dot products, with a tile of one element": _when(
        "block_k", 4096, lambda config, _: config["block_m"] == config["block_n"] == 1
    ),
    "192 rows are for three consumers of the hopper method": _when(
        "block_m", 192, lambda config, _: config["method"] == "hopper"
    ),
    "only half-precision operands with misaligned rows are realigned": _when(
        "operands", "realigned", lambda _, p: p.dtype.itemsize == 2 and (is_misaligned(p.a) or is_misaligned(p.b))
    ),
    "a copy of the operands needs one batch stride, and sizes from 1 to 2^30": lambda config, problem: (
        config["operands"] in ("in place", "widened")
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
    "the accumulators would not fit in registers": _fits_in_registers,
    "without half-precision tensor cores, a step deeper than 32 spills its operands": lambda config, problem: (
        _on_half_cores(config, problem)
        or is_vector(config)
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
