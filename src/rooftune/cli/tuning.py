"""`rooftune tune`, `rooftune explain` and `rooftune configs`."""

import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from rooftune.cli.common import ConfigText, JsonFile, Patterns, Sizes, Targets, code_of, parse_config, show, writable
from rooftune.core import lookup, store, toolchain
from rooftune.core.gpu import default_device, gpu_of
from rooftune.core.loading import UsageError, load
from rooftune.core.op import Op
from rooftune.measure import record
from rooftune.measure.checker import runs_on_cpu
from rooftune.measure.inputs import build
from rooftune.measure.jobs import jobs
from rooftune.measure.progress import Steps
from rooftune.measure.table import duration, plain_table
from rooftune.search import journal
from rooftune.search.explanation import explain_call
from rooftune.search.trials import TuningError, new_worker
from rooftune.search.tuner import DEFAULT_BUDGET, Tuned, tune_call

WORTH_SHIPPING = 1.02
"""A shipped entry serves a whole bucket, where a smaller gain on one problem is no gain."""


def _ship(op: Op, card: str, tuned: Tuned) -> None:
    """Put a winner in the op's shipped table, or take the old one out if the default rule now does as well."""
    (path,) = op.shipped_files
    entry = store.Entry(op.name, tuned.problem, card, op.space.plain(tuned.config), toolchain.VERSION)
    kept = [other for other in (store.read(path) if path.exists() else []) if other.key[:3] != entry.key[:3]]
    if tuned.gain and tuned.gain.low >= WORTH_SHIPPING:
        kept.append(
            replace(
                entry,
                seconds=float(f"{tuned.seconds:.3g}"),
                default_seconds=float(f"{tuned.seconds * tuned.gain.value:.3g}"),
            )
        )
    store.write(path, kept)


def _bucket(op: Op, case: Callable[[], Any]) -> str | None:
    """None for a case that cannot be built here, which may not even have been asked for."""
    try:
        return op.entry(build(case), {}).problem
    except (UsageError, torch.OutOfMemoryError):
        return None


def tune(
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    budget: Annotated[float, typer.Option(min=0.1, help="Seconds to spend on each case.")] = DEFAULT_BUDGET,
    ship: Annotated[bool, typer.Option("--ship", help="Also write the winners into the package's tables.")] = False,
    json: JsonFile = None,
) -> None:
    """Search for each case's fastest right config, and store it. A search that was stopped goes on where it was."""
    wanted, gpu = jobs(targets, case, size), gpu_of(default_device())
    card = gpu and lookup.table_card(gpu)
    for job in wanted:
        if not gpu and not runs_on_cpu(job.op, next(iter(job.cases.values()))):
            raise UsageError(f"there is no GPU here to tune {job.op.name} on; `rooftune check` works without one")
        if ship and not (card and job.op.folder):
            raise UsageError("--ship is for the built-in ops, on a Hopper GPU")
    results: list[Tuned] = []
    failures = []
    try:
        with Steps(sum(len(job.cases) for job in wanted)) as steps, new_worker() as worker, torch.no_grad():
            for _, op, cases in wanted:
                declared = {} if op.folder else op.checks | op.cases | cases
                buckets = {name: _bucket(op, make) for name, make in declared.items()}
                for name, make in cases.items():
                    steps.begin(f"{op.name} {name}")
                    call = build(make)
                    problem = op.entry(call, {}).problem
                    if (op.name, problem) in {(x.op, x.problem) for x in results}:
                        continue  # an earlier case speaks for this bucket
                    others = {x: build(declared[x]) for x in declared if x != name and buckets[x] == problem}
                    try:
                        results.append(tune_call(op, call, budget, worker, steps.advance, others))
                    except TuningError as error:
                        failures.append(f"{op.name} {name} was not tuned: {error}")
                        continue
                    if ship and card:
                        _ship(op, card, results[-1])
    finally:
        show(*map(repr, results), *failures, *[f"Tuned configs are in {store.user_file()}"] * bool(results))
    if json:
        record.write(json, "tune", record.here(results, code_of(wanted)))
    if failures:
        raise typer.Exit(1)


