"""`rooftune babelstream`."""

from typing import Annotated

import torch
import typer

from rooftune.cli.common import JsonFile
from rooftune.core.loading import UsageError
from rooftune.measure import record
from rooftune.stream.babelstream import SELECTIONS, run

CSV_HEADER = "function,num_times,n_elements,sizeof,max_MB_per_sec,min_runtime,max_runtime,avg_runtime"


def babelstream(
    arraysize: Annotated[int, typer.Option("--arraysize", "-s", min=1, help="Elements per array.")] = 1 << 25,
    numtimes: Annotated[int, typer.Option("--numtimes", "-n", min=2, help="Repeats. The first is not timed.")] = 100,
    single: Annotated[bool, typer.Option("--float", help="Use floats, not doubles.")] = False,
    only: Annotated[str, typer.Option("--only", "-o", help=f"One of {', '.join(SELECTIONS)}.")] = "Classic",
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    device: Annotated[int, typer.Option(min=0, help="The GPU's index.")] = 0,
    list_devices: Annotated[bool, typer.Option("--list", help="List the GPUs and stop.")] = False,
    json: JsonFile = None,
) -> None:
    """Run a variant of the BabelStream benchmark on rooftune's kernels."""
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if list_devices:
        typer.echo(
            "\n".join(["Devices:", *(f"{i}: {name}" for i, name in enumerate(names))]) if names else "No devices found."
        )
        return
    if only.capitalize() not in SELECTIONS:
        raise UsageError(f"--only takes one of {', '.join(SELECTIONS)}; got {only!r}")
    if device >= max(1, len(names)):
        raise UsageError(f"there is no device {device}; --list shows the devices")
    dtype, where = (
        torch.float32 if single else torch.float64,
        torch.device("cuda", device) if names else torch.device("cpu"),
    )
    size = arraysize * dtype.itemsize
    if names and 3 * size > torch.cuda.mem_get_info(where)[0]:
        raise UsageError(f"three arrays of {size / 1e9:.1f} GB do not fit in the GPU's free memory")

    for line in (
        "BabelStream variant: not the official code",
        f"Implementation: rooftune on {names[device]}"
        if names
        else "Implementation: PyTorch on the CPU (no GPU found)",
        f"Running kernels {numtimes} times",
        f"Precision: {'float' if single else 'double'}",
        f"Array size: {size / 1e6:.1f} MB (={size / 1e9:.1f} GB)",
        f"Total size: {3 * size / 1e6:.1f} MB (={3 * size / 1e9:.1f} GB)",
    ):
        typer.echo(line, err=csv)
    timed, faults = run(arraysize, numtimes, dtype, SELECTIONS[only.capitalize()], where)
    for fault in faults:
        typer.echo(f"FAILED validation of {fault}", err=True)
    if faults:
        raise typer.Exit(1)

    rows = [(x.function, numtimes, arraysize, dtype.itemsize, x.megabytes_per_second, *x.spread) for x in timed]
    if csv:
        typer.echo("\n".join([CSV_HEADER, *("{},{},{},{},{:.3f},{:.6g},{:.6g},{:.6g}".format(*row) for row in rows)]))
    else:
        typer.echo(f"{'Function':<12}{'MB/s':<12}{'Min (sec)':<12}{'Max':<12}Average")
        for function, _, _, _, rate, fastest, slowest, mean in rows:
            typer.echo(f"{function:<12}{rate:<11.3f} {fastest:<12.5f}{slowest:<12.5f}{mean:.5f}")
    if json:
        record.write(
            json, "babelstream", record.here([dict(zip(CSV_HEADER.split(","), row, strict=True)) for row in rows])
        )
