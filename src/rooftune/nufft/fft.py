"""In-place FFTs by the cuFFT that PyTorch has loaded.

`torch.fft` always writes to a second array, which would double the fine grid's memory.
"""

import ctypes
import functools
import math
import threading
import weakref
from typing import Any

import torch

from rooftune.core.cache import Cache
from rooftune.core.gpu import Gpu
from rooftune.core.launch import current_device, current_stream
from rooftune.core.workspace import outside_capture

_C2C, _Z2Z, _ALLOC_FAILED = 0x29, 0x69, 2


@functools.cache
def _library() -> ctypes.CDLL:
    """cuFFT's major version is one behind CUDA's."""
    cuda = int(str(torch.version.cuda).partition(".")[0])
    library = ctypes.CDLL(f"libcufft.so.{cuda - 1}")
    handle, address, count = ctypes.c_int, ctypes.c_void_p, ctypes.c_longlong
    array: list[Any] = [address, count, count]
    library.cufftMakePlanMany64.argtypes = [handle, ctypes.c_int, address, *array, *array, ctypes.c_int, count, address]
    library.cufftSetStream.argtypes = library.cufftSetWorkArea.argtypes = [handle, address]
    library.cufftExecC2C.argtypes = library.cufftExecZ2Z.argtypes = [handle, address, address, ctypes.c_int]
    return library


def _check(status: int) -> None:
    if status == _ALLOC_FAILED:
        raise torch.OutOfMemoryError("CUDA out of memory: cuFFT could not allocate its plan")
    if status:
        raise RuntimeError(f"cuFFT failed with status {status}")


def _destroy(handle: ctypes.c_int, index: int) -> None:
    with torch.cuda.device(index), outside_capture():
        _library().cufftDestroy(handle)


class Fft:
    """A batch of FFTs. Neighbours along the last axis lie `stride` apart, and the arrays `distance` apart."""

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], batch: int, real: torch.dtype, stride: int = 1) -> None:
        self.gpu, self.shape, self.batch, self.real, self.stride = gpu, shape, batch, real, stride
        self.distance = math.prod(shape) if stride == 1 else 1
        self.handle: ctypes.c_int | None = None
        if gpu.index < 0:
            return
        library, handle, work = _library(), ctypes.c_int(), ctypes.c_size_t()
        sizes = (ctypes.c_longlong * len(shape))(*shape)
        array = (None if stride == 1 else sizes, stride, self.distance)
        kind = _C2C if real == torch.float32 else _Z2Z
        with torch.cuda.device(gpu.index), outside_capture():
            _check(library.cufftCreate(ctypes.byref(handle)))
            self.handle = handle
            weakref.finalize(self, _destroy, handle, gpu.index).atexit = False
            _check(library.cufftSetAutoAllocation(handle, 0))
            _check(
                library.cufftMakePlanMany64(handle, len(shape), sizes, *array, *array, kind, batch, ctypes.byref(work))
            )
        self.work_bytes, self.lock, self.stream = work.value, threading.Lock(), 0
        self.execute = library.cufftExecC2C if real == torch.float32 else library.cufftExecZ2Z

    def __call__(self, memory: torch.Tensor, sign: int, offset: int = 0) -> None:
        """Transform the complex numbers from `offset` on in a flat real tensor, with exp(sign·i…) and no scaling."""
        if self.handle is None:
            return self._pretended(memory, sign, offset)
        if current_device() != self.gpu.index:
            with torch.cuda.device(self.gpu.index):
                return self(memory, sign, offset)
        library, address = _library(), memory.data_ptr() + 2 * offset * self.real.itemsize
        with self.lock:  # the stream and the work area are the plan's state until it has been launched
            if self.work_bytes:
                work = torch.empty(self.work_bytes, dtype=torch.uint8, device=memory.device)
                _check(library.cufftSetWorkArea(self.handle, work.data_ptr()))
            stream = current_stream(self.gpu.index)
            if stream != self.stream:
                _check(library.cufftSetStream(self.handle, stream))
                self.stream = stream
            _check(self.execute(self.handle, address, address, sign))

    def _pretended(self, memory: torch.Tensor, sign: int, offset: int) -> None:
        steps = [self.stride * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        view = memory.view(self.real.to_complex())[offset:].as_strided(
            (self.batch, *self.shape), (self.distance, *steps)
        )
        axes = list(range(1, view.ndim))
        view.copy_(torch.fft.ifftn(view, dim=axes, norm="forward") if sign > 0 else torch.fft.fftn(view, dim=axes))


class GridFft:
    """The FFTs of some fine grids, of which only the planes that hold modes are needed or are not zero."""

    def __init__(
        self, gpu: Gpu, shape: tuple[int, ...], modes: tuple[int, ...], batch: int, real: torch.dtype, to_modes: bool
    ) -> None:
        cells = math.prod(shape)
        self.passes = [(fft(gpu, shape, batch, real), 0)] if not _worth_pruning(gpu, shape, modes, real) else []
        if not self.passes:
            plane, half = cells // shape[0], (modes[0] + 1) // 2
            across, within = fft(gpu, shape[:1], plane, real, stride=plane), fft(gpu, shape[1:], half, real)
            for start in range(0, batch * cells, cells):
                passes = [(across, start), (within, start), (within, start + cells - half * plane)]
                self.passes += passes if to_modes else passes[::-1]

    def __call__(self, memory: torch.Tensor, sign: int) -> None:
        for transform, offset in self.passes:
            transform(memory, sign, offset)


def _worth_pruning(gpu: Gpu, shape: tuple[int, ...], modes: tuple[int, ...], real: torch.dtype) -> bool:
    """Three launches in place of one pay only for a grid beyond the cache."""
    return len(shape) == 3 and modes[0] + 1 < shape[0] and 2 * math.prod(shape) * real.itemsize > gpu.l2_bytes // 2


_plans: Cache[tuple, Fft] = Cache(64)


def fft(gpu: Gpu, shape: tuple[int, ...], batch: int, real: torch.dtype, stride: int = 1) -> Fft:
    key = (gpu, shape, batch, real, stride)
    return _plans.get(key) or _plans.put(key, Fft(*key))
