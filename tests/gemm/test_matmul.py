import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relative_error

import rooftune
from rooftune.gemm.api import OP
from rooftune.gemm.arguments import shared_constants
from rooftune.gemm.blocks import view_of
from rooftune.gemm.cases import sized
from rooftune.gemm.problem import describe, form_of


def assert_product(a, b, **options):
    result = rooftune.matmul(a, b, **options)
    assert result.dtype == a.dtype
    assert relative_error(result, a.double() @ b.double()) <= describe(a, b).tolerance()
    return result


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "fp64"])
@pytest.mark.parametrize("size", ["136x264x72", "33x470x9", "3x72x40x136"])
def test_layouts(device, size, dtype, layout):
    assert_product(*sized(f"{size}:{dtype}:{layout}")().args)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((24,), (24,)),
        ((24,), (24, 16)),
        ((16, 24), (24,)),
        ((24,), (3, 24, 16)),
        ((3, 16, 24), (24,)),
        ((3, 16, 24), (24, 8)),
        ((16, 24), (3, 24, 8)),
        ((2, 1, 16, 24), (3, 24, 8)),
        ((2, 3, 1, 24), (2, 1, 24, 8)),
        ((1, 1), (1, 1)),
        ((16, 1), (1, 16)),
    ],
)
def test_shapes_follow_torch(device, left, right):
    a, b = half(*left), half(*right)
    result = assert_product(a, b)
    assert torch.equal(rooftune.matmul(a, b, out=torch.full_like(result, torch.nan)), result)


@pytest.mark.parametrize(("left", "right"), [((0, 8), (8, 8)), ((8, 0), (0, 8)), ((8, 8), (8, 0)), ((0, 8, 8), (8, 8))])
def test_an_empty_dimension(device, left, right):
    a, b = half(*left), half(*right)
    out = torch.full_like(a @ b, torch.nan)
    assert torch.equal(rooftune.matmul(a, b, out=out), a @ b)
    assert torch.equal(rooftune.matmul(a, b), a @ b)


