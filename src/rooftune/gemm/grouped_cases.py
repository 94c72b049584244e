"""Benchmark cases and peers for `grouped_matmul`."""

import ctypes
import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rooftune.core.declaration import Peer
from rooftune.core.sizes import DTYPES as NAMED_DTYPES
from rooftune.core.sizes import parse_size
from rooftune.gemm.problem import DTYPES

Tensor = torch.Tensor
FOLDER = Path(__file__).parent
BENCHMARKS = ("8x512x512x512:fp16", "8x1024x1024x2048:fp16", "64x128x128x512:bf16", "16x512x2048x1024:bf16:ragged")
CHECKS = ("3x40x72x24:fp16:ragged", "2x17x9x33:fp32")


def _build(shape: list[int], dtype: torch.dtype, ragged: bool) -> tuple[list[Tensor], list[Tensor]]:
    count, m, n, k = shape
    rows = random.Random(0).choices(range(1, m + 1), k=count) if ragged else [m] * count
    return [torch.randn(m, k, dtype=dtype) for m in rows], [torch.randn(k, n, dtype=dtype) for _ in rows]


def sized(text: str) -> Callable[[], tuple]:
    """In a ragged group, M is the most rows that a matrix may have."""
    shape, words = parse_size(text)
    dtypes = [NAMED_DTYPES.get(word) for word in words if word != "ragged"] or [torch.float16]
    if len(shape) != 4 or len(dtypes) > 1 or dtypes[0] is None or dtypes[0] not in DTYPES:
        raise ValueError("a grouped_gemm size is COUNTxMxNxK[:fp16|bf16|fp32|fp64][:ragged], such as 8x512x512x64")
    return functools.partial(_build, shape, dtypes[0], "ragged" in words)


def loop(a: Sequence[Tensor], b: Sequence[Tensor]) -> list[Tensor]:
    return [x @ y for x, y in zip(a, b, strict=True)]


def _pointer_arrays(a: Sequence[Tensor], b: Sequence[Tensor], **_: Any) -> Callable[..., list[Tensor]]:
    """cublasGemmBatchedEx, with its results made beforehand, and its arrays of pointers once for each set of inputs."""
    same = len({(x.shape, y.shape) for x, y in zip(a, b, strict=True)}) == 1
    if not (same and a[0].is_cuda and a[0].itemsize == 2 and all(x.is_contiguous() for x in (*a, *b))):
        raise ValueError("it is set up for dense half-precision matrices of one size")
    (m, k), n, kind = a[0].shape, b[0].shape[1], 2 if a[0].dtype == torch.float16 else 14
    results = list(a[0].new_empty(len(a), m, n))
    one, zero = (ctypes.pointer(ctypes.c_float(x)) for x in (1, 0))
    batched = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}").cublasGemmBatchedEx
    known: dict[int, tuple[Tensor, tuple]] = {}

    def run(a: Sequence[Tensor], b: Sequence[Tensor]) -> list[Tensor]:
        if a[0].data_ptr() not in known:
            table = torch.tensor([[x.data_ptr() for x in side] for side in (b, a, results)], device=a[0].device)
            first, second, third = (ctypes.c_void_p(row.data_ptr()) for row in table)
            known[a[0].data_ptr()] = (
                table,
                (n, m, k, one, first, kind, n, second, kind, k, zero, third, kind, n, len(a)),
            )
        if status := batched(
            ctypes.c_void_p(torch.cuda.current_blas_handle()), 0, 0, *known[a[0].data_ptr()][1], 68, -1
        ):
            raise RuntimeError(f"cublasGemmBatchedEx failed with status {status}")
        return results

    return run


PEERS = {
    "torch.matmul loop": Peer(loop),
    "cuBLAS batched": Peer(lambda a, b, *, prepared: prepared(a, b), prepare=_pointer_arrays),
}
