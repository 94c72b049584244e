"""Comparing two revisions: their workers take turns on one case at a time, until the verdict is clear."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rooftune.core.loading import matches
from rooftune.measure import timer
from rooftune.measure.jobs import Key
from rooftune.measure.record import Record
from rooftune.measure.result import OURS, Result, Timing
from rooftune.measure.stats import Ratio, speedup
from rooftune.track import verdicts
from rooftune.track.side import CaseFailure, Side, failed
from rooftune.track.verdicts import FASTER, NOISY, RISK, SLOWER, THRESHOLD, UNTIMED, Change, Comparison

LOOKS = 8
"""The samples are looked at this often at the most, each time twice as many. The looks share the risk."""
SECONDS = 4.5

PROTOCOL = timer.PROTOCOL | {"turns between": "processes"}


def _silently(label: str, left: int) -> None:
    pass


@dataclass(frozen=True)
class Standard:
    """How sure, and of how small a change."""

    threshold: float = THRESHOLD
    seconds: float = SECONDS
    """The most to spend on a case's turns, once it has the fewest rounds that can decide."""
    comparisons: int = 1
    """How many comparisons share the risk."""


@dataclass
class _Outcome:
    results: list[Result | None]
    verdict: str
    time: Ratio | None = None


def _take_turns(sides: Sequence[Side], standard: Standard, risk: float) -> Ratio:
    # Each turn has a fixed cost, so both sides must share it among equally many calls, and be timed the same way.
    calls, long = map(min, zip(*(side.ask("warm_up") for side in sides), strict=True))
    times: tuple[list[float], list[float]] = [], []
    shuffle, order, deadline = random.Random().shuffle, [0, 1], time.monotonic() + standard.seconds
    risk /= LOOKS
    least = int(2 / risk).bit_length() + 2  # with fewer rounds, even their whole range is too little of an interval
    for look in range(LOOKS):
        while len(times[0]) < least << look and (not look or time.monotonic() < deadline):
            shuffle(order)
            for index in order:
                times[index].append(sides[index].ask("turn", calls, long))
        ratio = speedup(*times, confidence=1 - risk)
        if verdicts.verdict_on(ratio, standard.threshold) != NOISY or time.monotonic() >= deadline:
            break
    return ratio


def _check(
    sides: Sequence[Side], key: Key, config: Mapping[str, Any] | None = None
) -> tuple[list[Result | None], bool]:
    """Each side's result, and whether all are ready for turns. One at a time, since an op may time itself."""
    results: list[Result | None] = [None, None]
    timed = True
    for index, side in enumerate(sides):
        try:
            results[index], ready = side.ask("check", key, config) if key in side.keys else (None, False)
            side.prove()
        except CaseFailure as failure:
            results[index], ready = failed(key, failure), False
        timed &= ready
    return results, timed


def _compare_case(sides: Sequence[Side], key: Key, standard: Standard, risk: float) -> _Outcome:
    results, timed = _check(sides, key)
    # Any edit voids a tuned config, on one side only. The next `tune` would undo that, so it is no slowdown.
    tuned = [x.config for x in results if x and x.source == "tuned"]
    if timed and len(tuned) == 1 and all(side.ask("takes", tuned[0]) for side in sides):
        again = _check(sides, key, tuned[0])
        results, timed = again if again[1] else _check(sides, key)
    ratio = None
    if timed and verdicts.without_timing(*results) is None:
        try:
            ratio = _take_turns(sides, standard, risk)
        except CaseFailure as failure:
            results[sides.index(failure.side)] = failed(key, failure)
    for side, result in zip(sides, results, strict=True):
        if result is not None and result.ok:
            with suppress(CaseFailure):
                if (samples := side.ask("release")) and ratio:
                    result.timings = {OURS: Timing(result.error, samples)}
    verdict = verdicts.without_timing(*results) or (
        verdicts.verdict_on(ratio, standard.threshold) if ratio else UNTIMED
    )
    return _Outcome(results, verdict, ratio)


def _load(sides: Sequence[Side]) -> None:
    for side in sides:
        side.start()
    for side in sides:
        side.load()


def compare_sides(
    before: Side,
    after: Side,
    standard: Standard,
    report: Callable[[str, int], None] = _silently,
    only: Sequence[Key] | None = None,
    confirm: bool = True,
) -> Comparison:
    """Two processes can differ for no fault of their code, as by where their memory lies. So a fresh pair, started
    the other way round, must confirm each change. `report` gets each case, and how many are left with it."""
    sides = before, after
    _load(sides)
    keys = [key for key in dict.fromkeys(after.keys + before.keys) if only is None or key in only]
    risk, outcomes = RISK / max(1, len(keys)) / standard.comparisons, {}
    for number, key in enumerate(keys):
        report(" ".join(key), len(keys) - number)
        outcomes[key] = _compare_case(sides, key, replace(standard, seconds=standard.seconds * 2 / 3), risk)

    suspects = [key for key in keys if confirm and outcomes[key].verdict in (FASTER, SLOWER)]
    if suspects:
        for side in sides:
            side.stop()
        _load(sides[::-1])
    for number, key in enumerate(suspects):
        report(f"confirming {' '.join(key)}", len(suspects) - number)
        # The first interval is corrected for the number of cases, so this one need not be.
        first, second = outcomes[key], _compare_case(sides, key, replace(standard, seconds=standard.seconds / 3), RISK)
        if first.time and second.time:
            second.time = verdicts.hull([first.time, second.time])
            second.verdict = verdicts.verdict_on(second.time, standard.threshold)
        outcomes[key] = second

    old, new = (
        Record([x for outcome in outcomes.values() if (x := outcome.results[index])], side.machine, PROTOCOL, side.code)
        for index, side in enumerate(sides)
    )
    changes: list[Change] = [verdicts.change(x.results[0], x.results[1], x.verdict, x.time) for x in outcomes.values()]
    notes = verdicts.circumstances(old, new)
    notes += dict.fromkeys(note for result in old.results + new.results for note in result.notes)
    cases = [case for _, case in after.keys + before.keys]
    notes += [f"No case matches {x}." for x in after.request.patterns if not any(matches(name, [x]) for name in cases)]
    if not after.machine.get("gpu") and any(change.verdict == UNTIMED for change in changes):
        notes.append("There is no GPU here, so kernels were compiled for sm_90, and neither checked nor timed.")
    return Comparison(old, new, standard.threshold, changes, notes)
