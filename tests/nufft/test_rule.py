from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rooftune.core.gpu import H100, INTERPRETER
from rooftune.core.space import Config
from rooftune.nufft import rule
from rooftune.nufft.arguments import make_problem
from rooftune.nufft.declaration import OP
from rooftune.nufft.pipeline import Pipeline
from rooftune.nufft.problem import Way, fft_size
from rooftune.nufft.space import grid_bytes

GAMING_CARD = replace(H100, name="a card with little float64", capability=(8, 9), sms=76)


def problem(kind, modes, count, eps, dtype="complex64", gpu=H100, transforms=1, **options):
    made = make_problem(kind, len(modes) if kind == 3 else modes, transforms, eps, None, dtype, options)
    return made._replace(modes=tuple(modes), points=count, targets=count * (kind == 3), gpu=gpu)


@pytest.mark.filterwarnings("ignore:eps=")
@settings(max_examples=150)
@given(
    st.sampled_from([1, 2, 3]),
    st.lists(st.integers(1, 300), min_size=1, max_size=3),
    st.integers(0, 10**9),
    st.floats(-15, 0),
    st.sampled_from(["complex64", "complex128"]),
    st.sampled_from([H100, GAMING_CARD, INTERPRETER]),
    st.integers(1, 9),
    st.sampled_from([0, 0, 1.25, 2, 4]),
)
def test_the_rule_always_finds_a_valid_config(kind, modes, count, digits, dtype, gpu, transforms, upsampfac):
    made = problem(kind, modes, count, 10**digits, dtype, gpu, transforms, upsampfac=upsampfac)
    assert OP.space.refusal(OP.space.config(rule.default(made)), made) is None


def test_the_rule_follows_density_precision_and_the_card():
    dense, sparse = (rule.default(problem(1, [128] * 3, count, 1e-5)) for count in (1 << 25, 1 << 20))
    assert dense["method"] == sparse["method"] == "tiles"
    assert dense["tile"] < sparse["tile"]
    assert rule.default(problem(1, [64] * 3, 1 << 22, 1e-4, torch.complex128))["precision"] == "float32"
    assert rule.default(problem(1, [64] * 3, 1 << 22, 1e-9, torch.complex128, GAMING_CARD))["method"] == "points"
    assert not rule.default(problem(2, [10_000], 10**7, 1e-4))["sort"]


def test_close_counts_of_a_few_modes_share_the_rules_work():
    rule._best.cache_clear()
    for size in range(4100, 5100, 50):
        rule.default(problem(1, [size], 1 << 20, 1e-5))
    assert rule._best.cache_info().misses == 1


@given(st.integers(1, 1 << 29))
def test_fft_sizes_are_even_smooth_and_close(least):
    size = fft_size(least)
    assert least <= size <= max(2, 1.34 * least)
    assert size % 2 == 0
    assert (2**40 * 27 * 5) % size == 0


def test_a_grid_that_would_fill_the_card_gives_way_to_a_smaller_one():
    card = replace(GAMING_CARD, memory_bytes=24 << 30)
    large = problem(3, (1024, 11, 1024), 350_000_000, 1e-3, gpu=card)
    assert grid_bytes(large, rule.default(large)) < card.memory_bytes / 2


@pytest.mark.parametrize("count", [1, 8, 32])
def test_a_large_batch_on_few_points_keeps_a_config_that_reaches_eps(count):
    few = problem(2, (64, 64, 64), count, 1e-5)
    pipeline = Pipeline(few, H100, Config(rule.default(few)))
    better = pipeline.better_config(Way(32))
    assert better is None or OP.space.refusal(better, few) is None
