import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

import rooftune
from rooftune.gemm.cases import sized

HALVES = [
    {"method": "portable", "operands": "halves", "block_m": 64, "block_n": 64, "split": 1},
    {"operands": "widened", "block_m": 64, "block_n": 64, "split": 1},
    {"operands": "widened", "block_m": 32, "block_n": 32, "block_k": 32, "split": 4},
    pytest.param({"method": "hopper", "block_m": 128, "block_n": 128, "split": 1}, marks=pytest.mark.hopper),
    pytest.param({"method": "hopper", "block_m": 64, "block_n": 64, "split": 2}, marks=pytest.mark.hopper),
]
KINDS = {
    "normal": lambda x: x,
    "positive": lambda x: x.abs() + 1,
    "mixed": lambda x: x * torch.where(torch.rand_like(x) < 0.5, 1e-20, 1e17),
    "wide": lambda x: x * 10 ** (12 * torch.rand_like(x) - 6),
    "softmax": lambda x: (8 * x).softmax(1),
    "sparse": lambda x: x * (torch.rand_like(x) < 0.02),
    "one large": lambda x: x * 1e-12 + torch.eye(*x.shape),
    "zero": torch.zeros_like,
}


def assert_within_the_bound(a, b, config):
    error = (rooftune.matmul(a, b, config=config) - a.double() @ b.double()).abs()
    k = a.shape[1]
    assert (error <= (k + 8) * 2.0**-24 * (a.double().abs() @ b.double().abs()) + k * 2.0**-149).all()


@pytest.mark.parametrize("config", [None, *HALVES])
@settings(max_examples=20)
@given(st.sampled_from(list(KINDS)), st.sampled_from(list(KINDS)), st.sampled_from([128, 200]))
def test_each_element_is_within_the_bound(device, config, left, right, k):
    assert_within_the_bound(KINDS[left](torch.randn(136, k)), KINDS[right](torch.randn(72, k)).T, config)


@pytest.mark.parametrize("config", HALVES)
@pytest.mark.parametrize(("left", "right"), [(3e38, 1e-3), (1e-41, 1e30), (1e-20, 1e-20), (1e18, 1e18), (1e-44, 1)])
def test_the_ends_of_the_range(device, config, left, right):
    assert_within_the_bound(torch.rand(136, 128) * left, torch.rand(72, 128).T * right, config)


@pytest.mark.parametrize("config", [HALVES[0], HALVES[-1]])
@pytest.mark.parametrize("case", ["2x20x35x2101:nn", "20x36x2100:tt", "3x2x33000:nt"])
def test_lines_longer_than_the_split_holds(device, config, case):
    a, b = sized(f"{case}:fp32")().args
    a[..., -1] *= 1000
    assert relative_error(rooftune.matmul(a, b, config=config), a.double() @ b.double()) < 2e-6


@pytest.mark.parametrize("config", HALVES)
def test_inf_and_nan_are_where_pytorch_has_them(device, config):
    a, b = torch.randn(136, 128), torch.randn(72, 128).T
    a[3, 8], a[70, 0], a[135], b[8, 5], b[9, 71], b[:, 9] = torch.inf, torch.nan, 1e30, 0, -torch.inf, 1e30
    result, expected = rooftune.matmul(a, b, config=config), a @ b
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(test(result), test(expected))


@pytest.mark.parametrize("config", HALVES)
def test_a_second_try_adds_the_old_output_once(device, config):
    a, b, out = torch.randn(136, 128), torch.randn(72, 128).T, torch.randn(136, 72)
    a[:, 0], b[0], a[100, 0] = 0, 0, 1e20
    expected = a.double() @ b.double() + 2 * out
    assert relative_error(rooftune.matmul(a, b, out=out, beta=2, config=config), expected) < 1e-6


@pytest.mark.hopper
@pytest.mark.parametrize("k", [128, 512, 4096])
@pytest.mark.parametrize("size", ["2048x2048", "512x512", "16x4096", "1x4096"])
def test_it_is_no_less_accurate_than_cublas(device, size, k):
    a, b = sized(f"{size}x{k}:fp32")().args
    exact = a.double() @ b.double()
    assert relative_error(rooftune.matmul(a, b), exact) <= 1.01 * relative_error(a @ b, exact)


@pytest.mark.gpu
def test_tf32_only_on_request(device, monkeypatch):
    a, b = sized("256x256x256:fp32")().args
    exact = a.double() @ b.double()
    assert relative_error(rooftune.matmul(a, b), exact) < 1e-6
    assert 1e-5 < relative_error(rooftune.matmul(a, b, precision="tf32"), exact) < 2e-3
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert relative_error(rooftune.matmul(a, b), exact) > 1e-5
    assert relative_error(rooftune.matmul(a, b, precision="ieee"), exact) < 1e-6


@pytest.mark.gpu
def test_the_workspace_is_about_the_operands_size(device):
    a, b = sized("2048x2048x2048:fp32")().args
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rooftune.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - before <= 3 * a.nbytes + (11 << 20)
