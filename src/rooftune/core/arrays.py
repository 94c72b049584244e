"""Arrays in and out. Kernels see PyTorch tensors; the caller gets back the kind that they passed."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from rooftune.core.cache import Cache
from rooftune.core.declaration import Call
from rooftune.core.launch import current_device, current_stream
from rooftune.core.workspace import capture_id

_foreign_graph_pools: dict[int, Any] = {}
_PACKAGES = {"numpy": {"numpy"}, "cupy": {"cupy"}, "jax": {"jax", "jaxlib"}, "numba": {"numba", "numba_cuda"}}
_kinds: Cache[type, str] = Cache(64)
_NOTHING = nullcontext()
_PLAIN = torch.Tensor, torch.nn.Parameter


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def kind_of(value: Any) -> str | None:
    """The library that an array belongs to: torch, numpy, cupy, jax, numba or other. None for a non-array."""
    if isinstance(value, torch.Tensor):
        return "torch"
    if value is None:
        return None
    if type(value) in _kinds:
        return _kinds[type(value)]
    if isinstance(value, type) or not (hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")):
        return None
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    for kind, names in _PACKAGES.items():
        if packages & names:
            return _kinds.put(type(value), kind)
    return "other"


def is_array(value: Any) -> bool:
    return kind_of(value) is not None


def needs_copy(array: Any, kind: str | None) -> bool:
    """PyTorch has no view for negative strides, nor for NumPy's swapped or misaligned bytes."""
    if kind == "numpy" and not (array.dtype.isnative and array.flags.aligned):
        return True
    return kind in ("numpy", "cupy") and any(step < 0 or step % array.itemsize for step in array.strides)


def _in_step_with_cupy(index: int) -> bool:
    """Whether both libraries are on this device and on one stream. Then arrays pass between them with no ordering."""
    cuda = sys.modules["cupy"].cuda
    return current_device() == index and (cuda.get_current_stream().ptr or 1) == (current_stream(index) or 1)


def as_tensor(array: Any, name: str = "the argument") -> torch.Tensor:
    """A tensor on the same memory where PyTorch can view it, else on a copy. Ordered on the current stream."""
    kind = kind_of(array)
    if kind == "torch":
        return array
    if kind is None:
        raise TypeError(f"{name} must be a PyTorch, CuPy, JAX or NumPy array; got {type(array).__name__}")
    if kind == "numpy" and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; fill it first")
    if needs_copy(array, kind):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if kind == "cupy" and _in_step_with_cupy(array.data.device_id):
        return torch._C._from_dlpack(array.__dlpack__(stream=-1))
    if kind in ("numba", "other") and hasattr(array, "__cuda_array_interface__"):
        tensor = torch.as_tensor(array)
        if handle := array.__cuda_array_interface__.get("stream"):
            torch.cuda.current_stream(tensor.device).wait_stream(stream_of(handle, tensor.device))
        return tensor
    try:
        return torch.from_dlpack(array)
    except BufferError as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error
    except AttributeError as error:
        raise TypeError(f"{name} is a {type(array).__name__}, with no memory to share, as inside jax.jit") from error


def shape_and_dtype(array: Any, name: str) -> tuple[tuple[int, ...], Any]:
    """Without a copy, where the array's own attributes tell."""
    known = array if kind_of(array) in ("torch", "numpy", "cupy") else as_tensor(array, name)
    return tuple(known.shape), known.dtype


def as_kind(tensor: torch.Tensor, kind: str | None) -> Any:
    """A tensor as an array of another library."""
    if kind == "numpy":
        return tensor.numpy()
    if kind == "cupy":
        cupy, index = sys.modules["cupy"], tensor.get_device()
        if not (tensor.is_contiguous() and _in_step_with_cupy(index)):
            return cupy.from_dlpack(tensor)
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor, index)
        return cupy.ndarray(tuple(tensor.shape), dtype_name(tensor.dtype), cupy.cuda.MemoryPointer(memory, 0))
    if kind == "numba":
        return import_module("numba.cuda").as_cuda_array(tensor)
    if kind == "jax":
        # JAX frees memory in the order of its own stream, which PyTorch's allocator cannot see. So the
        # result moves into JAX's memory, and the inputs are held until the kernel has read them.
        return import_module("jax.numpy").from_dlpack(tensor.contiguous()).copy().block_until_ready()
    return tensor


def stream_of(handle: int, device: torch.device) -> torch.cuda.Stream:
    """PyTorch's view of a CUDA stream handle. Handles 0 and 1 both name the legacy default stream."""
    return torch.cuda.default_stream(device) if handle in (0, 1) else torch.cuda.ExternalStream(handle, device)


def stream_owner(handle: int) -> Any:
    """CuPy's current stream, if it has this handle. Unlike PyTorch's streams, it is destroyed with its object."""
    if handle <= 2 or "cupy" not in sys.modules:
        return None
    stream = sys.modules["cupy"].cuda.get_current_stream()
    return stream if stream.ptr == handle else None


