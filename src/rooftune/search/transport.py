"""Sending an op and its arguments to a worker by value, so that it needs neither the script nor the notebook."""

import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from rooftune.core import toolchain
from rooftune.core.declaration import Call
from rooftune.core.keys import is_installed
from rooftune.core.op import Op
from rooftune.measure.inputs import Snapshot


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return toolchain.kernel_by_value(value) or super().reducer_override(value)


class Parcel(NamedTuple):
    op: Op
    arguments: Snapshot
    settings: tuple[str, torch.dtype, int]
    """What in PyTorch's state changes results or speed: the float32 precision, the default type and the threads."""


def send(op: Op, call: Call, path: Path) -> None:
    settings = torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.get_num_threads()
    # Importing the op's own module would run it again, and it may be the one that called `tune`.
    module = sys.modules.get(op.function.__module__)
    by_value = module is not None and not op.folder and not is_installed(module)
    by_value = by_value and module.__name__ not in cloudpickle.list_registry_pickle_by_value()  # type: ignore[union-attr]
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        with path.open("wb") as file:
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(Parcel(op, Snapshot.of(call).on_host(), settings))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{op.name} cannot be sent to a tuning worker: {error}. Make that object inside the function, "
            "or in a module that the function imports."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def receive(path: Path) -> tuple[Op, Call]:
    with path.open("rb") as file:
        op, arguments, (precision, dtype, threads) = pickle.load(file)
    torch.set_float32_matmul_precision(precision)
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    return op, arguments.restore()
