"""How many programs of a kernel an SM can hold, and how a launch fills the card. Worked out, not measured."""

from dataclasses import dataclass

from rooftune.core.gpu import Gpu
from rooftune.core.toolchain import Launched, resources

_REGISTERS_PER_SCHEDULER, _SCHEDULERS = 16384, 4
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class KernelUse:
    name: str
    programs: int
    warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    resident: int
    """Programs per SM at one time."""
    limited_by: str
    occupancy: float
    """The share of an SM's threads that those programs take."""
    waves: float
    idle_sms: int
    """In the last wave."""


def _rounded_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def kernel_use(launch: Launched, gpu: Gpu) -> KernelUse:
    used = resources(launch.compiled)
    warps_per_scheduler = _REGISTERS_PER_SCHEDULER // _rounded_up(32 * used.registers, 256)
    shared = _rounded_up(used.shared_bytes + _RESERVED_SHARED_BYTES, 128)
    limits = {
        "threads": gpu.threads_per_sm // (32 * used.warps),
        "program slots": {(8, 6): 16, (8, 7): 16, (8, 9): 24}.get(gpu.capability, 32),
        "registers": _SCHEDULERS * warps_per_scheduler // used.warps,
        "shared memory": (gpu.shared_bytes + _RESERVED_SHARED_BYTES) // shared,
    }
    resident = min(limits.values())
    wave = max(1, resident) * gpu.sms
    return KernelUse(
        used.name,
        launch.programs,
        used.warps,
        used.registers,
        used.spill_bytes,
        used.shared_bytes,
        resident,
        " and ".join(name for name, limit in limits.items() if limit == resident),
        resident * 32 * used.warps / gpu.threads_per_sm,
        launch.programs / wave,
        max(0, gpu.sms - (launch.programs % wave or wave)),
    )