@st.composite
def views(draw, shape):
    """A view of this shape with its axes in any order, and with gaps, an offset or an expanded axis."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    pad = draw(st.sampled_from([0, 0, 1, 8]))
    base = half(*(shape[axis] * steps[axis] + pad for axis in order)).permute([order.index(i) for i in sorted(order)])
    return base[tuple(slice(pad, None, step) for step in steps)]


@settings(max_examples=25)
@given(st.data())
def test_any_views_and_nothing_beside_out_is_touched(device, data):
    m, n, k = (data.draw(st.sampled_from([1, 7, 8, 40, 72])) for _ in range(3))
    batch = data.draw(st.sampled_from([(), (), (2,), (2, 3)]))
    a, b, out = (data.draw(views((*batch, *shape))) for shape in ((m, k), (k, n), (m, n)))
    if data.draw(st.booleans()):
        axis = data.draw(st.integers(0, b.ndim - 1))
        b = b.narrow(axis, 0, 1).expand_as(b)
    whole = torch.empty(0, dtype=out.dtype).set_(out.untyped_storage()).fill_(torch.inf)
    assert assert_product(a, b, out=out) is out
    assert whole.isinf().sum() == whole.numel() - out.numel()


def test_a_misaligned_view_right_after_an_aligned_call(device):
    memory, b = half(64 * 64 + 1), half(64, 64)
    for a in (memory[:-1], memory[1:]):
        assert_product(a.view(64, 64), b)
        assert_product(b, b, out=a.view(64, 64))


@pytest.mark.parametrize("columns", [64, 60, 57])
def test_out_as_a_slice_of_a_wider_array(device, columns):
    whole = torch.zeros(80, 80, dtype=torch.float16)
    assert_product(half(64, 64), half(columns, 64).T, out=whole[8:72, 8 : 8 + columns])
    whole[8:72, 8 : 8 + columns] = 0
    assert not whole.any()


def test_out_overlapping_an_input(device):
    a, b = half(200, 200), half(200, 200)
    expected = rooftune.matmul(a, b)
    assert torch.equal(rooftune.matmul(a, b, out=a), expected)


def test_a_lazily_negated_operand(device):
    a, b = half(16, 16), half(16, 16)
    assert torch.equal(rooftune.matmul(a, b), -rooftune.matmul(torch._neg_view(a), b))


def test_inf_and_nan_stay_in_their_rows(device):
    a, b = half(40, 9), half(9, 24)
    a[3, 8], a[5, 0] = torch.inf, torch.nan
    result, expected = rooftune.matmul(a, b), a.float() @ b.float()
    assert torch.equal(result.isnan(), expected.isnan())
    assert torch.equal(result.isinf(), expected.isinf())


def test_half_precision_accumulates_in_float32(device):
    ones = torch.ones(16, 4104, dtype=torch.float16)
    assert (rooftune.matmul(ones, ones.T) == 4104).all()


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (torch.ones(2, 2, dtype=torch.int32), None, {}, TypeError, "float16, bfloat16, float32, float64"),
        (torch.ones(2, 2, dtype=torch.complex64), None, {}, TypeError, "supported types"),
        (torch.ones(2, 2), torch.ones(2, 2).half(), {}, TypeError, "must match"),
        (torch.ones(2, 3), None, {}, ValueError, "inner dimensions are 3 and 2"),
        (torch.ones(2, 2, 2), torch.ones(3, 2, 2), {}, ValueError, "do not broadcast"),
        (torch.ones(()), None, {}, ValueError, "at least one dimension"),
        ([[1.0]], None, {}, TypeError, "a must be a PyTorch, CuPy, JAX or NumPy array"),
        (torch.ones(2, 2), None, {"out": torch.ones(3, 2)}, ValueError, "out has shape"),
        (torch.ones(2, 2), None, {"out": torch.ones(2).expand(2, 2)}, ValueError, "share memory"),
        (torch.ones(2, 2), torch.ones(2, 2, device="meta"), {}, ValueError, "one device"),
        (torch.ones(2, 2), None, {"config": {"stages": 7}}, rooftune.ConfigError, "must be one of"),
        (torch.ones(2, 2), None, {"config": {"blok": 1}}, rooftune.ConfigError, "unknown parameter 'blok'"),
        (torch.ones(2, 2), None, {"config": {"method": "hopper"}}, rooftune.ConfigError, "from K = 128 on"),
    ],
)
def test_bad_input_gets_a_clear_error(a, b, options, error, message):
    with pytest.raises(error, match=message):
        rooftune.matmul(a, a if b is None else b, **options)


@pytest.mark.hopper
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("config", [{"method": "hopper"}, {"block_m": 192}], ids=str)
def test_hopper_takes_all_four_layouts_over_several_waves(device, layout, config):
    a, b = sized(f"4104x2056x520:{layout}")().args
    first = assert_product(a, b, config=config)
    assert all(torch.equal(rooftune.matmul(a, b, config=config), first) for _ in range(20))


@pytest.mark.parametrize("split", [1, 4])
@pytest.mark.parametrize("case", ["1x70x300:fp16:nn", "2x3x70x300:fp32:tt", "70x1x301:bf16:nt", "70x2x300:fp64:tn"])
def test_tiles_of_one_row_or_column(device, case, split):
    a, b = sized(case)().args
    tile = {"block_m": 1, "block_n": 16} if a.shape[-2] < 4 else {"block_m": 16, "block_n": 1}
    assert_product(a, b, config={**tile, "block_k": 64, "stages": 2, "split": split})


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_long_dot_product_takes_deep_steps(device, dtype):
    a, b = sized(f"1x1x300000:{dtype}")().args
    assert OP.choose(rooftune.Call(a, b)).config["block_k"] == 4096
    assert_product(a.abs()[0] / 16, b.abs()[:, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(8))
@pytest.mark.parametrize(
    "case", ["1163x1285x650:fp16:tn", "2x584x712x648:bf16:nt", "520x392x650:fp32", "136x72x200:fp64"]
)
def test_configs(device, case, share, request):
    """A seeded sample, or with --every-config all of them, which takes hours."""
    a, b = sized(case)().args
    expected, described = a.double() @ b.double(), OP.describe(rooftune.Call(a, b))
    valid = [config for config in OP.space if OP.refusal(config, described) is None][share::8]
    for config in valid if request.config.getoption("every_config") else random.Random(share).sample(valid, 4):
        out = rooftune.matmul(a, b, out=torch.full_like(expected, torch.nan, dtype=a.dtype), config=config)
        assert relative_error(out, expected) <= describe(a, b).tolerance(), config


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 8), (3, 5)])
def test_a_batch_of_65537(device, shape):
    assert_product(half(65537, *shape), half(65537, *shape[::-1]))


@pytest.mark.huge
@pytest.mark.parametrize("method", ["portable", None])
def test_more_than_2_to_the_31_elements(device, method):
    a, b = half((1 << 25) + 72, 64), half(64, 64)
    result = rooftune.matmul(a, b, config=method and {"method": method})
    assert relative_error(result[-300:], a[-300:].double() @ b.double()) < 1e-3


@pytest.mark.parametrize("k", [(1 << 31) - 4097, (1 << 31) - 1, 1 << 31, (1 << 31) + 8, 1 << 33])
def test_sizes_near_2_to_the_31_reach_the_kernel_with_room_for_its_arithmetic(k):
    x = torch.empty(k, dtype=torch.float16, device="meta")
    problem = describe(x, x)
    vector, _ = form = form_of(problem.a, 2)
    columns, steps_of = view_of(problem.a, problem.batch, form)[1], shared_constants(problem)[4]
    assert (columns - 3) // 2 * vector == k <= steps_of
    assert columns >= 1 << 31 or k < 1 << 31
    assert not steps_of < 1 << 31 <= steps_of + 4095


@pytest.mark.huge
@pytest.mark.parametrize("k", [(1 << 31) - 1, 1 << 31])
def test_vectors_of_2_to_the_31_elements(device, k):
    x = torch.zeros(k, dtype=torch.float16)
    x[:5] = x[-7:] = 1
    assert rooftune.matmul(x, x) == 12
    assert torch.equal(rooftune.matmul(x[:1], x[None]), x)


@pytest.mark.huge
@pytest.mark.parametrize("offset", [0, 1])
def test_a_row_stride_of_2_to_the_30(device, offset):
    a = torch.empty((3 << 30) + 65, dtype=torch.float16)[offset:].as_strided((4, 64), (1 << 30, 1)).normal_()
    assert_product(a, half(64, 16))
    assert_product(a.T, half(4, 16))
    assert_product(half(4, 8), half(8, 64), out=a)


@pytest.mark.gpu
def test_no_memory_beyond_the_output_and_the_workspace(device):
    a, b = sized("2048x2048x2048:tn")().args
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = rooftune.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - before <= result.nbytes + (2 << 20)
