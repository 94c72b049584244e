"""Direct launches: specialise and compile once, then enter the launcher with bare addresses."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rooftune.core import toolchain
from rooftune.core.cache import Cache
from rooftune.core.gpu import Gpu

Launch = Callable[..., None]

current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
"""The handle of PyTorch's current stream on a device. A CPU build of PyTorch has no streams."""


class Pointer(NamedTuple):
    """A pointer argument whose address comes with each launch."""

    dtype: torch.dtype
    aligned: bool = True
    """Whether every address given will be a multiple of 16 bytes."""


class Tiles(NamedTuple):
    """A TMA descriptor argument whose base address comes with each launch."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]

    def descriptor(self, address: int) -> Any:
        from triton.experimental.gluon import language as gl
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        block = list(self.block)
        layout = gl.NVMMASharedLayout.get_default_for(block, getattr(gl, str(self.dtype).removeprefix("torch.")))
        return TensorDescriptor(_Address(self.dtype, address), list(self.shape), list(self.strides), block, layout)


class _Address:
    """As much of a tensor as Triton asks for."""

    def __init__(self, dtype: torch.dtype, address: int) -> None:
        self.dtype, self.address = dtype, address

    def data_ptr(self) -> int:
        return self.address


def _argument(kind: Any, value: Any) -> Any:
    """A leading argument in the form that Triton's own entry point takes."""
    if isinstance(kind, Tiles):
        return kind.descriptor(value)
    if not isinstance(kind, Pointer):
        return value
    if toolchain.INTERPRETING:
        first = (ctypes.c_char * 8).from_address(value) if value else bytearray(16)
        return torch.frombuffer(first, dtype=kind.dtype)
    return _Address(kind.dtype, value)


def _example(kind: Any) -> Any:
    if isinstance(kind, Pointer | Tiles):
        return _argument(kind, 8 if isinstance(kind, Pointer) and not kind.aligned else 0)
    return kind


_encoded: Cache[tuple[int, int], tuple] = Cache(4096)
_descriptor_numbers = itertools.count()


def _encoder(compiled: Any, position: int, tiles: Tiles, index: int) -> Callable[[int], tuple]:
    """Encode descriptors once per address: encoding three costs more than the launch."""
    number = next(_descriptor_numbers)

    def encode(address: int) -> tuple:
        encoded = _encoded.get((number, address))
        if encoded is None:
            torch.cuda.set_device(index)  # a new thread has no CUDA context yet, and encoding needs one
            encoded = toolchain.encode_descriptor(compiled, position, tiles.descriptor(address))
            _encoded.put((number, address), encoded)
        return encoded

    return encode


def bind(kernel: Any, gpu: Gpu, programs: int, leading: Sequence[Any], *fixed: Any, **options: Any) -> Launch:
    """Return a function that launches `kernel` on the current stream. Kernels compile side by side until then.

    `leading` describes the kernel's first parameters, which that function takes: an address for each
    `Tiles` (these come first) and `Pointer`, and a number for each example number. An integer among them
    must be listed in the kernel's `do_not_specialize`. `fixed` holds the values of all other parameters.
    """
    options = toolchain.OPTIONS | options
    index = gpu.index
    if not programs:
        return lambda *values: None
    if toolchain.INTERPRETING:
        if index >= 0:
            raise RuntimeError("TRITON_INTERPRET is set, and rooftune's kernels cannot be interpreted on GPU arrays")
        toolchain.mend_interpreter()

    if index < 0 or toolchain.recording() or not toolchain.KNOWN_LAUNCHER:

        def through_triton(*values: Any) -> None:
            with torch.cuda.device(index):
                kernel[(programs,)](*map(_argument, leading, values), *fixed, **options)

        return through_triton

    def compile_kernel() -> Any:
        with torch.cuda.device(index):
            return kernel.run(*map(_example, leading), *fixed, grid=(programs,), warmup=True, **options)

    finished = toolchain.in_background(kernel, compile_kernel)
    enter: Callable[[int, tuple], None] | None = None
    encoders: list[Callable[[int], tuple]] = []

    def launch(*values: Any) -> None:
        nonlocal enter, encoders
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(*values)
        if enter is None:
            compiled = finished()
            encoders = [_encoder(compiled, i, kind, index) for i, kind in enumerate(leading) if isinstance(kind, Tiles)]
            enter = toolchain.raw_launcher(compiled, programs, fixed)
        if encoders:
            encoded: tuple = ()
            for encode, address in zip(encoders, values):  # noqa: B905
                encoded += encode(address)
            values = encoded + values[len(encoders) :]
        enter(current_stream(index), values)

    return launch
