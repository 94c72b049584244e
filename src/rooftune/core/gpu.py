"""Facts about the GPU that a call runs on."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from rooftune.core.cache import clear_cache


@dataclass(frozen=True)
class Gpu:
    """What default rules and constraints may know about a card."""

    name: str
    capability: tuple[int, int]
    sms: int
    shared_bytes: int
    """The most shared memory that one program can have."""
    threads_per_sm: int
    l2_bytes: int
    memory_bytes: int
    index: int = -1
    """PyTorch's device index; -1 for a card that is only pretended."""

    @property
    def hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def fast_float64(self) -> bool:
        """Whether it has float64 tensor cores at full rate. The H20 and the H800 have theirs cut down."""
        return self.capability in ((8, 0), (9, 0), (10, 0)) and re.search(r"\b(H20|H800)\b", self.name) is None

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.index) if self.index >= 0 else torch.device("cpu")


H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448, 2048, 50 << 20, 80 << 30)
"""The card that kernels are compiled for on a machine without one."""

INTERPRETER = Gpu("Triton's interpreter", (8, 0), 2, 166912, 512, 1 << 20, 8 << 30)
"""A small card that takes the portable paths, so that the interpreter has few programs to run."""

_pretended: Gpu | None = None


@functools.cache
def _probe(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip or card.major < 8:
        raise RuntimeError(f"rooftune needs an NVIDIA GPU from Ampere on; device {index} is {card.name}")
    return Gpu(
        card.name,
        (card.major, card.minor),
        card.multi_processor_count,
        card.shared_memory_per_block_optin,
        card.max_threads_per_multi_processor,
        card.L2_cache_size,
        card.total_memory,
        index,
    )


def gpu_of(device: torch.device) -> Gpu | None:
    """The card that holds arrays of this device, or None where calls go to the CPU libraries."""
    if device.type == "cuda":
        return _probe(torch.cuda.current_device() if device.index is None else device.index)
    return _pretended


def default_device() -> torch.device:
    """Where benchmark cases are built."""
    if _pretended is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@contextmanager
def pretend(gpu: Gpu | None) -> Iterator[None]:
    """Send CPU arrays down this card's paths, for the interpreter or the compiler to take."""
    global _pretended
    before, _pretended = _pretended, gpu
    clear_cache()
    try:
        yield
    finally:
        _pretended = before
        clear_cache()
