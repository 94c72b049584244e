"""A range of commits: every one in turn, or by bisection the one that caused a slowdown."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from rooftune.core.loading import UsageError
from rooftune.measure.jobs import Key
from rooftune.measure.provenance import Code, Facts
from rooftune.measure.result import Result
from rooftune.track.revisions import Repository, Revision
from rooftune.track.side import BuildError, CaseFailure, Request, Side, failed
from rooftune.track.turns import Standard, compare_sides
from rooftune.track.verdicts import FASTER, FIXED, SLOWER, WRONG, Change, Comparison

Report = Callable[[str], None]


@dataclass
class Step:
    code: Code
    skipped: str | None = None
    """Why it does not build."""
    results: list[Result] = field(default_factory=list)
    """Beside the peers."""
    changes: list[Change] = field(default_factory=list)
    """Against the last commit that built."""


def _beside_peers(side: Side, key: Key, seconds: float) -> Result:
    try:
        return side.ask("beside_peers", key, seconds)
    except CaseFailure as failure:
        return failed(key, failure)


def _across_fault(fixed: Change, last_right: Mapping[Key, Side], side: Side, standard: Standard) -> Change:
    """A fix may cost speed, which shows only against the last commit that was right."""
    key = fixed.op, fixed.case
    if key not in last_right:
        return fixed
    (change,) = compare_sides(last_right[key], side, standard, only=[key]).changes
    change.differences.append(f"right again, and compared with {last_right[key].revision}")
    return change if change.verdict in (FASTER, SLOWER) else fixed


def _note_lost_tuning(changes: Sequence[Change], before: Sequence[Result], after: Sequence[Result]) -> None:
    """A change is measured with the tuned config on both sides, and a commit's own time with its own config."""
    old, new = ({x.name: x.source for x in results} for results in (before, after))
    for change in changes:
        if [old.get(change.name), new.get(change.name)].count("tuned") == 1 and change.time:
            change.differences.append("your tuned config fits only one of the two commits, and so only one's own time")


def history(
    repository: Repository, revisions: Sequence[Revision], request: Request, standard: Standard, report: Report
) -> tuple[list[Step], Facts]:
    """A step is marked by turns between neighbours, which is far finer than setting their ratios side by side."""
    standard, steps = replace(standard, comparisons=max(1, len(revisions) - 1)), []
    last: Side | None = None
    last_right: dict[Key, Side] = {}
    with ExitStack() as stack:
        for revision in revisions:
            report(f"{revision} {revision.code.subject}")
            side = stack.enter_context(Side(repository, revision, request))
            try:
                side.load()
            except BuildError as error:
                steps.append(Step(revision.code, error.cause))
                side.close()
                continue
            results = [_beside_peers(side, key, standard.seconds / 8) for key in side.keys]
            side.prove()
            changes = compare_sides(last, side, standard).changes if last else []
            changes = [_across_fault(x, last_right, side, standard) if x.verdict == FIXED else x for x in changes]
            _note_lost_tuning(changes, next((x.results for x in steps[::-1] if not x.skipped), []), results)
            steps.append(Step(side.code, None, results, changes))
            earlier = {*last_right.values(), last}
            last, last_right = side, last_right | {(x.op, x.case): side for x in results if x.ok}
            for other in filter(None, earlier):
                other.stop() if other in last_right.values() else other.close()
    if last is None:
        raise UsageError(f"none of the {len(steps)} commits builds. The last: {steps[-1].skipped}")
    return steps, last.machine


@dataclass
class Bisection:
    whole: Comparison
    """Of the two ends."""
    suspects: list[Code] = field(default_factory=list)
    """The first bad commit, after any before it that had to be skipped. Empty if nothing regressed."""
    own: Comparison | None = None
    """Of the last good commit and the first bad one."""
    skipped: list[Step] = field(default_factory=list)


def _is_bad(change: Change, worst: Change) -> bool | None:
    """Whether a commit has the larger part of the regression. None if it cannot show."""
    if change.verdict == WRONG:
        return True if worst.time is None else None
    if change.time is None:
        return None
    return worst.time is not None and change.time.value**2 > worst.time.value


def bisect(
    repository: Repository, revisions: Sequence[Revision], request: Request, standard: Standard, report: Report
) -> Bisection:
    """It follows the case that regressed most."""
    with ExitStack() as stack:
        sides = [stack.enter_context(Side(repository, revision, request)) for revision in revisions]
        report(f"the ends, {revisions[0]} and {revisions[-1]}")
        found = Bisection(compare_sides(sides[0], sides[-1], standard))
        sides[-1].stop()
        right_before = {result.name for result in found.whole.before.results if result.ok}
        regressed = [x for x in found.whole.changes if x.regressed and x.name in right_before]
        if not regressed:
            return found
        worst = max(regressed, key=lambda x: x.time.value if x.time else float("inf"))
        # Telling none of the slowdown from all of it takes fewer rounds than finding the least change.
        coarse = replace(standard, threshold=worst.time.value - 1 if worst.time else 1)
        good, bad, skipped = 0, len(sides) - 1, {}
        while open_places := [place for place in range(good + 1, bad) if place not in skipped]:
            place = open_places[len(open_places) // 2]
            report(f"{revisions[place]} {revisions[place].code.subject}")
            try:
                only = [(worst.op, worst.case)]
                (change,) = compare_sides(sides[0], sides[place], coarse, only=only, confirm=False).changes
                is_bad, cause = _is_bad(change, worst), f"{change.name}: {change.verdict}"
            except BuildError as error:
                is_bad, cause = None, error.cause
            sides[place].stop()
            if is_bad is None:
                skipped[place] = Step(revisions[place].code, cause)
            else:
                good, bad = (good, place) if is_bad else (place, bad)
        sides[0].stop()
        report(f"confirming {revisions[bad]}")
        keys = [(x.op, x.case) for x in regressed]
        found.own = compare_sides(sides[good], sides[bad], standard, only=keys)
        found.suspects = [revision.code for revision in revisions[good + 1 : bad + 1]]
        found.skipped = [skipped[place] for place in sorted(skipped)]
        return found
