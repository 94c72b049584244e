import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, python, relative_error, run_script
from torch.autograd import forward_ad

import rooftune
from rooftune.core import workspace
from rooftune.core.gpu import H100

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def leaves(where, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=where, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("left", "right"), [((3, 5), (5, 2)), ((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (2, 5, 3))]
)
def test_first_and_second_derivatives(where, left, right):
    def function(a, b, bias):
        return rooftune.matmul(a, b, bias=bias, alpha=0.5, activation="gelu")

    assert torch.autograd.gradcheck(function, leaves(where, left, right, ()), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves(where, left, right, ()), fast_mode=True)


def first_derivatives(multiply, a, b, gradient, alpha):
    product = multiply(a, b, alpha=alpha) if multiply is rooftune.matmul else alpha * multiply(a, b)
    return torch.autograd.grad(product, [x for x in (a, b) if x.requires_grad], gradient)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("left", "right", "view"),
    [
        ((6, 8), (8, 4), lambda x: x),
        ((8, 6), (4, 8), lambda x: x.mT),
        ((2, 6, 8), (8, 4), lambda x: x),
        ((2, 8, 6), (4, 8), lambda x: x.mT),
        ((2, 6, 8), (2, 8, 4), lambda x: x),
        ((1, 6, 8), (2, 8, 4), lambda x: x),
        ((6, 8), (1, 8, 4), lambda x: x),
        ((8,), (8, 4), lambda x: x),
        ((6, 8), (8,), lambda x: x),
        ((6, 0), (0, 4), lambda x: x),
        ((6, 8), (8, 4), torch._neg_view),
    ],
)
def test_first_derivatives_follow_each_calls_values_addresses_and_alpha(device, left, right, view, wanted):
    def drawn(shape, offset):
        return torch.randn(math.prod(shape) + offset, dtype=torch.float64)[offset:].view(shape)

    for offset, alpha in [(0, 2), (0, 3), (1, 3), (0, 1)]:
        a, b = (view(drawn(shape, offset)).requires_grad_(x) for shape, x in zip((left, right), wanted, strict=True))
        gradient = drawn((a @ b).shape, offset)
        both = (first_derivatives(multiply, a, b, gradient, alpha) for multiply in (rooftune.matmul, torch.matmul))
        torch.testing.assert_close(*both)


def test_derivatives_first_taken_on_one_buffer_serve_separate_ones(device):
    x, y, z = torch.randn(3, 8, 8)
    for a, b, gradient in [(x, x, x), (x, y, z), (x, y, z[0, 0].expand(8, 8)), (x, y, z.mT)]:
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        both = (first_derivatives(multiply, a, b, gradient, 1) for multiply in (rooftune.matmul, torch.matmul))
        torch.testing.assert_close(*both)


