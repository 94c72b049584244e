import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

import rooftune
from rooftune.gemm import grouped
from rooftune.gemm.cases import matrix
from rooftune.gemm.grouped_cases import sized
from rooftune.gemm.problem import tolerance


def assert_products(a, b, **options):
    results = rooftune.grouped_matmul(a, b, **options)
    for x, y, result in zip(a, b, results, strict=True):
        assert result.dtype == x.dtype
        assert relative_error(result, x.double() @ y.double()) <= tolerance(x.dtype, x.dtype, x.shape[1])


@settings(max_examples=10)
@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 8, 33, 72])] * 3, st.booleans(), st.booleans()), max_size=4))
def test_any_sizes_and_layouts(device, products):
    a = [matrix([], m, k, transposed, torch.float16) for m, _, k, transposed, _ in products]
    assert_products(a, [matrix([], k, n, transposed, torch.float16) for _, n, k, _, transposed in products])


@pytest.mark.parametrize("case", ["3x40x24x72:bf16:ragged", "3x40x24x72:fp32", "2x9x7x5:fp64", "67x8x8x8"])
def test_a_plan_serves_other_buffers(device, case):
    for a, b in (sized(case)(), sized(case)()):
        assert_products(a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", grouped.TILES)
def test_every_config(device, tile):
    for stages in grouped.OP.space.parameters["stages"]:
        assert_products(*sized("3x600x328x200:ragged")(), config={"tile": tile, "stages": stages})


@pytest.mark.hopper
@pytest.mark.parametrize("count", [1, 5, 70])
@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("transposed", [False, True])
def test_like_products_in_any_order_take_the_hopper_kernel(device, count, offset, transposed):
    a = [torch.randn(offset + 136 * 200).half()[offset:].view(136, 200) for _ in range(count)]
    b = [matrix([], 200, 72, transposed, torch.float16) for _ in range(count)]
    assert grouped.OP.choose(rooftune.Call(a, b)).config["tile"] == "hopper"
    assert_products(a, b)
    assert_products(a[::-1], [b[0]] * count)


@pytest.mark.hopper
def test_buffers_too_far_apart_for_one_descriptor(device, monkeypatch):
    monkeypatch.setattr("rooftune.gemm.hopper_launch._MOST_PLACES", 2)
    assert_products(*sized("3x136x72x200")())


def test_other_kinds_and_gradients():
    (result,) = rooftune.grouped_matmul([np.ones((2, 3))], [np.ones((3, 4))])
    assert isinstance(result, np.ndarray)
    assert (result == 3).all()
    a = torch.ones(2, 3, requires_grad=True)
    rooftune.grouped_matmul([a], [torch.ones(3, 4)])[0].sum().backward()
    assert (a.grad == 4).all()


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ([], "same number"),
        ([torch.ones(2, 2)], r"a\[0\] and b\[0\] are 3 and 2"),
        ([torch.ones(3)], "must be a matrix"),
    ],
)
def test_bad_input_gets_a_clear_error(b, message):
    with pytest.raises(ValueError, match=message):
        rooftune.grouped_matmul([torch.ones(2, 3)], b)
