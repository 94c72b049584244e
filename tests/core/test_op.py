import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rooftune
from rooftune.core.cache import Cache
from rooftune.core.keys import bucket, default_key
from rooftune.core.space import Config, Space
from rooftune.core.views import collapse


def declare(**more):
    @rooftune.op(space={"block": [16, 32, 64], "dtype": [torch.half, torch.float]}, reference=lambda x: x, **more)
    def show_config(x, *, config):
        return config

    return show_config


def test_without_a_rule_the_default_is_the_first_valid_config():
    op = declare(constraints={"too small": lambda config, x: config["block"] >= len(x)})
    assert op(torch.ones(4)) == {"block": 16, "dtype": torch.half}
    assert op(torch.ones(20))["block"] == 32
    with pytest.raises(rooftune.ConfigError, match=r"no valid config.*too small"):
        op(torch.ones(100))


def test_a_given_config_is_completed_and_checked():
    op = declare(default=lambda x: {"block": 32}, constraints={"64 is unlucky": lambda config: config["block"] != 64})
    assert op(torch.ones(1), config={"dtype": torch.float}) == {"block": 32, "dtype": torch.float}
    with pytest.raises(rooftune.ConfigError, match="64 is unlucky"):
        op(torch.ones(1), config={"block": 64})


def test_a_config_is_read_only_hashable_and_picklable():
    config = declare()(torch.ones(1))
    with pytest.raises(TypeError):
        config["block"] = 1
    assert {config: 1}[pickle.loads(pickle.dumps(config))] == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"mutates": ("y",)}, "mutates names 'y'"),
        ({"default": {"block": 3}}, "block is 3"),
        ({"constraints": [lambda config: True]}, "map each reason"),
        ({"cases": {"small": (torch.ones(1),)}}, "must be a function"),
    ],
)
def test_a_bad_declaration_is_refused(more, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare(**more)


def test_a_space_is_numbered_and_never_listed():
    space = Space({name: range(10) for name in "abcdefghijkl"})
    assert space.size == 10**12
    assert space[123] == Config({**dict.fromkeys("abcdefghi", 0), "j": 1, "k": 2, "l": 3})


@given(st.integers(0, 1 << 40))
def test_a_bucket_is_at_most_half_as_large_again(size):
    assert size <= bucket(size) <= 1.5 * size
    assert bucket(bucket(size)) == bucket(size)


def test_the_default_key_ignores_values_and_small_changes_of_size():
    assert default_key(torch.ones(1000, 8).T, 0.5, causal=True) == "float32[8x1024].T, float, causal=True"


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.randoms())
def test_collapsing_axes_keeps_every_offset(shape, random):
    view = torch.arange(300).as_strided(shape, [random.choice([0, 1, 2, 3, 6, 9]) for _ in shape])
    sizes, (strides,) = collapse(view.shape, view.stride())
    assert torch.equal(view.as_strided(sizes, strides).flatten(), view.flatten())


def test_a_cache_is_bounded_and_cleared():
    cache = Cache(3)
    for key in range(10):
        cache.put(key, key)
    assert list(cache) == [7, 8, 9]
    rooftune.clear_cache()
    assert not cache


def test_one_call_has_one_key_however_it_is_written():
    op, x = rooftune.op(space={}, reference=abs)(lambda x, n=3, *, config: x), torch.ones(4)
    assert {op.entry(call, {}).problem for call in (rooftune.Call(x), rooftune.Call(x=x), rooftune.Call(x, n=3))} == {
        "float32[4], 3"
    }


def test_names_that_would_collide_are_refused():
    with pytest.raises(ValueError, match="same name"):
        Space({"f": [lambda: 1, lambda: 2]})
    with pytest.raises(ValueError, match="built-in op"):
        declare(name="nufft")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"key": ["n"]}, "key must be a function"),
        ({"peers": [abs]}, "peers must map"),
        ({"cases": [abs]}, "cases must map"),
    ],
)
def test_a_declaration_in_the_wrong_form_is_refused(mistake, message):
    with pytest.raises(TypeError, match=message):
        rooftune.op(space={}, reference=abs, **mistake)(lambda x, *, config: x)


def test_an_empty_config_leaves_everything_to_the_rule(device):
    x = torch.ones(4, 4)
    results = rooftune.matmul(x, x, config={}), *rooftune.grouped_matmul([x], [x], config={})
    assert [float(y.sum()) for y in (*results, rooftune.stream.mul(x, 4, config={}))] == [64] * 3
