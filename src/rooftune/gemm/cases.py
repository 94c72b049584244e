"""Benchmark cases for the matrix product."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from rooftune.core.declaration import Call
from rooftune.core.sizes import DTYPES as NAMED_DTYPES
from rooftune.core.sizes import parse_size
from rooftune.gemm.activations import BUILT_IN
from rooftune.gemm.problem import DTYPES

_BATCHES = [f"{batch}x{size}" for size in ("512x512x512", "1024x1024x2048") for batch in (1, 2, 4, 8)]
BENCHMARKS = (
    "hopper/2048x2048x8192:fp16:tn",
    *(f"hopper/4096x4096x4096:{dtype}:nt" for dtype in ("fp16", "bf16")),
    *(f"hopper/8192x8192x8192:{dtype}:nn" for dtype in ("fp16", "bf16")),
    *(f"split-k/{size}:fp16:nt:out=fp32" for size in ("64x64x4096", "64x64x65536", "128x128x16384", "16x96x8192")),
    *(f"batched/{size}:fp16:nn" for size in _BATCHES),
    *(f"float32/{size}:fp32:nn" for size in (*_BATCHES, "4096x4096x4096")),
    *(f"skinny/{m}x4096x{k}:bf16:nt" for m in (1, 16, 128) for k in (4096, 14336)),
    *(f"epilogue/4096x4096x2048:bf16:nt:bias:{name}" for name in ("relu", "gelu", "gelu_tanh", "silu")),
    "float64/2048x2048x2048:fp64:nn",
)
CHECKS = (
    "136x264x200:fp16:tn",
    "2x72x136x72:bf16:nt:bias:gelu",
    "33x470x9:fp16:nn",
    "20x24x1100:fp16:nt:out=fp32",
    "40x24x150:fp32:tt",
    "20x30x40:fp64:nn",
)


def matrix(batch: list[int], rows: int, columns: int, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    if transposed:
        return torch.randn((*batch, columns, rows), dtype=dtype).mT
    return torch.randn((*batch, rows, columns), dtype=dtype)


def _build(shape: list[int], dtype: torch.dtype, layout: str, biased: bool, options: dict[str, Any]) -> Call:
    *batch, m, n, k = shape
    batch = [] if batch == [1] else batch
    a, b = matrix(batch, m, k, layout[0] == "t", dtype), matrix(batch, k, n, layout[1] == "t", dtype)
    return Call(a, b, **options, **({"bias": torch.randn(n, dtype=dtype)} if biased else {}))


def sized(text: str) -> Callable[[], Call]:
    """The case of this name. In the layout, t marks an operand stored transposed."""
    usage = (
        "a gemm size is [BATCHx]MxNxK[:fp16|bf16|fp32|fp64][:nn|nt|tn|tt][:out=TYPE][:bias][:ACTIVATION][:ieee],"
        " such as 1000x2000x512:bf16:nt"
    )
    shape, words = parse_size(text.rpartition("/")[2])
    dtype, layout = torch.float16, "nn"
    options: dict[str, Any] = {}
    for word in words:
        if word in ("nn", "nt", "tn", "tt"):
            layout = word
        elif NAMED_DTYPES.get(word) in DTYPES:
            dtype = NAMED_DTYPES[word]
        elif word.startswith("out=") and NAMED_DTYPES.get(word[4:]) in DTYPES:
            options["out_dtype"] = NAMED_DTYPES[word[4:]]
        elif word in BUILT_IN or word == "ieee":
            options["precision" if word == "ieee" else "activation"] = word
        elif word != "bias":
            raise ValueError(usage)
    if len(shape) < 3:
        raise ValueError(usage)
    return functools.partial(_build, shape, dtype, layout, "bias" in words, options)


def drawn(generator: random.Random) -> str:
    """A half-precision problem with sizes spread evenly in their logarithm from 1 to 16384.

    Half of the problems have sizes rounded up to multiples of 8, and a quarter have a batch.
    """
    while True:
        unit = generator.choice([1, 8])
        sizes = [math.ceil(2 ** generator.uniform(0, 14) / unit) * unit for _ in range(3)]
        batch = generator.choice([1, 1, 1, math.ceil(2 ** generator.uniform(0, 7))])
        if batch * math.prod(sizes) <= 1 << 39 and batch * math.prod(sorted(sizes)[1:]) <= 1 << 28:
            words = generator.choice(["fp16", "bf16"]), generator.choice(["nn", "nt", "tn", "tt"])
            return ":".join(["x".join(map(str, (batch, *sizes))), *words])
