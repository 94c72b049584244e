"""The arguments of a trial: built from a case, copied, widened and poisoned."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from rooftune.core.arrays import as_kind, as_tensor, is_array, kind_of
from rooftune.core.declaration import Call
from rooftune.core.gpu import default_device
from rooftune.core.loading import UsageError
from rooftune.core.views import extent_bytes


@contextmanager
def declared(what: str) -> Iterator[None]:
    """An exception from a part of a user's declaration is bad usage, and no verdict on the kernel."""
    try:
        yield
    except (torch.OutOfMemoryError, UsageError):
        raise
    except Exception as error:
        raise UsageError(f"{what} raised {type(error).__name__}: {error}") from error


def build(case: Callable[[], Any], seed: int = 0) -> Call:
    """A case's arguments. Tensors made without a device are made on the GPU, if there is one."""
    device = default_device()
    with torch.random.fork_rng([device.index] if device.type == "cuda" else []), device:
        torch.manual_seed(seed)
        numpys = np.random.get_state()
        np.random.seed(seed)
        try:
            with declared("a case"):
                made = case()
        finally:
            np.random.set_state(numpys)
    return made if isinstance(made, Call) else Call(*made) if isinstance(made, tuple) else Call(made)


def _values_in(value: Any) -> list[Any]:
    return tree_leaves((value.args, value.kwargs) if isinstance(value, Call) else value)


def arrays_in(value: Any) -> list[Any]:
    """Every array in a call or a nest of tuples, lists and dicts."""
    return list(filter(is_array, _values_in(value)))


def refuse_hidden_arrays(values: Any, role: str) -> None:
    """An array inside some other object could not be copied, poisoned or compared."""
    for value in _values_in(values):
        fields = (
            {}
            if is_array(value) or (callable(value) and not isinstance(value, torch.nn.Module))
            else getattr(value, "__dict__", {})
        )
        if arrays_in([*fields.values(), *(getattr(value, name, None) for name in getattr(value, "__slots__", ()))]):
            raise UsageError(
                f"{role} of type {type(value).__name__} holds arrays. To be checked or tuned, an op must take and "
                "return its arrays as they are, or in tuples, lists and dicts."
            )


def map_arrays(function: Callable[[Any], Any], call: Call) -> Call:
    args, kwargs = tree_map(lambda value: function(value) if is_array(value) else value, (call.args, call.kwargs))
    return Call(*args, **kwargs)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a view's first element to its last."""
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    first = tensor.storage_offset() * tensor.element_size()
    return memory.set_(tensor.untyped_storage(), first, (extent_bytes(tensor),), (1,))


def gaps_are_intact(copies: list[Any], originals: list[Any]) -> bool:
    """Whether the memory between the elements of some views is as it was. That puts the old values back into them."""
    pairs = [(as_tensor(copy), as_tensor(array).detach()) for copy, array in zip(copies, originals, strict=True)]
    gapped = [(copy, tensor) for copy, tensor in pairs if extent_bytes(copy) > copy.nbytes]
    for copy, tensor in pairs if gapped else ():
        copy.copy_(tensor)
    return all(torch.equal(_bytes(copy), _bytes(tensor)) for copy, tensor in gapped)


class Fences:
    """Marked bytes on both sides of fresh memory, to catch a kernel that writes past an end."""

    BYTES, MARK = 4096, 0xA5
    SWEEP_BYTES = 1 << 30

    def __init__(self) -> None:
        self.blocks: list[torch.Tensor] = []
        self.broken, self.unswept, self.unused = False, 0, 0

    def allocate(self, size: int, device: torch.device) -> torch.UntypedStorage:
        """`size` bytes that start at offset BYTES."""
        self.unswept += size
        if self.unswept > self.SWEEP_BYTES:  # temporaries that the op has let go of would add up
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            self.broken, self.unswept = not self.intact(), 0
            self.blocks = [memory for memory in self.blocks if _users(memory) > self.unused]
        memory = torch.empty(size + 2 * self.BYTES, dtype=torch.uint8, device=device)
        memory[: self.BYTES] = memory[-self.BYTES :] = self.MARK
        self.blocks.append(memory)
        self.unused = _users(memory)
        return memory.untyped_storage()

    def intact(self) -> bool:
        edges = (edge for memory in self.blocks for edge in (memory[: self.BYTES], memory[-self.BYTES :]))
        return not self.broken and all(bool((edge == self.MARK).all()) for edge in edges)


