"""A streaming problem, its configs, and the rule that picks one."""

import math
from typing import Any, NamedTuple

import torch

from rooftune.core.arrays import as_tensor, dtype_name
from rooftune.core.declaration import Cost
from rooftune.core.gpu import Gpu, gpu_of
from rooftune.core.keys import bucket
from rooftune.core.workspace import SCRATCH_BYTES

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

ARRAYS_MOVED = {"copy": 2, "mul": 2, "add": 3, "triad": 3, "nstream": 4, "dot": 2}


class Problem(NamedTuple):
    kind: str
    gpu: Gpu | None
    dtype: torch.dtype
    elements: int

    @classmethod
    def of(cls, kind: str, *args: Any, **kwargs: Any) -> "Problem":
        first = as_tensor(args[0] if args else next(kwargs[name] for name in "abc" if name in kwargs))
        return cls(kind, gpu_of(first.device), first.dtype, first.numel())

    def key(self) -> str:
        return f"{dtype_name(self.dtype)} {bucket(self.elements, per_octave=1)}"

    def cost(self) -> Cost:
        return Cost(bytes=ARRAYS_MOVED[self.kind] * self.elements * self.dtype.itemsize)

    def result_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32) if self.kind == "dot" else self.dtype

    def tolerance(self) -> float:
        return torch.finfo(self.result_dtype()).eps * (16 if self.kind == "dot" else 1)


ELEMENTWISE_SPACE: dict[str, list] = {"warps": [2, 4, 8, 16], "vectors": [1, 2, 4, 8]}
"""Each thread moves `vectors` times 16 bytes of each array."""

DOT_SPACE = ELEMENTWISE_SPACE | {"waves": [1, 2, 4]}
"""The grid has `waves` times as many programs as the card can hold threads for."""


def block_size(config: Any, dtype: torch.dtype) -> int:
    return config["warps"] * 32 * config["vectors"] * 16 // dtype.itemsize


def dot_programs(config: Any, gpu: Gpu, problem: Problem) -> int:
    resident = gpu.sms * max(1, gpu.threads_per_sm // (32 * config["warps"]))
    blocks = math.ceil(problem.elements / block_size(config, problem.dtype))
    return max(1, min(blocks, resident * config["waves"], SCRATCH_BYTES // 8))


def default(problem: Problem) -> dict[str, Any]:
    large = problem.elements * problem.dtype.itemsize >= 8 << 20
    if problem.kind == "dot":  # large programs stream a little faster, and small ones spread over more SMs
        return {"warps": 16 if large else 4, "vectors": 2, "waves": 1}
    # Some cards start a program only every 1.2 ns, in which time their memory moves more than 4 KiB.
    return {"warps": 4, "vectors": 2 if large and ARRAYS_MOVED[problem.kind] == 2 else 1}
