from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rooftune
from rooftune import Call, Expected
from rooftune.measure.accuracy import Judge
from rooftune.measure.comparison import compare
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import Fences, poisoned_allocations, private_copy


def verdict(function, reference, *args, **declaration):
    op, call = rooftune.op(space={}, reference=reference, **declaration)(function), Call(*args)
    return Judge(op, call)(Contender.of_op(op, call, None))


def test_a_right_result_has_an_error_against_float64_and_no_fault():
    found = verdict(lambda x, *, config: x * 0.1, lambda x: x * 0.1, torch.randn(1000))
    assert found.fault is None
    assert 1e-9 < found.error < 1e-7


@pytest.mark.parametrize("library", [torch, np])
def test_unwritten_elements_are_caught_though_the_block_held_the_right_answer(library):
    def half_written(x, *, config):
        stale = x * 2
        del stale
        out = library.empty_like(x)
        out[:50] = x[:50] * 2
        return out

    assert "50 of 100 elements unwritten" in verdict(half_written, lambda x: x * 2, library.ones(100)).fault


@pytest.mark.parametrize("reference", [lambda x, out: x * 2, lambda x, out: torch.mul(x, 2, out=out)])
def test_an_output_argument_is_poisoned(reference):
    def lazy(x, out, *, config):
        out[:99] = x[:99] * 2

    x = torch.randn(100)
    assert "1 of 100" in verdict(lazy, reference, x, x * 2, mutates=("out",)).fault


@pytest.mark.parametrize("reference", [lambda x, y: y + x, lambda x, y: y.add_(x)])
def test_an_argument_updated_in_place_is_kept_and_the_callers_is_untouched(reference):
    def accumulate(x, y, *, config):
        y += x

    x, y = torch.ones(10, dtype=torch.float64), torch.ones(10, dtype=torch.float64)
    assert verdict(accumulate, reference, x, y, mutates=("y",)).fault is None
    assert y.tolist() == [1] * 10


def test_an_undeclared_write_is_a_fault():
    assert "mutates=" in verdict(lambda x, *, config: x.mul_(2), lambda x: 2 * x, torch.ones(3)).fault


def test_one_wrong_element_in_a_million_is_caught():
    expected = torch.randn(1 << 20, dtype=torch.float64)
    result = expected.half()
    result[7] += 0.5
    assert "1 elements far from" in compare(result, Expected(expected), None).fault


def test_nan_and_inf_are_right_where_the_reference_has_them():
    expected = torch.tensor([1, torch.nan, -torch.inf, 1e9], dtype=torch.float64)
    assert compare(expected.half(), Expected(expected), None).fault is None
    assert compare(expected.half().abs(), Expected(expected), None).fault
    assert compare(expected.half().nan_to_num(), Expected(expected), None).fault


def test_a_sample_and_a_wrong_shape():
    result = torch.arange(12.0).view(2, 2, 3)
    assert compare(result, Expected(torch.tensor([[1, 5], [7, 11]]), index=torch.tensor([1, 5])), None).fault is None
    assert "shape" in compare(result, Expected(result.flatten()), None).fault


def test_private_copies_keep_strides_alignment_and_overlap():
    memory = torch.arange(100.0)
    original = (
        memory[1:61].view(6, 10).T,
        memory[50:],
        memory[:3].expand(2, 3),
        torch.ones(2, dtype=torch.cfloat).conj(),
    )
    copies = private_copy(Call(*original)).args
    for copy, view in zip(copies, original, strict=True):
        assert torch.equal(copy, view)
        assert (copy.stride(), copy.data_ptr() % 16) == (view.stride(), view.data_ptr() % 16)
    copies[1][0] = -1
    assert copies[0][9, 4] == -1
    assert memory[50] == 50


def test_a_reference_that_works_in_place_leaves_the_callers_array_alone():
    def centred(x):
        x -= x.max()
        return x

    x = np.arange(4.0)
    assert verdict(lambda x, *, config: x - x.max(), centred, x).fault is None
    assert x.tolist() == [0, 1, 2, 3]


