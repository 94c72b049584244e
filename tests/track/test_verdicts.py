"""The statistics, on simulated turns with drift, heavy tails and stalls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rooftune.measure.result import Result
from rooftune.measure.stats import Ratio, unpaired_ratio
from rooftune.track import turns
from rooftune.track.verdicts import FASTER, NOISY, RISK, SAME, SLOWER, UNTIMED, hull, verdict_on, without_timing


class Simulated:
    def __init__(self, factor, random, drift):
        self.factor, self.random, self.drift, self.turns = factor, random, drift, 0

    def ask(self, request, *arguments):
        self.turns += request == "turn"
        self.drift[0] += 0.002 * self.random.normal()
        stall = 1 + 3 * (self.random.random() < 0.03)
        return (
            (1, False)
            if request == "warm_up"
            else self.factor * stall * np.exp(self.drift[0] + 0.005 * self.random.standard_t(3))
        )


@pytest.mark.parametrize(("factor", "verdict"), [(1, SAME), (1.02, SLOWER), (1 / 1.02, FASTER)])
def test_two_percent_is_told_from_nothing_in_a_hundred_cases(factor, verdict, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(turns.random, "Random", lambda: random)
    pairs = [[Simulated(x, random, drift) for x in (1, factor)] for drift in ([0.0] for _ in range(100))]
    found = [turns._take_turns(pair, turns.Standard(seconds=1e6), RISK / 100) for pair in pairs]
    assert {verdict_on(ratio, 0.02) for ratio in found} == {verdict}
    assert all(ratio.low <= factor <= ratio.high for ratio in found)
    assert np.median([pair[0].turns for pair in pairs]) < 200


intervals = st.lists(st.floats(0.9, 1.1), min_size=3, max_size=3).map(sorted).map(lambda x: Ratio(x[1], x[0], x[2]))


@given(intervals, intervals)
def test_a_confirmed_verdict_is_one_that_both_runs_support(first, second):
    verdict = verdict_on(hull([first, second]), 0.02)
    if verdict in (FASTER, SLOWER):
        assert verdict_on(first, 0.02) == verdict_on(second, 0.02) == verdict
    assert verdict != SAME or NOISY not in (verdict_on(first, 0.02), verdict_on(second, 0.02))


def test_the_unpaired_interval_covers_the_truth_and_gives_up_on_too_few_samples():
    random = np.random.default_rng(0)
    found = [
        unpaired_ratio(random.lognormal(0, 0.05, 15), 1.1 * random.lognormal(0, 0.05, 30), 0.95) for _ in range(400)
    ]
    assert 0.93 <= np.mean([x.low <= 1.1 <= x.high for x in found]) <= 0.99
    assert unpaired_ratio(np.ones(3), np.ones(3), 0.999) == (1, 0, np.inf)


def test_running_out_of_memory_on_either_side_is_no_wrong_result():
    fine, full = (
        Result("op", "case", {}, "given", "device", 0.0, fault) for fault in (None, "OutOfMemoryError: no room")
    )
    assert without_timing(fine, full) == without_timing(full, fine) == UNTIMED
