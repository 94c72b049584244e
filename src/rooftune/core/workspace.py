"""Scratch memory that two launches can never use at the same time.

A launch borrows the workspace of its stream, so stream order keeps borrowers apart. A CUDA graph may be
replayed on any stream at any time, so each capture gets a workspace of its own, from the graph's pool.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rooftune.core.cache import Cache
from rooftune.core.gpu import Gpu
from rooftune.core.launch import current_device, current_stream

COUNTER_BYTES = 1 << 12
"""The workspace starts with int32 counters. They are zero at each launch, and the kernel leaves them zero."""
SCRATCH_BYTES = 1 << 20
"""After the counters comes scratch with no known content."""

_RELAXED_CAPTURE = 2
_PER_THREAD_STREAM = 2  # CUDA's one handle that names a different stream in each thread

_thread = threading.local()
_workspaces: Cache[tuple[int, int, int, int], torch.Tensor] = Cache(32)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def capture_id(index: int) -> int:
    """A number for the graph capture under way on this device's current stream, or 0 if there is none."""
    if index < 0 or (current_device() == index and not torch._C._cuda_isCurrentStreamCapturing()):
        return 0
    status, number = ctypes.c_int(), ctypes.c_uint64()
    with torch.cuda.device(index):
        error = _driver().cuStreamGetCaptureInfo_v2(
            ctypes.c_void_p(current_stream(index)), ctypes.byref(status), ctypes.byref(number), None, None, None
        )
    if error:
        raise RuntimeError(f"CUDA could not say whether the stream is being captured (error {error})")
    return number.value + 1 if status.value else 0


@contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread make calls that a graph capture would forbid, such as a library's own cudaMalloc."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def host_flag(gpu: Gpu) -> ctypes.c_int:
    """This thread's int32 in host memory, set to zero. A kernel writes it sooner than a copy could bring it back."""
    name = "pinned" if gpu.index >= 0 else "plain"
    if not hasattr(_thread, name):
        memory = torch.empty(4, dtype=torch.int32, device="cpu", pin_memory=gpu.index >= 0)
        setattr(_thread, name, (ctypes.c_int.from_address(memory.data_ptr()), memory))
    flag = getattr(_thread, name)[0]
    flag.value = 0
    return flag


def wait_for_stream(gpu: Gpu) -> None:
    if gpu.index >= 0:
        torch.accelerator.current_stream(gpu.index).synchronize()


def _is_inductors(index: int, stream: int) -> bool:
    """Whether `torch.compile` makes its CUDA graphs on this stream. It lets nothing but results live in their pool."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    manager = trees and torch._C._is_key_in_tls("tree_manager_containers") and trees.get_manager(index, False)
    return bool(manager) and manager.stream.cuda_stream == stream  # type: ignore[union-attr]


def workspace(gpu: Gpu) -> torch.Tensor:
    """The workspace for one launch on the current stream. Hold on to it until the launch is queued."""
    index = gpu.index
    stream = current_stream(index) if index >= 0 else _PER_THREAD_STREAM
    key = (index, stream, capture_id(index), threading.get_ident() if stream == _PER_THREAD_STREAM else 0)
    memory = _workspaces.get(key)
    if memory is None:
        memory = torch.empty(COUNTER_BYTES + SCRATCH_BYTES, dtype=torch.uint8, device=gpu.device)
        memory[:COUNTER_BYTES].zero_()
        if not _is_inductors(index, stream):
            _workspaces.put(key, memory)
    return memory