def test_dicts_match_by_key_and_a_python_float_has_its_inputs_precision():
    def reference(x):
        return {"low": x.min(), "sum": x.sum()}

    x = torch.rand(1000)
    assert verdict(lambda x, *, config: {"sum": x.sum().item(), "low": x.min()}, reference, x).fault is None
    assert verdict(lambda x, *, config: {"sum": x.min(), "low": x.sum()}, reference, x).fault


def test_a_config_cannot_narrow_the_output_or_leave_booleans_unwritten():
    op = rooftune.op(space={"type": [torch.float32, torch.bfloat16]}, reference=lambda x: x)(
        lambda x, *, config: x.to(config["type"], copy=True)
    )
    call = Call(torch.randn(99))
    judge = Judge(op, call)
    assert [bool(judge(Contender.of_op(op, call, config)).fault) for config in op.space] == [False, True]
    assert verdict(lambda x, *, config: torch.empty_like(x, dtype=torch.bool), lambda x: x > 0, torch.ones(9)).fault


def test_arrays_hidden_in_an_object_are_refused():
    with pytest.raises(ValueError, match="SimpleNamespace holds arrays"):
        verdict(lambda s, *, config: s.x, lambda s: s.x, SimpleNamespace(x=torch.ones(3)))


def test_fences_let_go_of_dropped_temporaries_and_remember_their_damage(monkeypatch):
    monkeypatch.setattr(Fences, "SWEEP_BYTES", 1000)
    with poisoned_allocations(fences := Fences()):
        kept = torch.empty(300)
        for _ in range(20):
            torch.empty(300)
        assert (len(fences.blocks), fences.intact()) == (2, True)
        torch.empty(300).as_strided((301,), (1,)).zero_()
        torch.empty(300)
    assert fences.blocks[0].untyped_storage().data_ptr() == kept.untyped_storage().data_ptr()
    assert not fences.intact()


def test_a_narrower_output_than_any_argument_must_be_meant():
    x = torch.randn(1000)

    def narrow(x, *more, config):
        return (2 * x).bfloat16()

    assert "It is bfloat16" in verdict(narrow, lambda x: 2 * x, x).fault
    assert verdict(narrow, lambda x: (2 * x).bfloat16(), x).fault is None
    assert verdict(narrow, lambda x, dtype: 2 * x, x, torch.bfloat16).fault is None
    assert verdict(narrow, lambda x: 2 * x, x, tolerance=0.01).fault is None
    assert verdict(narrow, lambda x: 2 * x.double(), torch.arange(999)).fault is None


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("rounds", [False, True])
def test_float8_may_be_off_by_one_rounding(dtype, rounds):
    x = torch.randn(1000)
    expected = Expected(x.to(dtype) if rounds else x)
    assert compare(x.to(dtype), expected, None).fault is None
    assert compare((1.2 * x).to(dtype), expected, None).fault


def test_integers_are_exact_whatever_their_types_unless_the_reference_gives_floats():
    total = torch.tensor(10**10)
    assert compare(total.int().reshape(1), Expected(total), None).fault
    assert compare(torch.arange(4).to(torch.uint32), Expected(torch.arange(4)), None).fault is None
    result, nearly = torch.arange(100, dtype=torch.int8), torch.arange(100).clamp(min=1)
    assert "only where the reference gives floats" in compare(result, Expected(nearly), 0.01).fault
    assert compare(result, Expected(nearly.double()), 0.01).fault is None
    assert compare(result, Expected(nearly.double()), None).fault


@dataclass
class Statistics:
    mean: torch.Tensor


