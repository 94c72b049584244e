import copy
import functools
import weakref

import pytest
import torch
from nufft_support import Planned, matrix, mode_grid, uniform
from support import relative_error
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from rooftune import nufft
from rooftune.nufft import library, sorting

C64, C128 = torch.complex64, torch.complex128
every_type = pytest.mark.parametrize("kind", [1, 2, 3])
pytestmark = pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")


@pytest.fixture
def finufft():
    """gradcheck makes hundreds of calls, which is too many for the interpreter."""
    if torch.cuda.is_available():
        with torch.device("cuda"):
            yield
    else:
        yield pytest.importorskip("finufft")


def leaves(*tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


@every_type
@pytest.mark.parametrize(
    ("modes", "adjoint", "real", "sets", "modeord"),
    [
        ((5,), False, False, (), 1),
        ((3, 4), True, False, (), 0),
        ((2, 3, 2), False, False, (), 1),
        ((4,), True, True, (2,), 0),
    ],
)
def test_gradcheck_through_a_plan(finufft, kind, modes, adjoint, real, sets, modeord):
    case = Planned(kind, modes, 3, C128, eps=1e-12, modeord=modeord, deterministic=True)
    data = case.random(*sets, 2, adjoint=adjoint)
    points = [x + torch.rand(*sets, 3, dtype=torch.float64) for x in case.points]

    def run(data, *coordinates):
        case.plan.setpts(**dict(zip("xyz"[: len(modes)] + "stu", coordinates, strict=False)))
        return (case.plan.execute_adjoint if adjoint else case.plan.execute)(data, real=real)

    inputs = leaves(data.real if real else data, *points, *case.targets)
    assert gradcheck(run, inputs, atol=1e-4, fast_mode=len(modes) == 3)
    assert gradgradcheck(run, inputs, atol=1e-4, fast_mode=True)


def one_call(kind, data, *coordinates, **options):
    more = [(4, 5)] if kind == 1 else coordinates[2:]
    return (nufft.nufft2d1 if kind == 1 else nufft.nufft2d2 if kind == 2 else nufft.nufft2d3)(
        *coordinates[:2], data, *more, isign=1, **options
    )


def by_matrix(kind, data, *coordinates):
    frequencies = coordinates[2:] or mode_grid((4, 5))
    waves = torch.exp(1j * sum(k.double().outer(x.double()) for k, x in zip(frequencies, coordinates, strict=False)))
    return data.cdouble().flatten() @ (waves if kind == 2 else waves.T)


def assert_same_gradients(ours, kind, inputs):
    with torch.enable_grad():
        results = ours(*inputs).flatten(), by_matrix(kind, *inputs)
        weights = torch.randn_like(results[0])
        gradients = [torch.autograd.grad((x * weights).real.sum(), inputs) for x in results]
    for found, expected in zip((results[0], *gradients[0]), (results[1], *gradients[1]), strict=True):
        assert relative_error(found.detach(), expected.detach()) <= 1e-4


def inputs_for(kind, count=20):
    case = Planned(kind, (4, 5), count)
    return leaves(case.random(), *case.points, *case.targets)


@every_type
def test_one_call_functions_on_every_method(options, kind):
    assert_same_gradients(lambda *inputs: one_call(kind, *inputs, eps=1e-5, **options), kind, inputs_for(kind))


@every_type
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_call_functions_compile_whole(finufft, kind, dynamic):
    torch._dynamo.reset()
    config = {"upsampling": 2.0, "tile": (16, 16)}
    compiled = torch.compile(
        lambda *inputs: 1 * one_call(kind, *inputs, eps=1e-5, config=config),
        fullgraph=True,
        dynamic=dynamic,
        backend="aot_eager" if dynamic else "inductor",
    )
    for count in (20, 23)[: 1 + dynamic]:
        assert_same_gradients(compiled, kind, inputs_for(kind, count))


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_compiled_function_takes_plans_of_each_type(finufft, dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(lambda plan, x: plan.execute(x), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for kind in (1, 2, 3):
        case = Planned(kind, (4, 3), 6)
        data = case.random()
        assert relative_error(compiled(case.plan, data), case.exact(data)) <= 1e-5


def test_autograds_zeros_that_have_no_memory(kernels):
    plan, (data,) = Planned(2, (6,), 9).plan, leaves(torch.randn(6, dtype=C64))
    with torch.enable_grad():
        plan.execute(data, real=True).sgn().sum().backward()
    assert not data.grad.any()
    assert not plan.normal()(torch._efficientzerotensor(6, dtype=C64, device=kernels)).any()


@pytest.mark.parametrize("inside", [False, True])
def test_a_plan_compiles_whole_and_follows_new_points_without_compiling_again(finufft, inside):
    torch._dynamo.reset()
    plan = nufft.Plan(1, (4, 5))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(data, *points):
        if inside:
            plan.setpts(*points)
        return plan.execute(data)

    def run(data, *points):
        if not inside:
            plan.setpts(*points)
        return compiled(data, *points)

    for turn in range(4):
        with torch._dynamo.config.patch(error_on_recompile=turn > 1):
            assert_same_gradients(run, 1, inputs := inputs_for(1))
        with torch.no_grad():
            assert relative_error(plan.execute(inputs[0]).flatten(), by_matrix(1, *inputs)) <= 1e-5


def test_the_backward_pass_has_the_points_of_its_forward_pass_and_sorts_nothing(options, monkeypatch):
    plan, (data,) = nufft.Plan(2, 8, **options), leaves(torch.randn(8, dtype=C64))
    x, results, expected = uniform(1, 20)[0], [], 0
    with torch.enable_grad():
        for _ in range(2):
            plan.setpts(x)
            results.append(plan.execute(data).real.sum())
            expected += matrix([x], mode_grid((8,)), 1).sum(1)
            x += 1
        plan.setpts(x)
        monkeypatch.setattr(sorting.Sorter, "count", None)
        sum(results).backward()
    assert relative_error(data.grad, expected) <= 2e-6


def test_a_checkpoint_is_right_or_refused(finufft):
    plan, (data,), sets = nufft.Plan(2, 8), leaves(torch.randn(8, dtype=C64)), torch.rand(2, 20)

    def loss(function, run=lambda function, *arguments: function(*arguments)):
        return sum(plan.setpts(x) or run(function, x, data).abs().sum() for x in sets)

    again = functools.partial(checkpoint, use_reentrant=False)
    (expected,) = torch.autograd.grad(loss(nufft.nufft1d2), data)
    assert relative_error(*torch.autograd.grad(loss(nufft.nufft1d2, again), data), expected) <= 1e-5
    with pytest.raises(RuntimeError, match="after its plan got other points"):
        loss(lambda x, data: plan.execute(data), again).backward()

    def with_its_own_points(x, data):
        plan.setpts(x)
        return plan.execute(data)

    assert relative_error(*torch.autograd.grad(loss(with_its_own_points, again), data), expected) <= 1e-5

    def nested(x, data):
        plan.setpts(x)
        return again(plan.execute, data)

    assert relative_error(*torch.autograd.grad(loss(nested, again), data), expected) <= 1e-5
    unused = list(sets[:1])
    lazy = again(lambda data: with_its_own_points(unused.pop(), data) if unused else plan.execute(data), data)
    plan.setpts(sets[1])
    with pytest.raises(RuntimeError, match="after its plan got other points"):
        lazy.abs().sum().backward()
    plan.setpts(sets[0])
    mixed = again(plan.execute, data) + again(with_its_own_points, sets[1], data)
    with pytest.raises(RuntimeError, match="after its plan got other points"):
        mixed.abs().sum().backward()


def test_inference_mode_may_come_first(options):
    with torch.inference_mode():
        case = Planned(1, (8,), 20, deterministic=True, **options)
    case.plan.setpts(*case.points)
    (data,) = leaves(case.random())
    with torch.enable_grad():
        case.plan.execute(data).real.sum().backward()
    assert relative_error(data.grad, case.exact(torch.ones(8), adjoint=True)) <= 2e-6


@pytest.mark.parametrize("dtype", [C64, C128])
def test_one_compilation_serves_all_sizes(finufft, dtype):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, data: nufft.nufft1d2(x, data), dynamic=True, fullgraph=True, backend="aot_eager")
    for size in range(2, 6):
        (x,), data = uniform(1, 30 + size, dtype), torch.randn(size, 10 + size, dtype=dtype)
        with torch._dynamo.config.patch(error_on_recompile=size > 3):
            assert relative_error(compiled(x, data), nufft.nufft1d2(x, data)) <= 1e-6
    with pytest.warns(UserWarning, match="below the floor"):
        torch.compile(lambda: nufft.nufft1d2(x, data, eps=1e-20), fullgraph=True, backend="aot_eager")()


def test_points_are_let_go_with_the_graph(finufft):
    held = len(library._holders)
    result = one_call(1, *inputs_for(1))
    points = weakref.ref(library.redeem(result.grad_fn.next_functions[0][0].saved_tensors[0]))
    result.abs().sum().backward()
    assert points() is None
    assert len(library._holders) <= held


def test_the_operators_pass_opcheck(finufft):
    data, *points = inputs_for(1)
    arguments = (
        [x.detach() for x in points],
        [],
        1,
        [4, 5],
        1,
        1e-5,
        1,
        C64,
        "{'config': None, 'deterministic': True}",
        True,
    )
    torch.library.opcheck(torch.ops.rooftune.nufft_setpts, arguments, test_utils=("test_schema", "test_faketensor"))
    ticket = torch.ops.rooftune.nufft_setpts(*arguments)
    (data,) = leaves(data[None, None])
    arguments = ticket, data, points, [], [1, 1, 4, 5], 1, False, False, False
    torch.library.opcheck(torch.ops.rooftune.nufft_execute, arguments)


def test_a_gradient_is_never_dropped_in_silence(finufft):
    x, data = torch.rand(5), torch.randn(5, dtype=C64)
    with pytest.raises(RuntimeError, match="out= is not differentiable"):
        nufft.nufft1d1(*leaves(x), data, out=torch.empty(8, dtype=C64))
    with pytest.raises(RuntimeError, match="gpu_spreadinterponly"):
        nufft.nufft1d1(*leaves(x), data, 32, gpu_spreadinterponly=1)
    with pytest.raises(RuntimeError, match="not a PyTorch tensor"):
        nufft.nufft1d1(*leaves(x), data.cpu().numpy(), 8)
    with forward_ad.dual_level():
        for arguments in ((forward_ad.make_dual(x, x), data), (x, forward_ad.make_dual(data, data))):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                nufft.nufft1d1(*arguments, 8)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.vmap(lambda data: nufft.nufft1d1(x, data, 8))(data[None])
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(nufft.Plan(1, 8))
