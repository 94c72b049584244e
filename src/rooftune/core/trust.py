"""A kernel can compile and still give wrong numbers. So where a fast path has never run, it gets one trial first."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from rooftune.core import toolchain
from rooftune.core.gpu import Gpu
from rooftune.core.workspace import capture_id

_verdicts: dict[Hashable, bool] = {}
_thread = threading.local()


def proven(gpu: Gpu) -> bool:
    """Whether the fast paths have passed their tests with this Triton on this kind of card."""
    return toolchain.RAN_ON_HOPPER and gpu.hopper


def is_postponed(gpu: Gpu | None) -> bool:
    """Whether a trial would be put off, so that a choice made now should not be kept."""
    return gpu is not None and not proven(gpu) and capture_id(gpu.index) > 0


def _can_run(gpu: Gpu) -> bool:
    return gpu.index >= 0


@contextmanager
def unconditionally() -> Iterator[None]:
    """Trust every path in this thread, for a caller that checks the results itself."""
    before, _thread.trusting = getattr(_thread, "trusting", False), True
    try:
        yield
    finally:
        _thread.trusting = before


def passes(gpu: Gpu, name: str, key: Hashable, trial: Callable[[], tuple[float, float]]) -> bool:
    """Whether a path may be used. `trial` runs it on a small problem, and returns the error and the tolerance.

    That is done once for each key, and waits for the GPU. During graph capture it cannot be, and the answer is no.
    """
    if getattr(_thread, "trusting", False) or not _can_run(gpu):
        return True
    key = gpu.name, name, key
    if key not in _verdicts and not capture_id(gpu.index):
        try:
            with unconditionally(), torch.no_grad():
                error, tolerance = trial()
            fault = None if error <= tolerance else f"is off by {error:.2g} in a trial"
        except torch.OutOfMemoryError:
            raise
        except Exception as cause:
            fault = f"failed in a trial ({type(cause).__name__}: {str(cause).strip()[-200:]})"
        _verdicts[key] = fault is None
        if fault:
            warnings.warn(
                f"With Triton {toolchain.VERSION} on {gpu.name}, {name} {fault}. A slower, portable kernel is used.",
                stacklevel=2,
            )
    return _verdicts.get(key, False)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float(
        torch.linalg.vector_norm(result.reshape(expected.shape) - expected) / torch.linalg.vector_norm(expected)
    )
