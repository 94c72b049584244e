"""A group of like products as a batch for the Hopper kernel, whose matrices lie anywhere in memory."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch
from rooftune.core.space import Config
from rooftune.gemm import rule, trial
from rooftune.gemm.api import matmul
from rooftune.gemm.problem import Operand, Problem
from rooftune.gemm.space import PER_LAUNCH, tma_can_load, tma_can_store

_ALLOCATION = 512
"""PyTorch's allocations start on multiples of this. The larger the unit of a table, the further it reaches."""


def as_batch(pairs: Sequence[tuple[Operand, Operand]], dtype: torch.dtype, gpu: Gpu | None) -> Problem | None:
    """The problem of one launch, if the Hopper kernel can take these products."""
    if not (gpu and gpu.hopper and dtype.itemsize == 2 and len(set(pairs)) == 1):
        return None
    (left, right), count = pairs[0], min(len(pairs), PER_LAUNCH)
    result = Operand(left.rows, right.columns, right.columns, 1, (0,), True)
    a, b, c = (x._replace(batch_strides=(_ALLOCATION,)) for x in (left, right, result))
    problem = Problem(gpu, dtype, (count, c.rows, c.columns), (count,), a, b, c, False, dtype)
    return problem if tma_can_load(problem) and tma_can_store(problem) else None


def _config(problem: Problem) -> Config:
    return Config(rule.default(problem, {"method": "hopper", "operands": "in place", "split": 1}))


def is_trusted(problem: Problem) -> bool:
    return trial.is_trusted(problem, _config(problem), matmul)


def batched_products(problem: Problem, gpu: Gpu, otherwise: Callable[[], Launch]) -> Launch:
    """A launch that takes the lists of the addresses of a, b and c. `otherwise` serves those too far apart."""
    from rooftune.gemm.hopper_launch import scattered_launch

    config = _config(problem)

    @functools.cache
    def launch(count: int, unit: int) -> Callable[..., bool]:
        return scattered_launch(problem._replace(batch=(count,)), gpu, config, unit)

    def run(*sides: Sequence[int]) -> None:
        for start in range(0, len(sides[0]), PER_LAUNCH):
            a, b, c = (side[start : start + PER_LAUNCH] for side in sides)
            if not launch(len(a), 16 if math.gcd(*a, *b, *c) % _ALLOCATION else _ALLOCATION)(a, b, c):
                return otherwise()(*sides)

    return run