def test_a_transposed_weight_gets_its_gradient_in_its_own_layout(device):
    x, weight = torch.randn(3, 5, 8), torch.randn(4, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(rooftune.matmul(x, weight.T), weight, torch.ones(3, 5, 4))
    assert gradient.is_contiguous()
    torch.testing.assert_close(gradient, x.sum((0, 1)).expand(4, 8))


def test_autograds_zeros_that_have_no_memory(device):
    a, zeros = torch.randn(4, 4, requires_grad=True), torch._efficientzerotensor(4, 4, device=device)
    for _ in range(2):
        rooftune.matmul(a, a).sgn().sum().backward()
    assert not a.grad.any()
    assert not rooftune.grouped_matmul([zeros], [a.detach()])[0].any()
    assert torch.equal(rooftune.stream.add(zeros, a.detach()), a)


@pytest.mark.parametrize("frozen_first", [False, True])
def test_only_what_the_backward_pass_needs_is_kept(device, frozen_first):
    x, frozen, bias = torch.randn(3, 4, 4)
    frozen, bias, gradients = frozen.clone(), bias.clone(), []
    for multiply in (rooftune.matmul, lambda a, b, bias: a @ b + bias):
        hidden = x.clone().requires_grad_() * 1
        hidden.retain_grad()
        changed = hidden.clone()
        changed += multiply(*((frozen, changed) if frozen_first else (changed, frozen)), bias=bias)
        bias += 1
        changed.sum().backward()
        gradients.append(hidden.grad)
    assert relative_error(*gradients) <= 1e-6


def test_a_bias_alone_gets_its_gradient(device):
    (bias,) = leaves(device, (4,))
    rooftune.matmul(*torch.randn(2, 4, 4), bias=bias).sum().backward()
    assert bias.grad.tolist() == [4] * 4


def test_the_cpu_scales_a_half_precision_out_in_float32():
    ones = torch.ones(2, 2, dtype=torch.float16)
    assert torch.equal(rooftune.matmul(100 * ones, -300 * ones, beta=2, out=60000 * ones), 60000 * ones)


def test_autocast_leaves_a_call_with_out_in_its_type():
    a, b, out = torch.randn(3, 64, 64)
    with torch.autocast("cpu"):
        rooftune.matmul(a, b, out=out, alpha=np.array(2.0))
    assert relative_error(out, 2 * a @ b) <= 1e-6


def test_a_plan_made_without_gradients_does_not_drop_them():
    a, b = leaves("cpu", (4, 4), (4, 4))
    with torch.no_grad():
        assert not rooftune.matmul(a, b).requires_grad
    assert not rooftune.matmul(a.detach(), b.detach()).requires_grad
    assert rooftune.matmul(a, b).requires_grad
    with pytest.raises(RuntimeError, match="not differentiable"):
        rooftune.matmul(a, b, out=torch.empty(4, 4, dtype=a.dtype))


def test_the_gradient_of_a_users_activation_comes_from_its_twin():
    pytest.importorskip("triton")
    from user_activation import leaky

    activation = leaky, lambda x: torch.nn.functional.leaky_relu(x, 0.1)
    assert torch.autograd.gradcheck(
        lambda a, b: rooftune.matmul(a, b, activation=activation), leaves("cpu", (3, 5), (5, 2))
    )


@pytest.mark.parametrize("where", DEVICES)
def test_autocast(where):
    a, b = torch.randn(2, 32, 32, device=where)
    assert rooftune.matmul(a, b).dtype == torch.float32
    with torch.autocast(where, torch.bfloat16):
        result = rooftune.matmul(a, b)
        assert result.dtype == torch.bfloat16
        assert relative_error(result, a @ b) < 1e-2
    assert rooftune.matmul(a, b).dtype == torch.float32


@pytest.mark.parametrize("where", DEVICES)
def test_opcheck(where):
    a, b, bias = leaves(where, (2, 3, 5), (5, 2), (2,))
    torch.library.opcheck(torch.ops.rooftune.matmul.default, (a, b, bias, None, "gelu", 0.5, None, None))


@pytest.mark.parametrize("where", DEVICES)
def test_compile_with_a_full_graph(where):
    def layer(x, w, bias):
        return rooftune.matmul(x, w.T, bias=bias, activation="silu", config={"split": 1}) + 1

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (8, 24):
        inputs = leaves(where, (rows, 16), (8, 16), (8,))
        results = compiled(*inputs), torch.nn.functional.silu(torch.nn.functional.linear(*inputs)) + 1
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in results))
        with torch.no_grad():
            torch.testing.assert_close(compiled(*inputs), results[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), [((64, 8192), torch.float16), ((1024, 1024), torch.float32)])
def test_a_graph_replays_on_new_values(device, shape, dtype):
    a, graph = torch.randn(shape, dtype=dtype), torch.cuda.CUDAGraph()
    rooftune.matmul(a, a.T)
    with torch.cuda.graph(graph):
        result = rooftune.matmul(a, a.T)
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert torch.equal(result, rooftune.matmul(a, a.T))


def test_the_transformer_learns_the_same():
    done = python(ROOT / "examples/transformer.py", "--tiny", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split("largest gap between the losses: ")[1]) < 1e-3


def test_gradients_that_cannot_be_given_raise(device):
    a = torch.randn(4, 4)
    with pytest.raises(TypeError, match="Python numbers"):
        rooftune.matmul(a, a, alpha=torch.ones((), requires_grad=True))
    with pytest.raises(TypeError, match="plain dense"):
        torch.vmap(lambda x: rooftune.matmul(x, a))(a[None])
    with forward_ad.dual_level():
        for function in (rooftune.matmul, lambda x, y: rooftune.grouped_matmul([x], [y])):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                function(forward_ad.make_dual(a, a), a)
        product = rooftune.matmul(a.requires_grad_(), a)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            product.backward(forward_ad.make_dual(product.detach(), product.detach()))