def _users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@dataclass
class _View:
    """One array, and where it lies in a block of memory that it may share with others."""

    kind: str | None
    block: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    lazy: tuple[bool, bool]
    """Whether it is conjugated, and whether it is negated."""
    memory: Any

    def copied_into(self, storage: torch.UntypedStorage) -> Any:
        copy = torch.empty(0, dtype=self.dtype, device=storage.device)
        copy.set_(storage, (Fences.BYTES + self.offset) // self.dtype.itemsize, self.shape, self.strides)
        _bytes(copy).copy_(torch.as_tensor(self.memory))
        copy = copy.conj() if self.lazy[0] else copy
        return as_kind(torch._neg_view(copy) if self.lazy[1] else copy, self.kind)


@dataclass
class Snapshot:
    """A call's arrays as bytes and layouts, from which copies with the same strides, alignment and overlap are made."""

    template: Call
    """The call with a `_View` in place of each array."""
    views: list[_View]
    blocks: list[tuple[int, torch.device]]

    @classmethod
    def of(cls, call: Call) -> "Snapshot":
        arrays = {id(array): (array, as_tensor(array).detach()) for array in arrays_in(call)}
        views: dict[int, _View] = {}
        blocks: list[tuple[int, torch.device]] = []
        base = 0
        for array, tensor in sorted(arrays.values(), key=lambda pair: (str(pair[1].device), pair[1].data_ptr())):
            start = tensor.data_ptr()
            if not blocks or tensor.device != blocks[-1][1] or start >= base + blocks[-1][0]:
                base = start // 64 * 64
                blocks.append((0, tensor.device))
            blocks[-1] = max(blocks[-1][0], start - base + extent_bytes(tensor)), tensor.device
            layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, (tensor.is_conj(), tensor.is_neg())
            views[id(array)] = _View(kind_of(array), len(blocks) - 1, start - base, *layout, _bytes(tensor))
        return cls(map_arrays(lambda array: views[id(array)], call), list(views.values()), blocks)

    def on_host(self) -> "Snapshot":
        """The same snapshot, with its bytes where they can be pickled."""
        for view in self.views:
            view.memory = view.memory.cpu().numpy()
        return self

    def restore(self, fences: Fences | None = None) -> Call:
        fences = fences or Fences()
        storages = [fences.allocate(size, device) for size, device in self.blocks]
        copies = {id(view): view.copied_into(storages[view.block]) for view in self.views}
        args, kwargs = tree_map(lambda value: copies.get(id(value), value), (self.template.args, self.template.kwargs))
        return Call(*args, **kwargs)


def private_copy(call: Call, fences: Fences | None = None) -> Call:
    """The call on fresh memory."""
    return Snapshot.of(call).restore(fences)


def widened(call: Call, shared: list[Any]) -> Call:
    """The call in double precision, for a reference. Every array is a copy, unless it is in `shared`."""
    made: dict[int, Any] = {}

    def widen(array: Any) -> Any:
        if id(array) not in made and kind_of(array) != "jax":
            tensor = as_tensor(array).detach()
            wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else None
            tensor = tensor.to(wide or tensor.dtype, copy=not any(array is other for other in shared))
            made[id(array)] = as_kind(tensor, kind_of(array))
        return made.get(id(array), array)

    return map_arrays(widen, call)


def poison(array: Any) -> Any:
    """Fill an array with NaN, or with a pattern of bits that no right answer is likely to hold."""
    if isinstance(array, torch.Tensor):
        inexact = array.is_floating_point() or array.is_complex()
        stripes = (
            torch.arange(array.numel(), device=array.device).view(array.shape) % 2
            if array.dtype == torch.bool
            else None
        )
        array.detach().copy_(stripes) if stripes is not None else array.detach().fill_(math.nan if inexact else 0x55)
    elif array.dtype.kind == "b":
        array.flat[::2], array.flat[1::2] = False, True
    elif array.dtype.kind in "fciu":
        array[...] = math.nan if array.dtype.kind in "fc" else 0x55
    return array


class _FencedAllocations(TorchFunctionMode):
    def __init__(self, fences: Fences) -> None:
        super().__init__()
        self.fences = fences

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():  # these have no memory
            return result
        name = getattr(func, "__name__", "").removeprefix("new_")
        fresh = name.startswith(("empty", "zeros", "ones", "full")) and (kwargs or {}).get("out") is None
        if not (fresh and isinstance(result, torch.Tensor) and result.layout == torch.strided) or result.is_meta:
            return result
        filled = None if name.startswith("empty") else result.detach()
        if result.numel() and not (result.requires_grad or result.is_pinned()):
            storage = self.fences.allocate(extent_bytes(result), result.device)
            result.set_(storage, Fences.BYTES // result.element_size(), result.shape, result.stride())
            if filled is not None:
                result.copy_(filled)
        return poison(result) if filled is None else result


@contextmanager
def poisoned_allocations(fences: Fences) -> Iterator[None]:
    """Fence new tensors, and make `empty` return NaN. The block it gets may hold the last trial's right answer."""

    def poisoning(allocate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: poison(allocate(*args, **kwargs))

    with ExitStack() as stack:
        stack.enter_context(_FencedAllocations(fences))
        for module in filter(None, (np, sys.modules.get("cupy"))):
            for name in ("empty", "empty_like"):
                stack.enter_context(mock.patch.object(module, name, poisoning(getattr(module, name))))
        yield


def rotation(call: Call, cache_bytes: int) -> list[Call]:
    """Private copies of a call: enough that each has left the cache when its turn comes again, up to 128."""
    size = sum(extent_bytes(as_tensor(array)) for array in arrays_in(call))
    count = 1 if size == 0 or size >= 4 * cache_bytes else min(128, 1 + math.ceil(2 * cache_bytes / size))
    return [private_copy(call) for _ in range(count)]
