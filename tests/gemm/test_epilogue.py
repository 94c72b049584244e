import pytest
import torch
from support import delay, relative_error

import rooftune
from rooftune.gemm.activations import BUILT_IN
from rooftune.gemm.cases import sized

METHODS = [{"method": "portable"}, pytest.param({"method": "hopper"}, marks=pytest.mark.hopper)]


@pytest.mark.parametrize("config", METHODS)
@pytest.mark.parametrize("name", BUILT_IN)
def test_activations_are_pytorchs(device, config, name):
    a, b = sized("72x136x40:nt")().args
    bias = torch.randn(136)
    bias[:3] = torch.tensor([torch.nan, 200, -200])
    result = rooftune.matmul(a, b, alpha=0.3, bias=bias, activation=name, out_dtype=torch.float32, config=config)
    expected = BUILT_IN[name](0.3 * a.double() @ b.double() + bias)
    torch.testing.assert_close(result, expected.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gelu_is_right_to_its_last_bits_everywhere(device, dtype):
    sizes = torch.cat([torch.linspace(0, 8, 2000), torch.logspace(-30, 38, 200)]).to(dtype)
    x, zeros = torch.cat([sizes, -sizes]), torch.zeros(1, 1, dtype=dtype)
    special = torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=dtype)
    result, others = (
        rooftune.matmul(zeros, zeros.expand(1, len(v)), bias=v, activation="gelu")[0] for v in (x, special)
    )
    assert ((result - x * torch.special.ndtr(x.double())).abs() <= 2 * torch.finfo(dtype).eps * x.abs()).all()
    assert others[0] == torch.inf
    assert others[1:].isnan().all()


@pytest.mark.parametrize("config", METHODS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(), (136,), (72, 1), (2, 72, 136), (2, 1, 136)])
def test_bias_broadcasts_and_beta_scales_out(device, config, shape, transposed):
    a, b = sized("2x72x136x40")().args
    bias, out = torch.randn(shape).half(), torch.randn(2, 136, 72).half().mT
    out = out if transposed else out.contiguous()
    expected = a.double() @ b.double() + bias - 1.5 * out.double()
    assert relative_error(rooftune.matmul(a, b, out=out, bias=bias, beta=-1.5, config=config), expected) < 1e-3


@pytest.mark.parametrize("config", METHODS)
@pytest.mark.parametrize("step", [1, 3])
def test_a_bias_that_is_strided_or_off_the_line(device, config, step):
    (a, b), bias = sized("72x131x40")().args, torch.randn(1 + 131 * step).half()[1::step]
    assert relative_error(rooftune.matmul(a, b, bias=bias, config=config), a.double() @ b.double() + bias) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("config", METHODS)
def test_a_bias_that_the_launch_before_is_still_writing(device, config):
    (a, b), (x, y) = sized("72x136x40")().args, sized("1x136x100000")().args
    expected = a.double() @ b.double() + x.double() @ y.double()
    for _ in range(3):
        bias = torch.full((1, 136), torch.nan).half()
        delay(5)
        rooftune.matmul(x, y, out=bias, config={"method": "portable", "split": 1})
        assert relative_error(rooftune.matmul(a, b, bias=bias, config=config), expected) < 2e-3


def test_beta_zero_does_not_read_out(device):
    a, b = sized("40x24x16")().args
    assert rooftune.matmul(a, b, out=torch.full((40, 24), torch.nan).half(), alpha=2, beta=0).isfinite().all()


def test_alpha_is_exact_in_float64_and_may_change(device):
    ones = torch.ones(16, 1, dtype=torch.float64)
    for alpha in (0.4, 1, 0.7, 0):
        assert (rooftune.matmul(ones, ones.T, alpha=alpha) == alpha).all()


@pytest.mark.parametrize("config", METHODS)
def test_a_users_own_activation(device, config):
    from user_activation import leaky

    a, b = sized("72x136x40")().args
    expected = torch.nn.functional.leaky_relu(a.double() @ b.double(), 0.1)
    assert relative_error(rooftune.matmul(a, b, activation=leaky, config=config), expected) < 1e-3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "swish"}, ValueError, "must be one of relu"),
        ({"activation": torch.relu}, ValueError, "triton.jit"),
        ({"bias": torch.ones(3)}, ValueError, "does not broadcast"),
        ({"beta": 1}, ValueError, "needs one"),
        ({"precision": "high"}, ValueError, "precision must be"),
        ({"out_dtype": torch.int8}, TypeError, "supported types"),
    ],
)
def test_bad_options_get_a_clear_error(options, error, message):
    with pytest.raises(error, match=message):
        rooftune.matmul(torch.ones(2, 2), torch.ones(2, 2), **options)
