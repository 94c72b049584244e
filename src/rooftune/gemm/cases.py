"""Benchmark cases for the matrix product."""

import functools
from collections.abc import Callable

import torch

from rooftune.core.sizes import DTYPES as NAMED_DTYPES
from rooftune.core.sizes import parse_size
from rooftune.gemm.problem import DTYPES

BENCHMARKS = (
    "hopper/2048x2048x8192:fp16:tn",
    *(f"hopper/4096x4096x4096:{dtype}:nt" for dtype in ("fp16", "bf16")),
    *(f"hopper/8192x8192x8192:{dtype}:nn" for dtype in ("fp16", "bf16")),
    *(f"batched/{batch}x{size}:fp16:nn" for size in ("512x512x512", "1024x1024x2048") for batch in (1, 2, 4, 8)),
)
CHECKS = ("136x264x200:fp16:tn", "2x72x136x72:bf16:nt", "33x470x9:fp16:nn", "40x24x50:fp32:tt", "20x30x40:fp64:nn")


def _matrix(batch: list[int], rows: int, columns: int, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    if transposed:
        return torch.randn((*batch, columns, rows), dtype=dtype).mT
    return torch.randn((*batch, rows, columns), dtype=dtype)


def _build(shape: list[int], dtype: torch.dtype, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    *batch, m, n, k = shape
    batch = [] if batch == [1] else batch
    return _matrix(batch, m, k, layout[0] == "t", dtype), _matrix(batch, k, n, layout[1] == "t", dtype)


def sized(text: str) -> Callable[[], tuple]:
    """The case named [BATCHx]MxNxK[:DTYPE][:LAYOUT]. In the layout, t marks an operand stored transposed."""
    usage = "a gemm size is [BATCHx]MxNxK[:fp16|bf16|fp32|fp64][:nn|nt|tn|tt], such as 1000x2000x512:bf16:nt"
    shape, words = parse_size(text.rpartition("/")[2])
    dtype, layout = torch.float16, "nn"
    for word in words:
        if word in ("nn", "nt", "tn", "tt"):
            layout = word
        elif NAMED_DTYPES.get(word) in DTYPES:
            dtype = NAMED_DTYPES[word]
        else:
            raise ValueError(usage)
    if len(shape) < 3:
        raise ValueError(usage)
    return functools.partial(_build, shape, dtype, layout)
