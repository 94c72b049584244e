"""A model of a config's device time, which the default rule ranks by.

Some costs add up and others overlap. Their weights were fitted to 5000 timings of the rule's candidates on an H200:
the benchmark cases and 170 other problems, first by least squares and then to rank each problem's best first.
"""

from rooftune.gemm.problem import Operand, Problem, form_of
from rooftune.gemm.space import (
    Values,
    gpu_for,
    is_misaligned,
    portable_warps,
    prepared,
    schedule,
    shared_bytes,
    tma_can_store,
)

Terms = dict[str, float]

WEIGHTS: dict[str, tuple[float, float, float]] = {
    "launch": (2.23, 1.13, 2.35),
    "waves": (0.331, 0.777, 0.0224),
    "stores": (0.166, 0.533, 1.91),
    "narrow stores": (0.662, 0.906, 0.223),
    "narrow loads": (0.223, 0.606, 0.223),
    "waits for narrow loads": (0.223, 0.323, 0.223),
    "loads astride sectors": (5.02, 5.41, 0.223),
    "split": (1.16, 1.28, 0.0832),
    "parts to sum": (0.467, 0.492, 0.409),
    "partial tiles": (0.527, 0.677, 1.28),
    "steps out of phase": (4.31, 0.223, 0.223),
    "copies": (1.73, 2.63, 0.223),
    "copied": (0.557, 0.839, 0.223),
    "small products": (0.223, 0.484, 2.35),
    "products": (0.268, 0.12, 5.54),
    "operands to the cores": (4.97, 14.3, 23.5),
    "loads": (6, 14, 0.273),
    "steps": (0.128, 0.19, 0.306),
    "L2 traffic": (10, 4.25, 2.93),
    "memory": (0.242, 0.0628, 0.145),
}
"""Microseconds per unit of each term: in the Hopper kernel, the portable one in half precision, and the rest."""


def _slowness(x: Operand, problem: Problem, hopper: bool) -> tuple[bool, bool]:
    """Whether an operand is read in narrow pieces, and whether its rows start inside a sector."""
    size = problem.operand_dtype.itemsize
    narrow = not hopper and form_of(x, size)[0] * size < min(16, 4 * size)
    return narrow, not narrow and x.stored.rows > 1 and x.stored.row_stride * size % 32 > 0


def terms(config: Values, problem: Problem) -> tuple[int, Terms, Terms]:
    """The kind of kernel, the costs that add up, and those that overlap. Most are those of the busiest SM."""
    gpu, plan, inner = gpu_for(problem), schedule(config, problem), prepared(problem, config["operands"])
    m, n, k, hopper = config["block_m"], config["block_n"], config["block_k"], config["method"] == "hopper"
    size, split = problem.dtype.itemsize, plan.sharers > 0
    if hopper:
        shared = (plan.tiles - plan.whole) / max(plan.sharers, 1)
        turns = waves = -(-plan.whole // gpu.sms) + split
        steps = in_sequence = (turns - split + shared) * plan.steps
    else:
        by_registers = 65536 // (m * n * problem.accumulator.itemsize // 4 + 2048 * portable_warps(config, problem))
        resident = max(1, min(gpu.shared_bytes // shared_bytes(config, problem), by_registers))
        turns, each = -(-plan.programs // gpu.sms), -(-plan.steps // plan.parts)
        waves = -(-turns // resident)
        steps, in_sequence = turns * each, waves * each
    (a_narrow, a_astride), (b_narrow, b_astride) = (_slowness(x, inner, hopper) for x in (inner.a, inner.b))
    a_bytes, b_bytes = (steps * min(side, whole) * k * size / 1e6 for side, whole in ((m, problem.m), (n, problem.n)))
    a_total, b_total = (problem.elements(x) * size / 1e6 for x in (problem.a, problem.b))
    copies = [
        total
        for total, x in ((a_total, problem.a), (b_total, problem.b))
        if inner.halved or (config["operands"] == "realigned" and is_misaligned(x))
    ]
    products = steps * m * n * k * (3 if inner.halved else 1) / 1e6
    adding = {
        "launch": 1.0,
        "waves": waves,
        "stores": turns * m * n / 1e4,
        "narrow stores": turns * m * n / 1e4 * (not tma_can_store(problem)),
        "narrow loads": steps * k * (m * a_narrow + n * b_narrow) / 1e4,
        "waits for narrow loads": in_sequence * (a_narrow or b_narrow),
        "loads astride sectors": a_bytes * a_astride + b_bytes * b_astride,
        "split": split,
        "parts to sum": split * plan.parts * m * n / 1e4,
        "partial tiles": plan.partial_bytes / 1e6,
        "steps out of phase": (hopper and split and plan.sharers % (plan.tiles - plan.whole) > 0)
        * (a_bytes + b_bytes)
        / max(turns, 1),
        "copies": len(copies),
        "copied": sum(copies),
        "small products": products * (min(m, n) < 64 or size == 8),
    }
    overlapping = {
        "products": products,
        "operands to the cores": steps * (m + n * max(1, m // 64)) * k * size / 1e6,
        "loads": a_bytes + b_bytes,
        "steps": in_sequence,
        "L2 traffic": (a_bytes + b_bytes) * min(1, plan.programs / gpu.sms),
        "memory": a_total + b_total + problem.elements(problem.c) * problem.out_dtype.itemsize / 1e6,
    }
    return 0 if hopper else 1 if problem.dtype.itemsize == 2 or inner.halved else 2, adding, overlapping


def microseconds(config: Values, problem: Problem) -> float:
    kind, adding, overlapping = terms(config, problem)
    together = sum((WEIGHTS[name][kind] * amount) ** 4 for name, amount in overlapping.items()) ** 0.25
    return together + sum(WEIGHTS[name][kind] * amount for name, amount in adding.items())
