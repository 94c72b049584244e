"""Streaming kernels at the memory roof: the six of the STREAM and BabelStream benchmarks."""

from rooftune.stream.api import add, copy, dot, mul, nstream, triad

__all__ = ["add", "copy", "dot", "mul", "nstream", "triad"]