def explain(
    targets: Targets = None, case: Patterns = None, size: Sizes = None, config: ConfigText = None, json: JsonFile = None
) -> None:
    """Show each case's config, where it came from, and what limits it."""
    results = []
    with torch.no_grad():
        for _, op, cases in jobs(targets, case, size, small=False):
            for make in cases.values():
                results.append(explain_call(op, build(make), parse_config(config)))
                show(results[-1], "")
    if json:
        record.write(json, "explain", record.here(results))
    if any(found.fault for found in results):
        raise typer.Exit(1)


configs = typer.Typer(help="List, export and clear tuned configs.", no_args_is_help=True)


OpNames = Annotated[list[str] | None, typer.Argument(help="Only these ops, families or files of ops. Default: all.")]


class _Wanted:
    """Which entries some names or files stand for. Another project may have an op of the same name as a file's."""

    def __init__(self, targets: list[str] | None) -> None:
        self.sources = {op.name: op.digest for x in targets or () if ".py" in x for op in load(x)}
        self.names = [x for x in targets or () if ".py" not in x]

    def __call__(self, entry: store.Entry) -> bool:
        if entry.op in self.names or entry.op.partition(".")[0] in self.names or not (self.names or self.sources):
            return True
        return entry.op in self.sources and entry.source in ("", self.sources[entry.op])

    def left_out(self, entries: list[store.Entry]) -> list[str]:
        others = Counter(entry.op for entry in entries if entry.op in self.sources and not self(entry))
        return [f"{n} tuned for other source left out; give the name {op} to take them too" for op, n in others.items()]


def _own_entries() -> list[store.Entry]:
    path = store.user_file()
    return store.read(path) if path.exists() else []


@configs.command("list")
def list_configs(
    ops: OpNames = None,
    file: Annotated[Path | None, typer.Option(help="List this exported file instead.")] = None,
) -> None:
    """List the tuned configs."""
    path = file or lookup.frozen_file()
    wanted, entries = _Wanted(ops), store.read(path) if path else _own_entries()
    rows = [
        (
            x.op,
            x.problem,
            x.gpu,
            x.triton,
            repr(x.config),
            duration(x.seconds) if x.seconds else "",
            f"{x.default_seconds / x.seconds:.2f}x" if x.seconds and x.default_seconds else "",
        )
        for x in filter(wanted, entries)
    ]
    table = plain_table(("op", "problem", "GPU", "Triton", "config", "time", "over default"), rows, left=5)
    show(*[table] * bool(rows), f"{len(rows)} in {path or store.user_file()}", *wanted.left_out(entries))


@configs.command()
def export(
    file: Annotated[Path, typer.Argument(dir_okay=False, callback=writable, help="Its other entries are kept.")],
    ops: OpNames = None,
) -> None:
    """Add the tuned configs to a file that a team can commit, and freeze with ROOFTUNE_CONFIGS=FILE."""
    wanted, own = _Wanted(ops), _own_entries()
    if not (entries := list(filter(wanted, own))):
        names = ", ".join([*wanted.names, *wanted.sources])
        raise UsageError(f"nothing is tuned{names and ' for ' + names}; see `rooftune configs list`")
    store.write(file, [*(store.read(file) if file.exists() else []), *entries])
    show(f"{len(entries)} written to {file}", *wanted.left_out(own))


@configs.command()
def clear(ops: OpNames = None) -> None:
    """Forget tuned configs, and the trials that searches would resume from."""
    removed = store.remove(wanted := _Wanted(ops))
    for name in {*(entry.op for entry in removed), *wanted.names, *wanted.sources} if ops else [""]:
        shutil.rmtree(journal.folder(name), ignore_errors=True)
    show(f"{len(removed)} removed from {store.user_file()}", *wanted.left_out(_own_entries()))
