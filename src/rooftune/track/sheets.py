"""Runs, comparisons, histories and bisections as tables."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rooftune.measure.provenance import Code, headline
from rooftune.measure.record import Record, Run
from rooftune.measure.result import Result
from rooftune.track.formats import Sheet
from rooftune.track.history import Bisection, Step
from rooftune.track.verdicts import NOISY, SAME, UNTIMED, WRONG, Change, Comparison

KINDS = {"bench": list[Result], "compare": Comparison, "history": list[Step], "bisect": Bisection}
"""What each command's record holds."""


def origin(record: Record) -> str:
    return f"{headline(record.machine)}{f', commit {record.code}' if record.code else ''}, {record.date[:10]}"


def run_sheet(record: Run) -> Sheet:
    columns = [
        *(("case", "name"), ("time", "seconds"), ("fastest peer", "name"), ("its time", "seconds")),
        *(("speed-up", "ratio"), ("of roof", "share"), ("error", "error"), ("check", "verdict")),
    ]
    rows: list[Sequence[Any]] = []
    for x in record.results:
        peer = next(iter(x.peers), None)
        theirs = x.timings[peer].samples.median(x.clock) if peer else None
        rows.append([x.name, x.seconds, peer, theirs, x.ratio, x.roof_share(), x.error, "ok" if x.ok else WRONG])
    notes = [f"{x.name}: {x.fault}" for x in record.results if x.fault]
    return Sheet(
        columns, rows, origin(record), notes + list(dict.fromkeys(note for x in record.results for note in x.notes))
    )


def _named(code: Code | None) -> str:
    return "an unknown commit" if code is None else f"{code}{f' ({code.subject})' * (not code.modified)}"


def _explanations(changes: Sequence[Change]) -> list[str]:
    """Cases that differ alike share a line."""
    cases: dict[str, list[str]] = {}
    for change in changes:
        for difference in change.differences:
            cases.setdefault(difference, []).append(change.name)
    return [f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {text}" for text, names in cases.items()]


def comparison_sheet(comparison: Comparison) -> Sheet:
    """Regressions come first."""
    columns = [
        ("case", "name"),
        ("verdict", "verdict"),
        ("before", "seconds"),
        ("after", "seconds"),
        ("change in time", "shift"),
    ]
    changes = sorted(comparison.changes, key=lambda x: (x.verdict != WRONG, not x.regressed))
    counts = Counter(change.verdict for change in changes)
    notes = [", ".join(f"{count} {verdict}" for verdict, count in counts.items()) + "."]
    if counts[SAME]:
        notes[0] += f' "Same" rules out a change of {comparison.threshold * 100:.3g}%.'
    if counts[NOISY]:
        notes[0] += " More --seconds may settle what is too noisy."
    title = (
        f"{_named(comparison.before.code)} → {_named(comparison.after.code)}, on {headline(comparison.after.machine)}"
    )
    rows: list[Sequence[Any]] = [[x.name, x.verdict, x.before, x.after, x.time] for x in changes]
    return Sheet(columns, rows, title, notes + comparison.notes + _explanations(changes))


def marks(step: Step) -> list[Change]:
    """The changes of a commit that are worth a mark."""
    return [change for change in step.changes if change.verdict not in (SAME, NOISY, UNTIMED)]


def _skipped(steps: Sequence[Step]) -> list[str]:
    return [f"Skipped {_named(step.code)}: {step.skipped}" for step in steps if step.skipped]


def history_sheet(record: Record[list[Step]]) -> Sheet:
    columns = [
        *(("case", "name"), ("commit", "name"), ("subject", "name"), ("time", "seconds"), ("speed-up", "ratio")),
        *(("step", "verdict"), ("change in time", "shift")),
    ]
    rows: dict[str, list[Sequence[Any]]] = {}
    notes = []
    for step in record.results:
        changes = {change.name: change for change in step.changes if change.verdict not in (SAME, UNTIMED)}
        for x in step.results:
            mark = (
                (changes[x.name].verdict, changes[x.name].time)
                if x.name in changes
                else (None if x.ok else WRONG, None)
            )
            subject = "the working tree" if step.code.modified else step.code.subject[:50]
            rows.setdefault(x.name, []).append([x.name, str(step.code), subject, x.seconds, x.ratio, *mark])
        notes += [f"{step.code}, {line}" for line in _explanations(marks(step))]
    listed = [row for group in rows.values() for row in group]
    return Sheet(columns, listed, headline(record.machine), notes + _skipped(record.results))


def bisection_sheet(found: Bisection) -> Sheet:
    sheet = comparison_sheet(found.own or found.whole)
    if found.own is None:
        outcome = "No case that was right at the first end has regressed, so there is nothing to bisect."
    elif not any(change.regressed for change in found.own.changes):
        outcome = f"The slowdown passes its half at {_named(found.suspects[-1])}, whose own share is not confirmed."
    elif len(found.suspects) == 1:
        outcome = f"The first bad commit is {_named(found.suspects[0])}."
    else:
        outcome = f"The first bad commit is one of {', '.join(map(_named, found.suspects))}."
    own = {x.name for x in found.own.changes if x.regressed} if found.own else None
    others = [x.name for x in found.whole.changes if own and x.regressed and x.name not in own]
    sheet.notes += [f"Another commit made these regress; bisect them with -k: {', '.join(others)}"] * bool(others)
    sheet.notes += [*_skipped(found.skipped), outcome]
    return sheet


def sheet_of(command: str, record: Record) -> Sheet:
    if command in ("bench", "history"):
        return run_sheet(record) if command == "bench" else history_sheet(record)
    return comparison_sheet(record.results) if command == "compare" else bisection_sheet(record.results)
