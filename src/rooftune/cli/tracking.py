"""`rooftune compare`, `rooftune history` and `rooftune bisect`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from rooftune.cli.common import JsonFile, Patterns, Sizes, Targets, show
from rooftune.core.loading import UsageError
from rooftune.measure import record
from rooftune.measure.progress import Steps
from rooftune.measure.record import Record
from rooftune.track import history as ranges
from rooftune.track import sheets
from rooftune.track.records import compare_records
from rooftune.track.revisions import WORKING_TREE, Repository, Revision
from rooftune.track.side import Request, Side
from rooftune.track.turns import PROTOCOL, SECONDS, Standard, compare_sides
from rooftune.track.verdicts import THRESHOLD, Change

Threshold = Annotated[
    float, typer.Option(min=0.01, max=1000, help="The least change to catch, in percent of the time.")
]
Seconds = Annotated[float, typer.Option(min=0, help="The most time to spend on turns for one case.")]
Setup = Annotated[str | None, typer.Option(help="A shell command that builds each revision's copy, run at its root.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds after which loading or a case counts as hung.")]
Span = Annotated[
    str,
    typer.Argument(
        metavar="A..B", help="From A to B, by first parents. A.. ends at HEAD, and A... in the working tree."
    ),
]


def _finish(command: str, found: Record, json: Path | None, regressed: bool) -> None:
    if json:
        record.write(json, command, found)
    show(sheets.sheet_of(command, found))
    if regressed:
        raise typer.Exit(1)


def _any_regressed(changes: Iterable[Change]) -> bool:
    return any(change.regressed for change in changes)


def _is_record(name: str) -> bool:
    return name.lower().endswith(".json") or (Path(name).is_file() and not name.endswith(".py"))


def compare(
    before: Annotated[
        str, typer.Argument(metavar="A", help="A git revision, '.' for the working tree, or a run record.")
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="The same, for the newer side.")],
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    threshold: Threshold = 100 * THRESHOLD,
    seconds: Seconds = SECONDS,
    setup: Setup = None,
    timeout: Timeout = Request.timeout,
    anyway: Annotated[bool, typer.Option("--anyway", help="Compare records from different GPUs or protocols.")] = False,
    json: JsonFile = None,
) -> None:
    """Say for each case whether B is faster than A, slower, the same or wrong, and what changed."""
    records = _is_record(before) and _is_record(after)  # a file may have the name of a branch
    if not records and any(name.lower().endswith(".json") for name in (before, after)):
        raise UsageError("give two revisions or two records; `rooftune bench --json FILE` makes a record")
    if records:
        if targets or size or setup:
            raise UsageError("records are compared as they are; -k selects some of their cases")
        if json and json.resolve() in (Path(before).resolve(), Path(after).resolve()):
            raise UsageError(f"--json would write over the record {json}")
        old, new = (record.read_run(Path(name)) for name in (before, after))
        found = compare_records(old, new, threshold / 100, case or [], anyway)
    else:
        repository, request = Repository(), Request(targets or [], case or [], size or [], setup, timeout)
        first, second = repository.revision(before), repository.revision(after)
        with Side(repository, first, request) as a, Side(repository, second, request) as b, Steps(1) as steps:
            steps.begin(f"loading {first} and {second}")
            found = compare_sides(a, b, Standard(threshold / 100, seconds), steps.begin_one_of)
            if not set(a.keys) & set(b.keys) and not _any_regressed(found.changes):
                raise UsageError(f"{first} and {second} have no case in common; was an op or a case renamed?")
    last = found.after
    _finish("compare", Record(found, last.machine, last.protocol, last.code), json, _any_regressed(found.changes))


def _revisions(repository: Repository, span: str) -> list[Revision]:
    first, dots, last = span.partition("..")
    if not (first and dots) or (last.startswith(".") and last != WORKING_TREE):
        raise UsageError(f"give a range as A..B, such as v1.0..HEAD or HEAD~10..; got {span!r}")
    return repository.between(repository.revision(first), repository.revision(last or "HEAD"))


def history(
    span: Span,
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    threshold: Threshold = 100 * THRESHOLD,
    seconds: Seconds = SECONDS,
    setup: Setup = None,
    timeout: Timeout = Request.timeout,
    json: JsonFile = None,
) -> None:
    """Give each commit's ratio to the peer, from A to B, and mark the steps."""
    repository, request = Repository(), Request(targets or [], case or [], size or [], setup, timeout)
    revisions = _revisions(repository, span)
    with Steps(len(revisions)) as steps:
        found, machine = ranges.history(repository, revisions, request, Standard(threshold / 100, seconds), steps.begin)
    regressed = any(
        _any_regressed(step.changes) or any(x.fault and not x.out_of_memory for x in step.results) for step in found
    )
    _finish("history", Record(found, machine, PROTOCOL, revisions[-1].code), json, regressed)


def bisect(
    span: Span,
    targets: Targets = None,
    case: Patterns = None,
    size: Sizes = None,
    threshold: Threshold = 100 * THRESHOLD,
    seconds: Seconds = SECONDS,
    setup: Setup = None,
    timeout: Timeout = Request.timeout,
    json: JsonFile = None,
) -> None:
    """Name the commit between A and B that made a case slower or wrong."""
    repository, request = Repository(), Request(targets or [], case or [], size or [], setup, timeout)
    revisions = _revisions(repository, span)
    with Steps(2 + max(0, len(revisions) - 2).bit_length()) as steps:
        found = ranges.bisect(repository, revisions, request, Standard(threshold / 100, seconds), steps.begin)
    last = found.whole.after
    _finish("bisect", Record(found, last.machine, PROTOCOL, last.code), json, _any_regressed(found.whole.changes))
