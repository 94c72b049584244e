"""A model of a config's device time, which the default rule ranks by.

Some costs add up, and others overlap in groups. Their weights were fitted to 7000 timings of the rule's candidates for
335 problems on an H200: first to the logarithms of the times, and then to rank each problem's best first. The rule's
pick for a problem left out of the fit takes 6% longer than the best candidate, on average.
"""

import functools
import math
from typing import NamedTuple

from rooftune.core import toolchain
from rooftune.gemm.problem import Operand, Problem, form_of
from rooftune.gemm.space import (
    Schedule,
    Values,
    gpu_for,
    in_float64,
    is_misaligned,
    is_vector,
    portable_warps,
    prepared,
    schedule,
    shared_bytes,
    tma_can_store,
)

Terms = dict[str, float]

WEIGHTS: dict[str, tuple[float, ...]] = {
    "launch": (1.71, 1.05, 1.7, 1, 1),
    "waves": (0.167, 0.00108, 0.00696, 0.0362, 0.00386),
    "set-ups": (0.167, 0.129, 0.0731, 0.0779, 0.00151),
    "stores": (0.377, 0.208, 0.0617, 0.0969, 27.9),
    "narrow stores": (0.663, 0.152, 0.0319, 0.786, 0.407),
    "first loads": (0.0428, 0.569, 0.599, 0.808, 0.00539),
    "spills": (0, 0.693, 1.97, 0, 0),
    "rows to store": (0.265, 0.00134, 0.768, 0.0312, 0.00887),
    "split": (2.11, 0.911, 1.32, 1.71, 0.939),
    "parts that share an SM": (0, 0.198, 0.282, 0.0533, 0.217),
    "uneven slices": (0, 0.0182, 0.0248, 0.214, 0.0142),
    "parts to sum": (0.334, 0.972, 1.28, 1.4, 30.4),
    "partial tiles": (0.223, 0.23, 0.00253, 0.0709, 8.51),
    "steps out of phase": (0.438, 0, 0, 0, 0),
    "copies": (0.781, 0.781, 0.781, 0.781, 0.781),
    "copied": (0.552, 0, 0, 0, 0),
    "halved": (0.587, 0.587, 0.587, 0.587, 0.587),
    "long lines to halve": (2.27, 2.27, 2.27, 2.27, 2.27),
    "tiles to unscale": (1.85, 1.85, 1.85, 1.85, 1.85),
    "products": (0.0714, 0.0017, 0.012, 0.145, 1.28),
    "small products": (0, 0.426, 0.0787, 0.062, 1.28),
    "operands to the cores": (4.04, 7.14, 5.47, 0.213, 21.9),
    "operands along K": (0.714, 1.95, 0.247, 100, 5.33),
    "narrow loads": (0, 0.0498, 0.552, 0.231, 0.862),
    "steps": (0.000478, 0.0811, 0.183, 0.00164, 0.00526),
    "lines": (0.366, 0.263, 0.137, 0.528, 0.121),
    "lines astride sectors": (0.733, 0.0618, 0.228, 1.19, 0.259),
    "waits": (0.897, 0.275, 0.073, 0.168, 0.662),
    "steps in sequence": (0.00735, 0.0686, 0.044, 0.0421, 0.331),
    "lines between waits": (0.00449, 0.0335, 0.0129, 0.591, 0.0179),
    "work between waits": (0.000812, 0.3, 6.98, 5.53, 80.8),
    "waits for narrow loads": (0, 0.31, 0.0244, 0.207, 0.0103),
    "narrow loads between waits": (0, 0.708, 0.0546, 0.179, 0.0223),
    "power": (0.15, 0.15, 4.01, 2.61, 6.74),
    "L2 traffic": (0.66, 1.61, 0.00721, 2.54, 0.0908),
    "memory": (0.193, 0.19, 0.19, 0.3, 0.19),
    "results": (0.00921, 0.0754, 0.208, 0.6, 0.133),
    "short runs": (0.255, 0.00241, 0.00206, 0.163, 0.000228),
}
"""Microseconds per unit of each term: in the Hopper kernel, and in the portable one on half-precision tensor cores,
on float64 ones, in plain float32, and with a tile of one row or column."""


