"""Sending an op and its arguments to a worker by value, so that it needs neither the script nor the notebook."""

import functools
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch
from cloudpickle import list_registry_pickle_by_value

from rooftune.core import lookup, toolchain
from rooftune.core.declaration import Call
from rooftune.core.keys import is_installed
from rooftune.core.op import Op
from rooftune.measure.inputs import Snapshot

_Memoised = type(functools.cache(abs))


def _memoised(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pickle would take a memoised function by name.
        if isinstance(value, _Memoised) and value.__module__ in {"__main__", *list_registry_pickle_by_value()}:
            return _memoised, (value.__wrapped__, value.cache_parameters())
        return toolchain.kernel_by_value(value) or super().reducer_override(value)


class Parcel(NamedTuple):
    op: Op
    calls: dict[str, Snapshot]
    """The call to time, named "", and any cases that its winner will serve too."""
    settings: tuple[str, torch.dtype, int]
    """What in PyTorch's state changes results or speed: the float32 precision, the default type and the threads."""
    frozen: Path | None
    """An op may call others, which must take the caller's configs."""


def send(op: Op, calls: Mapping[str, Call], path: Path) -> None:
    settings = torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.get_num_threads()
    # Importing the op's own module would run it again, and it may be the one that called `tune`.
    module = sys.modules.get(op.function.__module__)
    by_value = module is not None and not op.folder and not is_installed(module)
    by_value = by_value and module.__name__ not in list_registry_pickle_by_value()  # type: ignore[union-attr]
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        snapshots = {name: Snapshot.of(call).on_host() for name, call in calls.items()}
        with path.open("wb") as file:
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(Parcel(op, snapshots, settings, lookup.frozen_file()))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{op.name} cannot be sent to a tuning worker: {error}. Make that object inside the function, "
            "or in a module that the function imports."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def receive(path: Path) -> tuple[Op, dict[str, Call]]:
    with path.open("rb") as file:
        op, snapshots, (precision, dtype, threads), frozen = pickle.load(file)
    lookup.freeze(frozen)
    torch.set_float32_matmul_precision(precision)
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    return op, {name: snapshot.restore() for name, snapshot in snapshots.items()}
