"""Under PyTorch's and JAX's transforms, each function is right or says that it cannot be."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import rooftune
from rooftune import nufft, stream

FUNCTIONS = {
    "matmul": lambda x: rooftune.matmul(x, x),
    "grouped_matmul": lambda x: rooftune.grouped_matmul([x], [x])[0],
    "stream": lambda x: stream.mul(x, 2),
    "nufft": lambda x: nufft.nufft1d1(x[0], x[1], 8),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_that_would_miss_a_launch_are_refused(device, name):
    function, x = FUNCTIONS[name], torch.rand(4, 4)
    function(x)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.functionalize(function)(x)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.functionalize(lambda _: function(x))(x)
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(function, x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(x, x))


def test_a_streams_factor_cannot_lose_its_gradient():
    with pytest.raises(RuntimeError, match="not differentiable"):
        stream.mul(torch.ones(3), torch.tensor(2.0, requires_grad=True))
    assert stream.mul(torch.ones(3), torch.tensor(2.0)).tolist() == [2] * 3


def planned(x, modes):
    plan = nufft.Plan(1, modes)
    plan.setpts(x[0])
    return plan.execute(x[1])


WITH_NUMPY = {
    "alpha": lambda x: rooftune.matmul(x, x, alpha=1 / np.sqrt(7)),
    "modes": lambda x: nufft.nufft2d1(x[0], x[1], x[2], np.int64(4)),
    "a plan's modes": lambda x: planned(x, np.int64(8)),
    "a plan's arrays": lambda x: planned(x.numpy(), 8),
} | {name: lambda x, function=function: function(x.numpy()) for name, function in FUNCTIONS.items()}


@pytest.mark.parametrize("name", WITH_NUMPY)
def test_compiled_code_may_pass_numpys_arrays_and_numbers(name):
    pytest.importorskip("finufft")
    torch.compiler.reset()
    function, x = WITH_NUMPY[name], torch.rand(4, 4)
    np.testing.assert_allclose(torch.compile(function, backend="aot_eager")(x), function(x), atol=1e-5)


def test_jaxs_tracers_are_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"inside jax\.jit"):
        jax.eval_shape(FUNCTIONS["matmul"], jax.ShapeDtypeStruct((4, 4), "float32"))
