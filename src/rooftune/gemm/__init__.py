"""Matrix products."""

from rooftune.gemm.api import matmul

__all__ = ["matmul"]
