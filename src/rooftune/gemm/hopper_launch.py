"""Descriptors and arguments for the Hopper kernel."""

from collections.abc import Callable, Sequence

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Tiles, bind
from rooftune.core.space import Config
from rooftune.gemm.arguments import shared_constants, shared_leading
from rooftune.gemm.hopper import hopper_matmul
from rooftune.gemm.problem import Operand, Problem
from rooftune.gemm.space import hopper_consumers, schedule, store_columns, table_length, tma_can_store

_MOST_PLACES = (1 << 30) - 2


def _tiles(problem: Problem, x: Operand, block: tuple[int, int], is_output: bool = False) -> Tiles:
    stored, halves = x.stored, 1 if is_output else 1 + problem.halved
    row_stride = stored.row_stride if stored.rows > 1 else -(-stored.columns // 8) * 8
    step = x.batch_strides[0] or (x.plane if halves == 2 else row_stride)
    shape = ((problem.batches if x.batch_strides[0] else 1) * halves, stored.rows, stored.columns)
    dtype = problem.out_dtype if is_output else problem.operand_dtype
    return Tiles(dtype, shape, (step, row_stride, 1), (1, *(block[::-1] if x.column_major else block)))


def _descriptors(problem: Problem, config: Config) -> list[Tiles]:
    rows, depth = config["block_m"] // hopper_consumers(config), config["block_k"]
    strip = (rows, store_columns(config, problem))
    return [
        _tiles(problem, problem.a, (rows, depth)),
        _tiles(problem, problem.b, (depth, config["block_n"])),
        # An output that TMA cannot write still lends its strips' shape and layout to a descriptor, which is never used.
        _tiles(problem, problem.c, strip, True)
        if tma_can_store(problem)
        else Tiles(problem.out_dtype, (1, 1, 8), (8, 8, 1), (1, *strip)),
    ]


def _bind(problem: Problem, gpu: Gpu, config: Config, descriptors: list[Tiles], places: int) -> Launch:
    plan, consumers = schedule(config, problem), hopper_consumers(config)
    block_m, block_n = config["block_m"], config["block_n"]
    tile = block_m // consumers, block_n, config["block_k"], consumers, 1 + problem.halved
    return bind(
        hopper_matmul,
        gpu,
        plan.programs,
        [*descriptors, *shared_leading(problem), ((3,) * places,) * 3],
        *shared_constants(problem),
        *(plan.tiles, plan.whole, plan.sharers, plan.steps, -(-problem.m // block_m), -(-problem.n // block_n)),
        config["group"],
        (*tile, problem.a.column_major, problem.b.column_major),
        *(config["stages"], plan.sharers > 0, tma_can_store(problem)),
        launch_pdl=True,
    )


def hopper_launch(problem: Problem, gpu: Gpu, config: Config) -> Launch:
    """A launch that takes the addresses of a, b and c, and then the shared arguments."""
    launch, by_tma = _bind(problem, gpu, config, _descriptors(problem, config), 0), tma_can_store(problem)
    return lambda a, b, c, *shared: launch(a, b, c if by_tma else a, c, *shared, ((), (), ()))


def scattered_launch(problem: Problem, gpu: Gpu, config: Config, unit: int) -> Callable[..., bool]:
    """A launch for a batch of separate buffers. It takes the lists of their addresses, which are multiples of `unit`.

    To TMA, memory is one batch of overlapping matrices that start `unit` bytes apart, and a table picks those that are
    real. The launch returns False, and does nothing, if the buffers lie too far apart for that.
    """
    descriptors = [
        x._replace(shape=(_MOST_PLACES, *x.shape[1:]), strides=(unit // x.dtype.itemsize, *x.strides[1:]))
        for x in _descriptors(problem, config)
    ]
    length = table_length(problem.batches)
    launch, padding = _bind(problem, gpu, config, descriptors, length), (3,) * (length - problem.batches)

    def run(*sides: Sequence[int]) -> bool:
        bases = [min(side) for side in sides]
        if any(max(side) - base >= unit * _MOST_PLACES for side, base in zip(sides, bases, strict=True)):
            return False
        places = [
            (*[(address - base) // unit * 2 + 3 for address in side], *padding)
            for side, base in zip(sides, bases, strict=True)
        ]
        launch(*bases, 0, 0, 0, 0, 0, 0, 0, 1.0, 0.0, tuple(places))
        return True

    return run
