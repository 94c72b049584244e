"""Tuning. Nothing here names an op."""

from typing import Any

__all__ = ["minimise"]


def __getattr__(name: str) -> Any:
    """The search brings in scikit-learn, which a worker never needs."""
    if name != "minimise":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rooftune.search.strategy import minimise

    return minimise