class Loads(NamedTuple):
    """What one step reads of one operand."""

    lines: float
    """The cache lines that it touches. Each is a request, however little of it is used."""
    astride: float
    """Those, if rows start inside a sector."""
    narrow: float
    """The loads, if they are too narrow to be copied ahead."""
    short: float
    """How far the pieces of rows fall short of what memory delivers best."""


@functools.lru_cache(maxsize=8)  # a tile's splits ask for the same
def _loads(x: Operand, side: int, depth: int, size: int, hopper: bool) -> Loads:
    """`x` is [side, K]."""
    block = min(side, x.rows), min(depth, x.columns)
    rows, length = block[::-1] if x.column_major else block
    stored, vector = x.stored, form_of(x, size)[0]
    pitch, run = stored.row_stride * size * (stored.rows > 1), length * size * max(1, stored.column_stride)
    short = 0 if pitch <= run else min(1, 64 / max(run, 1))
    if hopper and run > 128:  # TMA takes 128 bytes of a row at a time
        rows, run = rows * -(-run // 128), 128
    step = math.gcd(pitch, 128, (side if x.column_major else depth) * size)
    lines = rows * (
        run / 128 if pitch == run and not hopper else min(length, -(-run // step) * step / 128 + 1 - step / 128)
    )
    narrow = not hopper and vector * size < 16
    return Loads(lines, lines * (pitch % 32 > 0), narrow * side * depth / vector, short)


def _kind(config: Values, problem: Problem) -> int:
    if config["method"] == "hopper" or is_vector(config):
        return 4 * is_vector(config)
    on_half_cores = problem.dtype.itemsize == 2 or config["operands"] == "halves" or problem.precision == "tf32"
    return 1 if on_half_cores else 2 if in_float64(config, problem) else 3


class Share(NamedTuple):
    """The work of the busiest SM."""

    turns: int
    """Its tiles, or parts of tiles."""
    waves: int
    """Those that follow each other. Several may be resident at once."""
    steps: int
    in_sequence: int
    shared_steps: float = 0
    spilled_words: float = 0


def _share(config: Values, problem: Problem, plan: Schedule, narrow_loads: float) -> Share:
    gpu = gpu_for(problem)
    if config["method"] == "hopper":
        whole, shared = -(-plan.whole // gpu.sms), (plan.tiles - plan.whole) / max(plan.sharers, 1) * plan.steps
        turns, steps = whole + (plan.sharers > 0), whole * plan.steps + math.ceil(shared)
        return Share(turns, turns, steps, steps, shared)
    cells = config["block_m"] * config["block_n"] * (config["block_k"] if is_vector(config) else 1)
    threads = 32 * portable_warps(config, problem)
    # A narrow load holds its value and its address.
    registers = 64 + (cells * (1 + in_float64(config, problem)) + 3 * narrow_loads) / threads
    resident = max(1, min(gpu.shared_bytes // shared_bytes(config, problem), int(65536 / threads / registers)))
    turns, each = -(-plan.programs // gpu.sms), -(-plan.steps // plan.parts)
    waves = -(-turns // resident)
    return Share(turns, waves, turns * each, waves * each, spilled_words=max(0, registers - 255) * threads)


def _copying(config: Values, problem: Problem) -> Terms:
    """What happens before the product."""
    halved, realigned = config["operands"] == "halves", config["operands"] == "realigned"
    copies = [x for x in (problem.a, problem.b.T) if halved or (realigned and is_misaligned(x))]
    megabytes = sum(map(problem.elements, copies)) * problem.dtype.itemsize / 1e6
    in_one_program = (problem.k / (1 if x.column_major else 16) / form_of(x, 4)[0] ** 0.5 for x in copies)
    return {
        "copies": len(copies),
        "copied": megabytes * realigned,
        "halved": megabytes * halved,
        "long lines to halve": max(in_one_program) / 1e3 if halved else 0,
    }


def _cost_of_a_product(config: Values, problem: Problem) -> int:
    """Against the usual one on the same cores. Triton's smaller float64 instruction runs at half the rate on Hopper."""
    if in_float64(config, problem) and gpu_for(problem).hopper and not is_vector(config):
        return 16 // toolchain.FLOAT64_MMA_ROWS
    return 3 if config["operands"] == "halves" else 2 if problem.precision == "tf32" else 1


def terms(config: Values, problem: Problem) -> list[Terms]:
    """The costs that add up, and then the groups that overlap. Most are those of the busiest SM."""
    gpu, plan, inner = gpu_for(problem), schedule(config, problem), prepared(problem, config["operands"])
    m, n, k, hopper = config["block_m"], config["block_n"], config["block_k"], config["method"] == "hopper"
    size, split, halves = problem.dtype.itemsize, plan.sharers > 0, 1 + inner.halved
    a, b = (_loads(x, side, k, size // halves, hopper) for x, side in ((inner.a, m), (inner.b.T, n)))
    narrow = a.narrow + b.narrow
    turns, waves, steps, in_sequence, shared_steps, spilled = _share(config, problem, plan, narrow)
    streaming = hopper and split and plan.sharers % (plan.tiles - plan.whole) > 0
    a_total, b_total, c_total = (problem.elements(x) / 1e6 for x in (problem.a, problem.b, problem.c))
    per_step = m * n * k * _cost_of_a_product(config, problem) / 1e6
    lines, stores = steps * halves * (a.lines + b.lines) / 1e3, turns * m * n * problem.out_dtype.itemsize / 2e4
    along_k = sum(side * (not x.column_major) for x, side in ((inner.a, m), (inner.b.T, n)))
    adding = {
        "launch": 1.0,
        "waves": waves,
        "set-ups": turns,
        "stores": stores,
        "narrow stores": stores * (not tma_can_store(problem)),
        "first loads": waves * (m + n) * k * size / 1e4,
        "spills": steps * spilled / 1e4,
        "rows to store": turns * min(m, problem.m) * (problem.c.row_stride * problem.out_dtype.itemsize % 32 > 0) / 100,
        "split": split * waves,
        "parts that share an SM": (not hopper and split and turns > 1) * lines,
        "uneven slices": not hopper and plan.parts & (plan.parts - 1) > 0,
        "parts to sum": split * m * n * (plan.parts if hopper else turns) / 1e4,
        "partial tiles": plan.partial_bytes / 1e6,
        "steps out of phase": streaming * shared_steps * lines / max(steps, 1),
        **_copying(config, problem),
        "tiles to unscale": inner.halved * stores,
    }
    return [
        adding,
        {
            "products": steps * per_step,
            "small products": steps * per_step * (min(m, n) < 64),
            "operands to the cores": steps * (m + n * max(1, m // 64)) * k * size / 1e6,
            "operands along K": steps * along_k * k * size / 1e6,
            "narrow loads": steps * narrow / 1e4,
            "steps": steps,
        },
        {"lines": lines, "lines astride sectors": steps * (a.astride + b.astride) / 1e3},
        {
            "waits": in_sequence / config["stages"],
            "steps in sequence": in_sequence,
            "lines between waits": in_sequence * (a.lines + b.lines) / 1e3,
            "work between waits": in_sequence * per_step,
            "waits for narrow loads": in_sequence * (narrow > 0),
            "narrow loads between waits": in_sequence * narrow / 1e4,
        },
        {"power": plan.tiles * plan.steps * per_step / gpu.sms, "L2 traffic": lines * min(1, plan.programs / gpu.sms)},
        {
            "memory": (a_total + b_total) * size,
            "results": c_total * problem.out_dtype.itemsize,
            "short runs": a_total * size * a.short + b_total * size * b.short,
        },
    ]


def microseconds(config: Values, problem: Problem) -> float:
    kind = _kind(config, problem)
    adding, *groups = (
        sum(WEIGHTS[name][kind] * amount for name, amount in group.items()) for group in terms(config, problem)
    )
    return adding + sum(time**4 for time in groups) ** 0.25
