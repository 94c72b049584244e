"""The arguments that both product kernels take after a and b."""

from typing import Any

import torch

from rooftune.core.launch import Pointer
from rooftune.gemm import epilogue
from rooftune.gemm.blocks import view_of
from rooftune.gemm.problem import Operand, Problem, form_of
from rooftune.gemm.space import SPACE


def shared_leading(problem: Problem) -> list[Any]:
    """c, the bias, the counters, the partial tiles, the two summaries of halves, the doubts, alpha and beta."""
    counters, floats = Pointer(torch.int32), Pointer(torch.float32)
    c, bias = Pointer(problem.out_dtype, problem.c.aligned), Pointer(problem.bias_dtype or problem.out_dtype, False)
    return [c, bias, counters, Pointer(problem.accumulator), floats, floats, counters, 0.0, 0.0]


def _variation(bias: Operand) -> str:
    if not bias.row_stride:
        return "by column"
    return "by element" if bias.column_stride else "by row"


def shared_constants(problem: Problem) -> tuple:
    form, bias = form_of(problem.c, problem.out_dtype.itemsize), problem.bias
    varies = "" if bias is None else _variation(bias)
    kernel = problem.activation and (problem.activation.kernel or getattr(epilogue, problem.activation.name))
    # Rounding K up to whole steps must not overflow, and from 2^31 on it has 64 bits. The views say where it ends.
    k = max(problem.k, 1 << 31) if problem.k > (1 << 31) - max(SPACE["block_k"]) else problem.k
    return (
        *(view_of(problem.c, problem.batch, form), view_of(bias or problem.c, problem.batch)),
        *(problem.m, problem.n, k, int(any(problem.a.batch_strides)), int(any(problem.b.batch_strides))),
        *(form, (problem.scaled, problem.accumulating, varies), kernel),
    )