def test_operands_without_tangents_work_in_forward_mode():
    with forward_ad.dual_level():
        assert rooftune.matmul(torch.ones(2), torch.ones(2)) == 2


def test_autocast_leaves_other_arrays_alone():
    a = torch.ones(2, 2).numpy()
    with torch.autocast("cpu"):
        assert rooftune.matmul(a, a).dtype == rooftune.grouped_matmul([a], [a])[0].dtype == a.dtype


def test_an_exported_product_keeps_its_gradient():
    class Layer(torch.nn.Module):
        def forward(self, a, b):
            return rooftune.matmul(a, b) + a

    a, b = leaves("cpu", (4, 4), (4, 4))
    exported = torch.export.export(Layer(), (a, b)).run_decompositions().module()
    results = torch.compile(exported, backend="aot_eager")(a, b), a @ b + a
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (a, b)) for x in results))


def test_a_float32_gradient_beyond_the_range_of_float16():
    a = torch.ones(2, 2, dtype=torch.float16, requires_grad=True)
    result = rooftune.matmul(a, torch.eye(2).half() / 128, out_dtype=torch.float32)
    result.backward(torch.full_like(result, 2.0**17))
    assert (a.grad == 1024).all()


def test_compiled_calls_check_out_and_take_any_alpha():
    a = torch.randn(4, 4)
    with pytest.raises(ValueError, match="shape"):
        torch.compile(lambda x: rooftune.matmul(x[:1], x, out=torch.empty(4, 4)), backend="aot_eager")(a)
    scaled = torch.compile(
        lambda x: rooftune.matmul(x, x.T, alpha=x.shape[1] ** -0.5), backend="aot_eager", dynamic=True, fullgraph=True
    )
    for k in range(3, 15):
        torch.testing.assert_close(scaled(torch.ones(2, k)), torch.full((2, 2), k**0.5))


def test_a_config_may_be_an_argument_of_a_dynamic_function():
    a = torch.randn(4, 4)
    compiled = torch.compile(
        lambda x, config: rooftune.matmul(x, x, config=config), backend="aot_eager", dynamic=True, fullgraph=True
    )
    torch.testing.assert_close(compiled(a, {"method": "portable", "stages": 3}), a @ a)


def test_a_users_activation_compiles(tmp_path):
    """The compiler treats a Triton function in another way where it finds a GPU, so it is told that there is one."""
    pytest.importorskip("triton")
    shutil.copy(ROOT / "tests" / "user_activation.py", tmp_path)
    printed = run_script(
        tmp_path,
        """
        import torch, torch.utils._triton, rooftune
        from user_activation import leaky

        torch.utils._triton.has_triton = lambda: True
        pair, a = (leaky, lambda x: torch.nn.functional.leaky_relu(x, 0.1)), torch.randn(4, 4)
        compiled = torch.compile(lambda x: rooftune.matmul(x, x, activation=pair), backend="aot_eager", fullgraph=True)
        print(float((compiled(a) - pair[1](a @ a)).abs().max()))
        try:
            torch.compile(lambda x: rooftune.matmul(x, x, activation=leaky), backend="aot_eager")(a)
        except TypeError as error:  # it got as far as the CPU, which cannot run it
            print(error)
        """,
    )
    error, message = printed.splitlines()
    assert float(error) <= 1e-5
    assert "exists in Triton only" in message


@pytest.mark.gpu
def test_a_split_product_runs_in_the_compilers_cuda_graphs(device):
    def function(a, weight):
        return rooftune.matmul(a, weight.T, config={"split": 2}) + 1

    compiled, weight = torch.compile(function, mode="reduce-overhead"), torch.randn(512, 4096).half()
    for a in torch.randn(4, 16, 4096).half():
        assert relative_error(compiled(a, weight), a.double() @ weight.double().T + 1) <= 1e-3


@pytest.mark.parametrize("inductors", [False, True])
def test_no_workspace_is_kept_from_the_pool_of_the_compilers_graphs(monkeypatch, inductors):
    from torch._inductor import cudagraph_trees

    manager = SimpleNamespace(stream=SimpleNamespace(cuda_stream=workspace._PER_THREAD_STREAM if inductors else 7))
    monkeypatch.setattr(cudagraph_trees.get_container(H100.index), "tree_manager", manager)
    first = workspace.workspace(H100)
    assert (workspace.workspace(H100) is not first) == inductors
