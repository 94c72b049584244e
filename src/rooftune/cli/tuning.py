"""`rooftune tune`."""

from typing import Annotated

import torch
import typer

from rooftune.cli.common import JsonFile, Patterns, Sizes, Steps, Targets, jobs, show
from rooftune.core import store
from rooftune.core.loading import UsageError
from rooftune.measure import record
from rooftune.measure.checker import runs_on_cpu
from rooftune.measure.inputs import build
from rooftune.search.tuner import DEFAULT_BUDGET, tune_call


def tune(
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    budget: Annotated[float, typer.Option(min=0.1, help="Seconds to spend on each case.")] = DEFAULT_BUDGET,
    json: JsonFile = None,
) -> None:
    """Check and time the configs of each case, and store the winner."""
    wanted, results = jobs(targets, case, size), []
    for job in wanted:
        if not torch.cuda.is_available() and not runs_on_cpu(job.op, next(iter(job.cases.values()))):
            raise UsageError(f"there is no GPU here to tune {job.op.name} on; `rooftune check` works without one")
    with Steps(sum(len(job.cases) for job in wanted)) as steps, torch.no_grad():
        for job in wanted:
            for name, make in job.cases.items():
                steps.begin(f"{job.op.name} {name}")
                results.append(tune_call(job.op, build(make), budget, steps.advance))
    show(*map(repr, results), f"Tuned configs are in {store.user_file()}")
    if json:
        record.write(json, "tune", results)