def callers_stream(values: Iterable[Any]) -> AbstractContextManager:
    """Make CuPy's current stream PyTorch's too, if one of the values is a CuPy array."""
    for value in values:
        if kind_of(value) == "cupy":
            index = value.data.device_id
            if _in_step_with_cupy(index):
                return _NOTHING
            stream = sys.modules["cupy"].cuda.get_current_stream()
            if index != current_device() or (stream.ptr and stream.is_capturing()):
                return _on_cupys_stream(value.device)
            return stream_of(stream.ptr, torch.device("cuda", index))
    return _NOTHING


@contextmanager
def _on_cupys_stream(device: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(device)
        handle = sys.modules["cupy"].cuda.get_current_stream().ptr
        captured_by_torch = capture_id(device.id)
        stack.enter_context(torch.cuda.stream(stream_of(handle, torch.device("cuda", device.id))))
        if (capture := capture_id(device.id)) and capture != captured_by_torch:
            # PyTorch cannot know how long CuPy's graph lives, so its temporaries are never reused.
            if capture not in _foreign_graph_pools:
                _foreign_graph_pools[capture] = torch.cuda.MemPool()
            stack.enter_context(torch.cuda.use_mem_pool(_foreign_graph_pools[capture], device.id))
        yield


def hold_jaxs(arrays: Iterable[Any], beside: torch.Tensor) -> None:
    """Wait for the kernels on a tensor's device if they read an array of JAX, which reuses one once it is let go."""
    if beside.is_cuda and not in_dynamo() and "jax" in sys.modules and "jax" in map(kind_of, arrays):
        torch.cuda.current_stream(beside.device).synchronize()


def through_torch(function: Callable[..., torch.Tensor], arrays: dict[str, Any], written: str = "out") -> Any:
    """Call a function of tensors with any arrays, by name. It returns the one named `written`, if given."""
    target = arrays.get(written)
    given = {name: array for name, array in arrays.items() if name != "out" or array is not None}
    kind = kind_of(target)
    if kind == "jax" or (kind == "numpy" and not target.flags.writeable):  # type: ignore[union-attr]
        raise ValueError(f"{written} is read-only{', as all JAX arrays are' if kind == 'jax' else ''}")
    with callers_stream(given.values()):
        tensors = {name: as_tensor(array, name) for name, array in given.items()}
        result = function(**tensors)
        hold_jaxs(given.values(), result)
        if target is None:
            return as_kind(result, kind_of(next(iter(given.values()))))
        if needs_copy(target, kind):
            target[...] = as_kind(result, kind)
        return target


def device_of(call: Call) -> torch.device:
    """The device that a call works on: that of its first array on a GPU, else the CPU."""
    for value in tree_leaves((call.args, call.kwargs)):
        device = getattr(value, "device", None)
        if not isinstance(device, torch.device) and kind_of(value) not in (None, "numpy"):
            device = as_tensor(value).device
        if isinstance(device, torch.device) and device.type != "cpu":
            return device
    return torch.device("cpu")


def same_device(tensors: dict[str, torch.Tensor]) -> torch.device:
    """The one device of these tensors, which must be plain ones: kernels read their memory."""
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} must be a plain dense tensor; got a {tensor.layout} {type(tensor).__name__}")
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise ValueError(f"{first} is on {device} and {name} is on {other}; move them to one device")
    return device


def same_dtype(tensors: dict[str, torch.Tensor], supported: Iterable[torch.dtype]) -> torch.dtype:
    """The one dtype of these tensors."""
    first, dtype = next((name, tensor.dtype) for name, tensor in tensors.items())
    for name, tensor in tensors.items():
        if tensor.dtype not in supported:
            names = ", ".join(map(dtype_name, supported))
            raise TypeError(f"{name} is {dtype_name(tensor.dtype)}; the supported types are {names}")
        if tensor.dtype != dtype:
            raise TypeError(f"{first} is {dtype_name(dtype)} and {name} is {dtype_name(tensor.dtype)}; they must match")
    return dtype


def refuse_gradients(what: str, *tensors: torch.Tensor | None) -> None:
    """Dropping a gradient in silence would give a wrong one later."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise RuntimeError(f"{what} is not differentiable: call it under torch.no_grad(), or on detached tensors")


def refuse_tangents(what: str, tensors: Iterable[torch.Tensor]) -> None:
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"{what} has no forward-mode derivative")


def in_transform() -> bool:
    """Under torch.func or torch.jit.trace, which would not see a launch."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def refuse_transforms(what: str) -> None:
    if in_transform():
        raise NotImplementedError(f"{what} does not work under torch.func or torch.jit.trace")


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


in_dynamo = torch.compiler.is_dynamo_compiling
outside_graph = torch._disable_dynamo(_call)
"""Calls a function eagerly from compiled code. Unlike `torch.compiler.disable`, it imports the compiler only then."""


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it only stands for memory, as in a compiler or under vmap, so that a call must go through an operator."""
    return torch.compiler.is_compiling() or type(tensor) not in _PLAIN or not torch._C._has_storage(tensor)
