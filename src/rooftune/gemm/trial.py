"""A small product like a given one, on which a config can show that it is right. See core/trust.py."""

import math
from collections.abc import Callable
from typing import Any

import torch

from rooftune.core import trust
from rooftune.core.declaration import Call
from rooftune.core.space import Config
from rooftune.gemm.activations import BUILT_IN
from rooftune.gemm.problem import Operand, Problem
from rooftune.gemm.reference import in_pytorch


def _shrunk(size: int, most: int) -> int:
    """Triton compiles one kernel for all sizes that are alike modulo 16."""
    return min(size, most + size % 16)


def small_call(problem: Problem, config: Config) -> Call:
    """It has a few tiles with ragged edges, enough of K to reuse each stage, and the same layouts and epilogue."""
    assert problem.gpu is not None
    device, batches = problem.gpu.device, min(problem.batches, 2)
    m, n = _shrunk(problem.m, 2 * config["block_m"] + 16), _shrunk(problem.n, 2 * config["block_n"] + 16)
    k = _shrunk(problem.k, (config["stages"] + 2) * config["split"] * config["block_k"] + 16)
    generator = torch.Generator(device).manual_seed(0)

    def like(x: Operand, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        lines, length = (columns, rows) if x.column_major else (rows, columns)
        pitch = length + (x.stored.row_stride - length) % 64
        count, plane = batches if any(x.batch_strides) else 1, -(-lines * pitch // 64) * 64
        memory = torch.randn(count * plane + 1, generator=generator, device=device, dtype=dtype)
        stored = memory.as_strided((count, lines, length), (plane, pitch, 1), 0 if x.aligned else 1)
        return stored.mT if x.column_major else stored

    a, b = like(problem.a, m, k, problem.dtype), like(problem.b, k, n, problem.dtype)
    options: dict[str, Any] = {"out_dtype": problem.out_dtype, "precision": problem.precision}
    options |= {"alpha": 0.5 if problem.scaled else 1, "beta": 2 if problem.accumulating else 0}
    if (bias := problem.bias) and problem.bias_dtype:
        shape = m if bias.row_stride else 1, n if bias.column_stride else 1
        options["bias"] = torch.randn(shape, generator=generator, device=device, dtype=problem.bias_dtype)
    if problem.activation and problem.activation.name in BUILT_IN:
        options["activation"] = problem.activation.name
    return Call(a.expand(batches, m, k), b, out=like(problem.c, m, n, problem.out_dtype), **options)


def error_in_trial(problem: Problem, config: Config, matmul: Callable[..., torch.Tensor]) -> tuple[float, float]:
    call = small_call(problem, config)
    wide: Any = {name: x.double().clone() if isinstance(x, torch.Tensor) else x for name, x in call.kwargs.items()}
    a, b = (x.double() for x in call.args)
    result, expected = call.to(matmul, config=config), in_pytorch(a, b, **wide)
    # One output may be small by chance, and an activation may flatten all, so the terms' size is the measure.
    size = math.sqrt(expected.numel() * a.shape[-1])
    return float(torch.linalg.vector_norm(result - expected)) / size, 8 * problem.tolerance()


def is_trusted(problem: Problem, config: Config, matmul: Callable[..., torch.Tensor]) -> bool:
    gpu = problem.gpu
    if gpu is None or config["method"] == "portable" or trust.proven(gpu):
        return True
    layouts = tuple((x.column_major, x.vector(problem.dtype.itemsize)) for x in (problem.a, problem.b, problem.c))
    epilogue = problem.bias_dtype, problem.activation, problem.scaled, problem.accumulating
    key = config, problem.dtype, problem.out_dtype, problem.precision, problem.batches > 1, layouts, epilogue
    return trust.passes(gpu, "the Hopper matrix product", key, lambda: error_in_trial(problem, config, matmul))
