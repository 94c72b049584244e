import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

import rooftune
from rooftune import stream
from rooftune.measure.checker import run_checks
from rooftune.stream.api import OPS
from rooftune.stream.space import DTYPES


def assert_all_six(x, y, out):
    a, b, eps = x.double(), y.double(), torch.finfo(x.dtype).eps
    for function, arguments, expected in (
        (stream.copy, (x,), a),
        (stream.mul, (x, 0.4), 0.4 * a),
        (stream.add, (x, y), a + b),
        (stream.triad, (x, y, -3), a - 3 * b),
    ):
        assert relative_error(function(*arguments), expected) <= eps
        assert function(*arguments, out=out.fill_(torch.nan)) is out
        assert relative_error(out, expected) <= eps
    assert stream.nstream(out.fill_(2), x, y, 0.4) is out
    assert relative_error(out, 2 + a + 0.4 * b) <= eps
    total = stream.dot(x, y)
    assert total.shape == ()
    assert total.dtype == torch.promote_types(x.dtype, torch.float32)
    assert abs(float(total) - float((a * b).sum())) <= 4 * torch.finfo(total.dtype).eps * float((a * b).abs().sum())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0,), (), (1,), (4096,), (9001,), (3, 0, 2), (30, 7)])
def test_values(device, shape, dtype):
    assert_all_six(*(torch.randn(shape, dtype=dtype) for _ in range(3)))


VIEWS = {
    "plain": lambda: torch.randn(24, 50),
    "shifted": lambda: torch.randn(1201)[1:].view(24, 50),
    "transposed": lambda: torch.randn(50, 24).T,
    "strided": lambda: torch.randn(48, 150)[::2, 1::3],
    "negated": lambda: torch.randn(24, 50, dtype=torch.complex64).conj().imag,
    "expanded": lambda: torch.randn(50).expand(24, 50),
}


@settings(max_examples=8)
@given(st.sampled_from(list(VIEWS)), st.sampled_from(list(VIEWS)[:-1]))
@pytest.mark.parametrize("x", VIEWS)
def test_views(device, x, y, out):
    assert_all_six(VIEWS[x](), VIEWS[y](), VIEWS[out]())


def test_a_misaligned_view_right_after_an_aligned_call(device):
    x, y, out = (torch.randn(4097) for _ in range(3))
    assert_all_six(x[:-1], y[:-1], out[:-1])
    assert_all_six(x[1:], y[:-1], out[1:])


def test_nothing_beside_out_is_touched(device):
    whole = torch.zeros(5000)
    stream.copy(torch.ones(3001), out=whole[8:3009])
    assert whole.sum() == whole[8:3009].sum() == 3001


@pytest.mark.parametrize("shift", [-4, -1, 0, 1, 4])
def test_out_overlapping_an_input(device, shift):
    memory = torch.randn(20000)
    x, out = memory[8:-8], memory[8 + shift : shift - 8]
    expected = x + x
    assert torch.equal(stream.add(x, x, out=out), expected)


def test_out_is_the_input_transposed(device):
    x = torch.randn(100, 100)
    expected = x.clone()
    assert torch.equal(stream.copy(x, out=x.T), expected)


def test_float64_is_exact(device):
    one = torch.ones(1, dtype=torch.float64)
    assert stream.mul(one, 0.4).item() == 0.4
    assert stream.dot(one + 2**-40, one).item() == 1 + 2**-40


def test_copy_keeps_every_bit(device):
    bits = torch.arange(-(1 << 15), 1 << 15).short()
    assert torch.equal(stream.copy(bits.view(torch.float16)).view(torch.int16), bits)


def test_writing_in_place_is_seen_by_autograd(device):
    x, weight = torch.randn(8), torch.randn(8, requires_grad=True)
    loss = (x * weight).sum()
    stream.mul(x, 2, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="not differentiable"):
        stream.mul(weight, 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_cpu_arrays_go_to_pytorch(dtype):
    assert_all_six(*(torch.randn(1000, dtype=dtype) for _ in range(3)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: stream.add(torch.ones(3), torch.ones(4)), ValueError, r"a has shape \(3,\) and b has \(4,\)"),
        (lambda: stream.copy(torch.ones(3, dtype=torch.int64)), TypeError, "supported types are float16"),
        (lambda: stream.triad(torch.ones(3), torch.ones(3).double(), 1), TypeError, "b is float32 and c is float64"),
        (lambda: stream.copy(torch.ones(3), out=torch.ones(3).half()), TypeError, "out is float16"),
        (lambda: stream.nstream(torch.ones(1).expand(3), torch.ones(3), torch.ones(3), 1), ValueError, "a has elem"),
        (lambda: stream.copy(None), TypeError, "a must be"),
        (lambda: stream.copy(torch.ones(3), config={"warps": 3}), rooftune.ConfigError, "must be one of"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPS)
def test_every_config(kind):
    checks = list(run_checks(OPS[kind], {"odd": OPS[kind].sized("3000017:fp32")}, count=0))
    assert len(checks) == OPS[kind].space.size
    assert not [checked for checked in checks if checked.fault]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dot_of_2_to_the_28_ones_is_exact(device, dtype):
    ones = torch.ones(1 << 28, dtype=dtype)
    assert stream.dot(ones, ones).item() == 1 << 28


@pytest.mark.gpu
def test_dot_is_one_launch_and_gives_the_same_bits(device):
    from rooftune.core.toolchain import record_launches

    x, y = torch.randn(2, 10_000_019, dtype=torch.float64)
    assert len({float(total) for total in [stream.dot(x, y) for _ in range(100)]}) == 1
    with record_launches() as launches:
        stream.dot(x, y)
    assert len(launches) == 1
    assert launches[0].programs % torch.cuda.get_device_properties(0).multi_processor_count == 0


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(device):
    x = torch.ones((1 << 31) + 1024, dtype=torch.float16)
    x[-1] = 257
    result = stream.add(x, x)
    assert result[-1] == 514
    assert result[:-1].min() == result[:-1].max() == 2
    assert stream.dot(x, result).item() == 2 * (x.numel() - 1) + 257 * 514
    assert stream.copy(x[1023 :: 1 << 30]).tolist() == [1, 1, 257]


def test_a_factor_beyond_float32_is_infinite_on_the_cpu_too():
    ones = torch.ones(3, device="cpu")
    assert stream.triad(ones, ones, -1e39).tolist() == [-torch.inf] * 3
