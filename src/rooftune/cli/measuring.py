"""`rooftune bench` and `rooftune check`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.text import Text

from rooftune.cli.common import ConfigText, JsonFile, Patterns, Sizes, Targets, code_of, parse_config, show
from rooftune.core import toolchain
from rooftune.core.cache import clear_cache
from rooftune.core.loading import UsageError, drawn_cases
from rooftune.measure import provenance, record
from rooftune.measure.benchmark import measure
from rooftune.measure.checker import Checked, check_without_gpu, gpu_is_lost, run_checks, runs_on_cpu
from rooftune.measure.inputs import build
from rooftune.measure.jobs import Job, jobs
from rooftune.measure.progress import Steps
from rooftune.measure.result import Result
from rooftune.measure.table import plain_table, results_table


def _measure_all(
    wanted: list[Job], config: dict[str, Any] | None, seconds: float, extra: list[str], json: Path | None
) -> list[Result]:
    results, skipped, inspect = [], [], json is not None
    code = code_of(wanted) if json else None
    try:
        with Steps(sum(len(job.cases) for job in wanted)) as steps:
            for _, op, cases in wanted:
                peers = [*extra, *(name for name, peer in op.peers.items() if not peer.optional)]
                for name, make in cases.items():
                    steps.begin(f"{op.name} {name}")
                    try:
                        results.append(
                            measure(op, build(make), name, config, seconds, peers, inspect=inspect, raising=False)
                        )
                    except torch.OutOfMemoryError:
                        skipped.append(f"{op.name} {name} skipped: the case and its reference do not fit in GPU memory")
                    if gpu_is_lost():
                        skipped.append("After this fault the GPU cannot be used again, so nothing more was timed.")
                        return results
                    clear_cache()
                    torch.cuda.empty_cache()
    finally:  # after Ctrl-C too, show and keep what was measured
        if results or skipped:
            show(provenance.headline(provenance.machine()))
            show(results_table(results), *skipped)
            if json:
                record.write(json, "bench", record.here(results, code))
    return results


def bench(
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    config: ConfigText = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend timing each case.")] = 1.0,
    random: Annotated[int, typer.Option(min=0, help="Time this many random problems instead.")] = 0,
    seed: Annotated[int, typer.Option(help="The seed of the random problems.")] = 0,
    peer: Annotated[list[str] | None, typer.Option(help="Time this optional peer too, such as torch.compile.")] = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases and stop.")] = False,
    json: JsonFile = None,
) -> None:
    """Check each case, then time it beside its peers."""
    wanted, given = jobs(targets, case, size), parse_config(config)
    if random:
        wanted = [job._replace(cases=drawn_cases(job.op, random, seed)) for job in wanted if job.op.drawn]
        if not wanted:
            raise UsageError("--random needs an op that can draw problems, such as gemm")
    for name in set(peer or ()) - {name for job in wanted for name in job.op.peers}:
        raise UsageError(f"there is no peer named {name!r}")
    if list_cases:
        show(*(f"{job.op.name} {name}" for job in wanted for name in job.cases))
        return
    untimed = []
    if not torch.cuda.is_available():
        untimed = [job for job in wanted if not runs_on_cpu(job.op, next(iter(job.cases.values())))]
        wanted = [job for job in wanted if job not in untimed]

    results = _measure_all(wanted, given, seconds, peer or [], json) if wanted else []
    checks = []
    if untimed:
        if given is not None:
            raise UsageError(
                "--config says what to time, and there is no GPU here to time it on; try `rooftune explain`"
            )
        show("There is no GPU here, so no kernel is timed. They are checked instead, as by `rooftune check`.")
        checks = _check([job if size else job._replace(cases=job.op.checks or job.cases) for job in untimed], configs=1)
        if json and not wanted:
            record.write(json, "check", record.here(checks, code_of(untimed)))
    if any(result.fault for result in results) or any(checked.fault for checked in checks):
        raise typer.Exit(1)


def _check(wanted: list[Job], configs: int) -> list[Checked]:
    on_gpu = torch.cuda.is_available()
    checks: list[Checked] = []
    if not toolchain.INSTALLED and any(job.op.folder for job in wanted):
        show("Triton is not installed (it exists for Linux only), so the built-in kernels cannot be checked here.")
        wanted = [job for job in wanted if not job.op.folder]
    with Steps(len(wanted)) as steps, torch.no_grad():
        for target, op, cases in wanted:
            steps.begin(f"check {op.name}")
            checks += run_checks(op, cases, configs) if on_gpu else check_without_gpu(target, op, cases, configs)
            if gpu_is_lost():
                break

    rows, notes = [], []
    for (op_name, name, how), group in itertools.groupby(checks, lambda x: (x.op, x.case, x.how)):
        batch = list(group)
        errors, wrong = [x.error for x in batch if x.error is not None], sum(x.fault is not None for x in batch)
        verdict = Text(f"{wrong} FAILED", "bold red") if wrong else Text("" if how == "skipped" else "ok", "green")
        how = "compiled for sm_90" if how == "compiled" else how
        rows.append([f"{op_name} {name}", how, str(len(batch)), f"{max(errors):.1e}" if errors else "", verdict])
        for fault in dict.fromkeys(x.fault for x in batch if x.fault):
            first, *others = (x.config for x in batch if x.fault == fault)
            notes.append(f"{op_name} {name} {first}{f' and {len(others)} more' * bool(others)}: {fault}")
        notes += dict.fromkeys(f"{op_name} {name}: {x.note}" for x in batch if x.note)
    show(plain_table(("case", "how", "configs", "worst error", ""), rows, left=2), *notes)
    return checks


def check(
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    configs: Annotated[int, typer.Option(min=0, help="Configs per case: the one in use, then others. 0 is all.")] = 4,
    json: JsonFile = None,
) -> None:
    """Run configs against the reference. Without a GPU, interpret the plain Triton kernels and compile the rest."""
    wanted = jobs(targets, case, size, small=True)
    checks = _check(wanted, configs)
    if json:
        record.write(json, "check", record.here(checks, code_of(wanted)))
    if any(checked.fault for checked in checks):
        raise typer.Exit(1)