@pytest.mark.parametrize(
    ("ours", "theirs", "fault"),
    [
        (lambda x: (x, Statistics(x * 0)), lambda x: (x, Statistics(x)), "output 2 is off"),
        (lambda x: {"hi": x.min(), "lo": x.max()}, lambda x: {"a": x.min(), "b": x.max()}, "the keys"),
        (lambda x: (None, x), lambda x: (x, None), "in the places"),
        (lambda x: (x, None), lambda x: x, None),
        (lambda x: Statistics(x), lambda x: [x], None),
    ],
)
def test_every_part_of_a_nested_result_is_compared(ours, theirs, fault):
    found = verdict(lambda x, *, config: ours(x), theirs, torch.randn(9)).fault
    assert fault in found if fault else found is None


def test_a_reference_may_use_autograd():
    def reference(x):
        return torch.autograd.grad(x.requires_grad_().tanh().sum(), x)

    with torch.no_grad():
        assert verdict(lambda x, *, config: 1 - x.tanh() ** 2, reference, torch.randn(9)).fault is None


@pytest.mark.parametrize(
    ("ours", "theirs", "right"),
    [
        (lambda x, out: (out.copy_(x), x.sum()), lambda x, out: (x, x.sum()), True),
        (lambda x, out: (out.copy_(x), x.sum()), lambda x, out: (out.copy_(x), x.sum())[1], True),
        (lambda x, out: out.copy_(x).view(2, 5), lambda x, out: x, True),
        (lambda x, out: out.clamp_(-9, 9).norm(), lambda x, out: out.clamp_(-9, 9).norm(), True),
        (lambda x, out: x + 0, lambda x, out: x, False),
        (lambda x, out: (out, x.sum()), lambda x, out: (x, x.sum()), False),
    ],
)
def test_ways_to_return_a_written_argument(ours, theirs, right):
    found = verdict(lambda x, out, *, config: ours(x, out), theirs, *torch.randn(2, 10), mutates="out")
    assert (found.fault is None) == right


@pytest.mark.parametrize("swapped", [False, True])
def test_written_arguments_are_paired_in_the_order_of_mutates(swapped):
    def function(x, a, b, *, config):
        first, second = (b, a) if swapped else (a, b)
        first.copy_(x * 2), second.copy_(x * 3)
        return b, a

    found = verdict(function, lambda x, a, b: (x * 2, x * 3), *torch.randn(3, 9), mutates=("a", "b"))
    assert bool(found.fault) == swapped


def test_an_op_may_use_vmap_and_its_reference_a_parameter():
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    ones = torch.vmap(lambda row: torch.ones_like(row))
    assert verdict(lambda x, *, config: ones(x), lambda x: (weight + 0 * x).numpy(), torch.ones(2, 3)).fault is None


def test_writes_past_zeros_and_between_the_rows_of_a_view_are_caught():
    def past_the_end(x, *, config):
        out = torch.zeros_like(x)
        out.as_strided((11,), (1,)).fill_(1)
        return out

    def between_rows(out, columns, *, config):
        out.as_strided((3, columns), (8, 1)).fill_(1)
        out.fill_(1)

    assert "outside" in verdict(past_the_end, torch.ones_like, torch.randn(10)).fault
    assert verdict(lambda x, *, config: x.new_full((3,), 7) + torch.ones(3), lambda x: x + 8, torch.zeros(3)).error == 0
    view = torch.zeros(4, 8)[:, :5]
    faults = [verdict(between_rows, lambda out, n: out.fill_(1), view, n, mutates="out").fault for n in (5, 6)]
    assert faults == [None, "it wrote outside an array"]


def test_a_config_cannot_live_off_what_another_left_in_the_ops_own_memory():
    scratch = torch.zeros(100)

    @rooftune.op(space={"filled": [100, 50]}, reference=lambda x: x * x + 1)
    def op(x, *, config):
        scratch[: config["filled"]] = x[: config["filled"]] ** 2
        return scratch + 1

    judge = Judge(op, call := Call(torch.randn(100)))
    assert [bool(judge(Contender.of_op(op, call, op.space[n])).fault) for n in (0, 1, 0)] == [False, True, False]
