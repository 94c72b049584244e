"""The arguments of a trial: built from a case, copied, widened and poisoned."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rooftune.core.arrays import as_kind, as_tensor, is_array, kind_of
from rooftune.core.declaration import Call
from rooftune.core.gpu import default_device
from rooftune.core.views import extent_bytes


def build(case: Callable[[], Any], seed: int = 0) -> Call:
    """A case's arguments. Tensors made without a device are made on the GPU, if there is one."""
    device = default_device()
    with torch.random.fork_rng([device.index] if device.type == "cuda" else []), device:
        torch.manual_seed(seed)
        made = case()
    return made if isinstance(made, Call) else Call(*made) if isinstance(made, tuple) else Call(made)


def arrays_in(value: Any) -> list[Any]:
    """Every array in a call or a nest of tuples, lists and dicts."""
    return list(filter(is_array, tree_leaves((value.args, value.kwargs) if isinstance(value, Call) else value)))


def map_arrays(function: Callable[[Any], Any], call: Call) -> Call:
    args, kwargs = tree_map(lambda value: function(value) if is_array(value) else value, (call.args, call.kwargs))
    return Call(*args, **kwargs)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from a view's first element to its last."""
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    first = tensor.storage_offset() * tensor.element_size()
    return storage.set_(tensor.untyped_storage(), first, (extent_bytes(tensor),), (1,))


def private_copy(call: Call) -> Call:
    """The call on fresh memory, with the same values, strides, alignment and overlap between its arrays."""
    views = {id(array): as_tensor(array) for array in arrays_in(call) if kind_of(array) != "jax"}
    groups: list[list[torch.Tensor]] = []
    end = 0
    for view in sorted(views.values(), key=lambda view: (str(view.device), view.data_ptr())):
        if not groups or view.device != groups[-1][0].device or view.data_ptr() >= end:
            groups.append([])
            end = 0
        groups[-1].append(view)
        end = max(end, view.data_ptr() + extent_bytes(view))

    copies = {}
    for group in groups:
        base = group[0].data_ptr() // 64 * 64
        size = max(view.data_ptr() + extent_bytes(view) for view in group) - base
        memory = torch.empty(size, dtype=torch.uint8, device=group[0].device).untyped_storage()
        for view in group:
            copy = torch.empty(0, dtype=view.dtype, device=view.device)
            copy.set_(memory, (view.data_ptr() - base) // view.element_size(), view.shape, view.stride())
            _memory(copy).copy_(_memory(view))
            copy = copy.conj() if view.is_conj() else copy
            copies[id(view)] = torch._neg_view(copy) if view.is_neg() else copy
    made = {key: copies[id(view)] for key, view in views.items()}
    return map_arrays(lambda array: as_kind(made[id(array)], kind_of(array)) if id(array) in made else array, call)


def widened(call: Call, written: list[Any]) -> Call:
    """The call in double precision, for a reference. Arrays that are not copied must not be in `written`."""
    made: dict[int, Any] = {}

    def widen(array: Any) -> Any:
        if id(array) not in made and kind_of(array) != "jax":
            tensor = as_tensor(array).detach()
            wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else None
            tensor = tensor.to(wide or tensor.dtype, copy=any(array is other for other in written))
            made[id(array)] = as_kind(tensor, kind_of(array))
        return made.get(id(array), array)

    return map_arrays(widen, call)


def poison(array: Any) -> Any:
    """Fill an array with NaN, or with a pattern of bits that no right answer is likely to hold."""
    if isinstance(array, torch.Tensor):
        if array.device.type != "meta" and array.layout == torch.strided:
            inexact = array.is_floating_point() or array.is_complex()
            array.detach().fill_(math.nan if inexact else 1 if array.dtype == torch.bool else 0x55)
    elif array.dtype.kind in "fciub":
        array[...] = math.nan if array.dtype.kind in "fc" else 0x55
    return array


class _PoisonEmpty(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        fresh = getattr(func, "__name__", "").startswith(("empty", "new_empty"))
        return poison(result) if fresh and isinstance(result, torch.Tensor) else result


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Make `empty` and its kin return NaN. The block they get may hold the last trial's right answer."""

    def poisoning(allocate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: poison(allocate(*args, **kwargs))

    with ExitStack() as stack:
        stack.enter_context(_PoisonEmpty())
        for module in filter(None, (np, sys.modules.get("cupy"))):
            for name in ("empty", "empty_like"):
                stack.enter_context(mock.patch.object(module, name, poisoning(getattr(module, name))))
        yield


def rotation(call: Call, cache_bytes: int) -> list[Call]:
    """Private copies of a call: enough that each has left the cache when its turn comes again, up to 128."""
    size = sum(extent_bytes(as_tensor(array)) for array in arrays_in(call))
    count = 1 if size == 0 or size >= 4 * cache_bytes else min(128, 1 + math.ceil(2 * cache_bytes / size))
    return [private_copy(call) for _ in range(count)]
