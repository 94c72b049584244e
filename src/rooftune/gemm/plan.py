"""From a problem and a config to the launches that compute it: any copies, the product, and any second try."""

import itertools
import math
from collections.abc import Callable

import torch
import triton

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Pointer, bind
from rooftune.core.space import Config
from rooftune.core.workspace import COUNTER_BYTES, SCRATCH_BYTES, workspace
from rooftune.gemm.blocks import view_of
from rooftune.gemm.halves import split_operands
from rooftune.gemm.portable import portable_launch
from rooftune.gemm.problem import Operand, Problem, form_of
from rooftune.gemm.realign import realign
from rooftune.gemm.space import copy_bytes, hopper_consumers, prepared, schedule

Product = Callable[[int, int, int, int, float, float], None]
"""Takes the addresses of c, a, b and the bias, then alpha and beta."""

_LINES_ACROSS, _MOST_HELD = 16, 32768
"""A program that splits float32 takes this many lines where they run across memory, and holds this many values."""


def _realign_launch(problem: Problem, gpu: Gpu, source: Operand, target: Operand) -> Launch:
    source, target = source.stored, target.T if source.column_major else target
    target = target._replace(columns=-(-target.columns // 8) * 8)
    form, columns = form_of(source, 2), min(512, triton.next_power_of_2(target.columns))
    blocks = -(-source.rows // (4096 // columns)), -(-target.columns // columns)
    return bind(
        realign,
        gpu,
        problem.count(source) * math.prod(blocks),
        (Pointer(problem.dtype, source.aligned), Pointer(problem.dtype)),
        *(*blocks, view_of(source, problem.batch, form), view_of(target, problem.batch, (8, "rows"))),
        *(form, 4096 // columns, columns, gpu.hopper),
        launch_pdl=gpu.hopper,
    )


def _split_launch(problem: Problem, gpu: Gpu, halves: Problem) -> Launch:
    programs, views, forms, blocks = [], [], [], []
    longest = triton.next_power_of_2(problem.k)
    narrow = any(form_of(x, 4)[0] < 4 for x in (problem.a, problem.b))  # each load is then code and an address
    held = min(_MOST_HELD >> narrow, _LINES_ACROSS * longest)
    warps = min(16, held // 1024)
    for source, target in ((problem.a, halves.a), (problem.b.T, halves.b.T)):
        form, depth = form_of(source, 4), min(longest, held // (_LINES_ACROSS if source.column_major else 1))
        # Values that are written as they were read need no exchange between the lanes.
        to, per_lane = ((8, "rows"), 8) if source.column_major else ((form[0], "rows"), 4)
        target = target._replace(columns=-(-problem.k // to[0]) * to[0], batch_strides=(target.plane,))
        pieces = min(8, held // (32 * warps * per_lane))  # fewer would spill, and more are slow to compile
        programs.append(problem.count(source) * -(-source.rows // (held // depth)))
        views.append((view_of(source, problem.batch, form), view_of(target, (1,), to)))
        forms.append((form, to))
        blocks.append((held // depth, depth // pieces, pieces, depth >= problem.k))
    pointers = [Pointer(torch.float32, x.aligned) for x in (problem.a, problem.b)]
    pointers += [Pointer(torch.float16)] * 2 + [Pointer(torch.float32)] * 2
    fixed = programs[1], *views, forms[0][0], forms[1][0], forms[0][1], forms[1][1], *blocks, gpu.hopper
    return bind(
        split_operands,
        gpu,
        sum(programs),
        pointers,
        *fixed,
        num_warps=warps,
        maxnreg=80 if warps <= 8 else 128,
        launch_pdl=gpu.hopper,
    )


def _second_try(problem: Problem, gpu: Gpu, config: Config) -> Launch:
    """Plain float32 products for the tiles that the halves left in doubt."""
    rows = config["block_m"] // (hopper_consumers(config) if config["method"] == "hopper" else 1)
    plain = {
        **config,
        "method": "portable",
        "operands": "in place",
        "block_m": rows,
        "block_k": 16,
        "stages": 3,
        "split": 1,
    }
    return portable_launch(problem, gpu, Config(plain), only_doubtful=True)


def product(problem: Problem, gpu: Gpu, config: Config) -> Product:
    inner, plan = prepared(problem, config["operands"]), schedule(config, problem)
    if config["method"] == "hopper":
        from rooftune.gemm.hopper_launch import hopper_launch

        multiply = hopper_launch(inner, gpu, config)
    else:
        multiply = portable_launch(inner, gpu, config)
    if inner == problem and not plan.sharers:
        return lambda c, a, b, bias, alpha, beta: multiply(a, b, c, bias, 0, 0, 0, 0, 0, alpha, beta)

    # One temporary holds it all: the partial tiles, the copies of a and b, their summaries, and the doubts.
    pairs, halved = ((problem.a, inner.a), (problem.b, inner.b)), inner.halved
    sizes = [plan.partial_bytes, *copy_bytes(problem, config["operands"])]
    sizes += [8 * problem.count(x) * lines * halved for x, lines in ((problem.a, problem.m), (problem.b, problem.n))]
    sizes += [8 * plan.tiles * halved]
    offsets = itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    _, a_copy, b_copy, a_summary, b_summary, doubts, size = offsets
    realigns = [None if halved or copy == x else _realign_launch(problem, gpu, x, copy) for x, copy in pairs]
    if halved:
        split, again = _split_launch(problem, gpu, inner), _second_try(problem, gpu, config)
    fits_workspace, device = size == a_copy <= SCRATCH_BYTES, gpu.device

    def run(c: int, a: int, b: int, bias: int, alpha: float, beta: float) -> None:
        shared = workspace(gpu) if plan.sharers else None
        counters = 0 if shared is None else shared.data_ptr()
        if fits_workspace:
            return multiply(a, b, c, bias, counters, counters + COUNTER_BYTES, 0, 0, 0, alpha, beta)
        memory = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=device)
        at = memory.data_ptr()
        rest = c, bias, counters, at, at + a_summary, at + b_summary, at + doubts, alpha, beta
        if halved:
            split(a, b, at + a_copy, at + b_copy, at + a_summary, at + b_summary)
            multiply(at + a_copy, at + b_copy, *rest)
            return again(a, b, *rest)
        if realigns[0]:
            realigns[0](a, a := at + a_copy)
        if realigns[1]:
            realigns[1](b, b := at + b_copy)
        multiply(a, b, *rest)

    return run
