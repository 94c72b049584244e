"""Benchmark cases for the streaming ops."""

import functools
import random
from collections.abc import Callable

import torch

from rooftune.core.declaration import Call
from rooftune.core.sizes import DTYPES as NAMED_DTYPES
from rooftune.core.sizes import parse_size
from rooftune.stream.space import DTYPES

BENCHMARKS = ("2^25:fp64", "2^28:fp64", "2^30:fp64", "2^25:fp32", "2^28:fp32", "2^30:fp32")
CHECKS = ("5003:fp64", "4096:fp32", "9001:fp16")

_INPUTS = {"copy": 1, "mul": 1, "add": 2, "triad": 2, "nstream": 3, "dot": 2}


def _build(kind: str, shape: list[int], dtype: torch.dtype) -> Call:
    inputs = [torch.randn(shape, dtype=dtype) for _ in range(_INPUTS[kind])]
    scalar = [0.4] if kind in ("mul", "triad", "nstream") else []
    out = {} if kind in ("nstream", "dot") else {"out": torch.empty_like(inputs[0])}
    return Call(*inputs, *scalar, **out)


def sized(kind: str, text: str) -> Callable[[], Call]:
    """The case named ELEMENTS[:DTYPE]."""
    shape, words = parse_size(text)
    dtype = NAMED_DTYPES.get(words[0]) if words else torch.float64
    if len(words) > 1 or dtype not in DTYPES:
        raise ValueError("a stream size is ELEMENTS[:fp16|bf16|fp32|fp64], such as 2^26:fp32")
    return functools.partial(_build, kind, shape, dtype)


def drawn(generator: random.Random) -> str:
    """Any type, and from 1 to 2^29 elements, spread evenly in their logarithm."""
    return f"{round(2 ** generator.uniform(0, 29))}:{generator.choice(['fp16', 'bf16', 'fp32', 'fp64'])}"
