import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftune
from rooftune.search import minimise

POWERS = [1, 2, 4, 8, 16, 32, 64, 128]


def bowl(config):
    if config["a"] * config["b"] > 4096:
        return None
    return 1 + sum(math.log2(config[name] / best) ** 2 / 8 for name, best in zip("abcd", (16, 64, 2, 8), strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_forty_trials_find_the_best_of_thousands(seed):
    found = minimise(dict.fromkeys("abcd", POWERS), bowl, 40, seed=seed)
    assert len(found.trials) == 40
    assert found.cost <= 1.13


@settings(max_examples=15)
@given(st.lists(st.lists(st.sampled_from([0, 1, 3, 8, -2.5, "x", None, (2, 4)]), min_size=1, max_size=3), max_size=3))
def test_enough_trials_try_each_valid_config_once(values):
    space, tried = {f"p{i}": row for i, row in enumerate(values)}, []

    def valid(config):
        return config.get("p0") != 3 or len(set(values[0])) == 1

    minimise(space, lambda config: tried.append(config) or len(tried) % 5 - 2, 100, valid=valid)
    assert sorted(map(repr, tried)) == sorted(repr(c) for c in rooftune.core.space.Space(space) if valid(c))


def test_a_listed_space_a_start_and_a_huge_space():
    listed = [{"a": a, "b": b} for a in POWERS for b in POWERS if a < b]
    found = minimise(listed, lambda config: config["b"] - config["a"], 12, start=[{"a": 4, "b": 128}])
    assert next(iter(found.trials)) == {"a": 4, "b": 128}
    assert all(config in listed for config in found.trials)
    asked = []
    huge = {name: range(10) for name in "abcdefghijkl"}
    found = minimise(huge, lambda config: 1 + config["a"], 20, valid=lambda config: asked.append(1) or config["b"] < 3)
    assert found.cost == 1
    assert len(asked) < 100_000


def test_no_valid_config():
    with pytest.raises(rooftune.ConfigError, match="no valid config"):
        minimise({"a": [1]}, bowl, 5, valid=lambda config: False)


def test_infinite_values_lists_and_starts_that_are_not_allowed():
    assert minimise({"x": [1, 2, 4, math.inf], "y": range(5)}, lambda c: c["y"], 20).cost == 0
    assert minimise({"x": range(3)}, lambda c: c["x"], 9, valid=lambda c: c["x"] > 0, start=[{"x": 0}]).cost == 1
    listed = [{"t": [1, 2], "n": 2}, {"t": [2, 2], "n": 1}]
    assert minimise(listed, lambda c: c["t"][0] + c["n"], 9, start=[{"t": [1, 2], "n": 1}]).cost == 3
    with pytest.raises(ValueError, match="the same parameters"):
        minimise([{"a": 1}, {"a": 1, "b": 2}], len, 9)
