"""GPU kernels that beat the vendor's, tune themselves to your GPU and problem, and show the evidence."""

import importlib
from typing import TYPE_CHECKING, Any

from rooftune import nufft, stream
from rooftune.core.cache import clear_cache
from rooftune.core.declaration import Call, Cost, Expected, Part, Peer
from rooftune.core.lookup import freeze
from rooftune.core.op import Op, op
from rooftune.core.space import ConfigError
from rooftune.gemm import grouped_matmul, matmul

if TYPE_CHECKING:
    from rooftune.measure.benchmark import bench
    from rooftune.search.explanation import explain
    from rooftune.search.tuner import tune, tuning

__version__ = "0.1.0"
__all__ = [
    "Call",
    "ConfigError",
    "Cost",
    "Expected",
    "Op",
    "Part",
    "Peer",
    "bench",
    "clear_cache",
    "explain",
    "freeze",
    "grouped_matmul",
    "matmul",
    "nufft",
    "op",
    "stream",
    "tune",
    "tuning",
]

_ON_USE = {
    "bench": "measure.benchmark",
    "explain": "search.explanation",
    "tune": "search.tuner",
    "tuning": "search.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module 'rooftune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rooftune.{_ON_USE[name]}"), name)
