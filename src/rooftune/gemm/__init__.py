"""Matrix products."""

from rooftune.gemm.api import matmul
from rooftune.gemm.grouped import grouped_matmul

__all__ = ["grouped_matmul", "matmul"]
