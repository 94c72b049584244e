"""The card's limits, measured on it with the vendor's kernels."""

import functools
from typing import NamedTuple

import torch

from rooftune.core.declaration import Cost
from rooftune.core.gpu import Gpu
from rooftune.measure.timer import race


@functools.cache
def bandwidth(gpu: Gpu) -> float:
    """Bytes per second: the best turn of a sum of products and of an addition, on arrays far beyond the cache."""
    count = min(1 << 27, gpu.memory_bytes // 512)
    x, y, z = (torch.rand(count, dtype=torch.float64, device=gpu.device) for _ in range(3))
    samples = race({2: lambda: torch.dot(x, y), 3: lambda: torch.add(x, y, out=z)}, gpu.device, seconds=0)
    return max(arrays * 8 * count / min(times.device) for arrays, times in samples.items())


@functools.cache
def matrix_rate(gpu: Gpu, dtype: torch.dtype) -> float:
    """Operations per second: the best turn of a large cuBLAS product of random matrices, in whole waves."""
    m, n, k = 32 * gpu.sms, 4096, 16384 // dtype.itemsize
    a, b = (torch.randn(rows, k, dtype=dtype, device=gpu.device) for rows in (m, n))
    return 2 * m * n * k / min(race({"": lambda: a @ b.T}, gpu.device, seconds=0)[""].device)


class Roof(NamedTuple):
    """The least time that a problem can take, and what sets it."""

    seconds: float
    bound: str
    bandwidth: float | None = None
    rate: float | None = None
    """The operations a second that the problem's precision allows."""


def roof(cost: Cost, gpu: Gpu) -> Roof:
    most, rate = bandwidth(gpu), matrix_rate(gpu, cost.dtype) / cost.slowdown if cost.flops else None
    return Roof(*max((cost.bytes / most, "memory"), (cost.flops / rate if rate else 0, "arithmetic")), most, rate)
