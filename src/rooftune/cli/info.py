"""`rooftune info`."""

from importlib.util import find_spec

import torch

from rooftune.cli.common import JsonFile, show
from rooftune.core import store
from rooftune.core.arrays import dtype_name
from rooftune.core.gpu import default_device, gpu_of
from rooftune.core.loading import builtin_ops
from rooftune.measure import provenance, record, roofs
from rooftune.measure.table import plain_table


def info(json: JsonFile = None) -> None:
    """Show the GPU with its measured roofs, the toolchain, the peers and the tuned configs."""
    facts = {name: str(value or "none") for name, value in provenance.machine().items()}
    if gpu := gpu_of(default_device()):
        facts |= {
            "capability": "{}.{}".format(*gpu.capability),
            "kernels": "Hopper's and the portable ones" if gpu.hopper else "the portable ones",
            "SMs": str(gpu.sms),
            "shared memory": f"{gpu.shared_bytes >> 10} KiB per program",
            "L2 cache": f"{gpu.l2_bytes >> 20} MiB",
            "memory": f"{gpu.memory_bytes / (1 << 30):.0f} GiB",
            "measured bandwidth": f"{roofs.bandwidth(gpu) / 1e9:.0f} GB/s",
        }
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            facts[f"measured {dtype_name(dtype)} rate"] = f"{roofs.matrix_rate(gpu, dtype) / 1e12:.1f} TFLOP/s"
    else:
        facts["kernels"] = "none: calls on CPU arrays go to the CPU libraries"
    facts["ops"] = ", ".join(op.name for op in builtin_ops())
    needs = sorted({peer.needs for op in builtin_ops() for peer in op.peers.values() if peer.needs})
    facts |= {f"peer {name}": "installed" if find_spec(name) else "not installed" for name in needs}
    path = store.user_file()
    facts["tuned configs"] = f"{sum(map(len, store.table(path).values()))} in {path}"
    table = plain_table(("", ""), facts.items(), left=2)
    table.show_header = False
    show(table)
    if json:
        record.write(json, "info", record.here(facts))
