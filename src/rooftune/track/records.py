"""Comparing two run records. They were made at different times, so more than the code may lie between them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rooftune.core.loading import UsageError, matches
from rooftune.measure.provenance import device_name
from rooftune.measure.record import Run
from rooftune.measure.result import OURS, Result
from rooftune.measure.stats import Ratio, unpaired_ratio
from rooftune.track import verdicts
from rooftune.track.verdicts import NOISY, RISK, SAME, UNTIMED, Change, Comparison


def mismatches(before: Run, after: Run) -> list[str]:
    """What makes the times of two records mean different things."""
    found = []
    if device_name(before.machine) != device_name(after.machine):
        found.append(f"they ran on {device_name(before.machine)} and on {device_name(after.machine)}")
    for name in {**before.protocol, **after.protocol}:
        if before.protocol.get(name) != after.protocol.get(name):
            found.append(
                f"their timing protocols differ in {name}: {before.protocol.get(name)} and {after.protocol.get(name)}"
            )
    return found


def _times(result: Result, name: str = OURS) -> np.ndarray:
    return np.array(result.timings[name].samples.on(result.clock))


def _time_change(before: Result, after: Result, threshold: float, confidence: float) -> Ratio:
    """A card's speed drifts between runs, and a peer that ran beside both shows by how much.

    An alarm needs the time and the ratio to that peer to agree. An unchanged ratio is enough for "same".
    """
    plain = unpaired_ratio(_times(before), _times(after), confidence)
    peer = next((name for name in after.peers if name in before.peers), None)
    if peer is None:
        return plain
    relative = unpaired_ratio(_times(before) / _times(before, peer), _times(after) / _times(after, peer), confidence)
    both = verdicts.hull([plain, relative])
    return relative if [verdicts.verdict_on(x, threshold) for x in (both, relative)] == [NOISY, SAME] else both


def _change(before: Result | None, after: Result | None, threshold: float, confidence: float) -> Change:
    verdict = verdicts.without_timing(before, after)
    if verdict or not (before and after and before.timings and after.timings):
        return verdicts.change(before, after, verdict or UNTIMED)
    time = _time_change(replace(before, clock=after.clock), after, threshold, confidence)
    return verdicts.change(before, after, verdicts.verdict_on(time, threshold), time)


def compare_records(before: Run, after: Run, threshold: float, patterns: Sequence[str], anyway: bool) -> Comparison:
    problems = mismatches(before, after)
    if problems and not anyway:
        raise UsageError(f"these records are not comparable: {'; '.join(problems)}. --anyway compares them")
    old, new = (
        {x.name: x for x in record.results if not patterns or matches(x.case, patterns)} for record in (before, after)
    )
    if not old.keys() & new.keys():
        raise UsageError(f"these records have no {'matching ' * bool(patterns)}case in common")
    if len({str(x.machine.get("python")).rpartition(".")[0] for x in (before, after)}) > 1:
        old = {name: replace(x, digest=new.get(name, x).digest) for name, x in old.items()}  # it is of the bytecode
    names = {**new, **old}
    changes = [_change(old.get(name), new.get(name), threshold, 1 - RISK / len(names)) for name in names]
    notes = [f"NOT COMPARABLE: {problem}" for problem in problems] + verdicts.circumstances(before, after)
    if any(change.time and not set(old[change.name].peers) & set(new[change.name].peers) for change in changes):
        notes.append("A case without a peer cannot tell a change of the code from a drift of the machine.")
    return Comparison(before, after, threshold, changes, notes)
