"""Warm calls on CuPy arrays, from addresses alone. Making tensors of the arrays takes longer than a small kernel."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rooftune.core.arrays import as_tensor, callers_stream, dtype_name, needs_copy
from rooftune.core.cache import Cache
from rooftune.core.launch import Launch, current_device, current_stream
from rooftune.core.views import extent_bytes


class Bare(NamedTuple):
    """A call that has been checked, and given its config."""

    launch: Launch
    """Takes the addresses of the result and of the inputs, and then the call's numbers."""
    result: torch.Tensor
    """`out`, or a tensor on the meta device."""
    in_step: tuple[bool, ...] = ()
    """For each input, whether the result may be written over it."""


class _Known(NamedTuple):
    launch: Launch
    device: int
    shape: tuple[int, ...]
    dtype: Any
    out_bytes: int
    inputs: list[tuple[int, bool]]
    """The bytes that each spans, and whether it is in step."""


_known: Cache[tuple, _Known | None] = Cache(1024)


def _learn(make: Callable[..., Bare], facts: tuple, arrays: tuple) -> _Known | None:
    given = [array for array in arrays if array is not None]
    if any(needs_copy(array, "cupy") or array.data.device_id != current_device() for array in given):
        return None
    with callers_stream(given):
        out, *inputs = (array if array is None else as_tensor(array) for array in arrays)
        launch, result, in_step = make(*inputs, out, *facts)
    if out is None and not result.is_contiguous():
        return None
    spans = [(0 if x is None else extent_bytes(x), in_step[i : i + 1] == (True,)) for i, x in enumerate(inputs)]
    dtype = sys.modules["cupy"].dtype(dtype_name(result.dtype))
    return _Known(launch, current_device(), tuple(result.shape), dtype, extent_bytes(result), spans)


def on_cupy(make: Callable[..., Bare], facts: tuple, arrays: tuple, *numbers: float) -> Any:
    """The result of a call on `out` and some inputs, any of which may be None. None if it must go through PyTorch.

    `make` takes the inputs and `out` as tensors, and then the facts, which hold whatever else decides the launch.
    """
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return None
    key, addresses = [make, facts], []
    for array in arrays:
        if type(array) is cupy.ndarray:
            memory = array.data
            addresses.append(memory.ptr)
            key.append((array.shape, array.strides, array.dtype, memory.device_id, memory.ptr & 15))
        elif array is None:
            addresses.append(0)
            key.append(None)
        else:
            return None
    stream = cupy.cuda.get_current_stream()
    if not any(addresses) or (stream.ptr and stream.is_capturing()):  # a graph's result must lie in the graph's pool
        return None
    try:
        known = _known[tuple(key)]
    except KeyError:
        known = _known.put(tuple(key), _learn(make, facts, arrays))
    if known is None or known.device != current_device():
        return None
    out = arrays[0]
    if out is None:
        out = cupy.ndarray(known.shape, known.dtype)
        addresses[0] = out.data.ptr
    else:
        for address, (span, in_step) in zip(addresses[1:], known.inputs, strict=True):
            if -span < address - addresses[0] < known.out_bytes and not (in_step and address == addresses[0]):
                return None
    if stream.ptr == current_stream(known.device):
        known.launch(*addresses, *numbers)
    else:
        with callers_stream((out,)):
            known.launch(*addresses, *numbers)
    return out
