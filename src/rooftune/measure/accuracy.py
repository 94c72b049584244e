"""Is a call right? Each trial runs on private copies, into poisoned outputs, against the reference."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any

import torch

from rooftune.core.arrays import as_tensor, dtype_name, is_array
from rooftune.core.declaration import Call, Expected
from rooftune.core.loading import UsageError
from rooftune.core.op import Op
from rooftune.core.views import overlaps
from rooftune.measure.comparison import Verdict, compare, default_tolerance, is_inexact, same_values, tensor_of
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import (
    Fences,
    arrays_in,
    declared,
    gaps_are_intact,
    poison,
    poisoned_allocations,
    private_copy,
    refuse_hidden_arrays,
    widened,
)

Leaves = list[tuple[tuple[str, ...], Any]]
"""A nest's values, each with the keys of the dicts that it lies in."""


def _leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if is_dataclass(value) and not isinstance(value, Expected | type):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key], (*keys, str(key)))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item, keys)
    else:
        yield keys, value


def _is_output(value: Any) -> bool:
    return is_array(value) or isinstance(value, Expected | Number)


def _misplaced(ours: Leaves, theirs: Leaves) -> str | None:
    """Outputs are paired in their order, which says nothing if keys differ or a None stands elsewhere."""
    keys = [[".".join(keys) for keys, value in leaves if keys and _is_output(value)] for leaves in (ours, theirs)]
    if all(keys) and keys[0] != keys[1]:
        return f"it gave the keys {keys[0]}, and the reference {keys[1]}"
    places = [[n for n, (_, value) in enumerate(leaves, 1) if _is_output(value)] for leaves in (ours, theirs)]
    if len(ours) == len(theirs) and len(places[0]) == len(places[1]) and places[0] != places[1]:
        return f"it gave outputs in the places {places[0]}, and the reference in {places[1]}"
    return None


def _is_all_of(value: Any, array: Any) -> bool:
    """Whether a value is this array, perhaps in another shape."""
    if value is array or not is_array(value):
        return value is array
    x, y = as_tensor(value), as_tensor(array)
    alike = (x.data_ptr(), x.numel(), x.dtype) == (y.data_ptr(), y.numel(), y.dtype)
    return alike and x.numel() > 0 and x.is_contiguous() and y.is_contiguous()


def _outputs(returned: Leaves, written: list[Any]) -> list[Any]:
    """What a function returned, then the arguments that it wrote to. Each of those counts once."""
    return [x for _, x in returned if _is_output(x) and not any(_is_all_of(x, array) for array in written)] + written


def _could_replace(value: Any, array: Any) -> bool:
    return isinstance(value, Expected) or (_is_output(value) and tensor_of(value).numel() == as_tensor(array).numel())


class Judge:
    """Holds one call's reference result, and judges contenders against it. The call itself is never changed."""

    def __init__(self, op: Op, call: Call) -> None:
        self.op, self.call = op, call
        if not op.folder:
            refuse_hidden_arrays(call, "an argument")
        self.dtypes: list[torch.dtype] | None = None
        """Those of the first config's outputs. A config must not buy speed, and tolerance, with a narrower type."""
        self._right: Contender | None = None
        with declared(f"the tolerance of {op.name}"):
            self.tolerance = op.describe(call).to(op.tolerance) if callable(op.tolerance) else op.tolerance
            self.tolerance = None if self.tolerance is None else float(self.tolerance)

        returned, written, unchanged = self._reference(())
        self._replaces = unchanged and all(any(_could_replace(x, array) for _, x in returned) for array in written)
        """Whether the reference returns the new values of arguments, in place of writing them."""
        self._outline = [(keys, 0 if _is_output(value) else None) for keys, value in returned]
        self.expected = self._expected(returned, written)
        if not self.expected:
            raise UsageError(f"the reference of {op.name} returned no array, and mutates= names none")
        del returned, written  # the reference runs again, and may need their room
        self.pure_outputs = list(filter(self._is_pure_output, range(len(self._written(call)))))

    def _written(self, call: Call) -> list[Any]:
        given = self.op.signature.bind_partial(*call.args, **call.kwargs).arguments
        return arrays_in([given.get(name) for name in self.op.mutates])

    def _is_pure_output(self, place: int) -> bool:
        """Such an argument can be poisoned: it shares no memory, and the reference gives the same when it is."""
        target = as_tensor(self._written(self.call)[place])
        if sum(overlaps(target, as_tensor(array)) for array in arrays_in(self.call)) > 1:
            return False
        again = self._expected(*self._reference((place,))[:2])
        return all(same_values(x.values, y.values) for x, y in zip(again, self.expected, strict=True))

    def _reference(self, poisoned: tuple[int, ...], autograd: bool = False) -> tuple[Leaves, list[Any], bool]:
        """What it returns, the arguments that it may write, and whether it left them as they were."""
        written = self._written(self.call)
        untouched = [x for x in arrays_in(self.call) if self.op.folder and not any(x is other for other in written)]
        wide = widened(self.call, untouched)
        written = self._written(wide)
        for place in poisoned:
            poison(written[place])
        before = [tensor_of(array).clone() for array in written]
        try:
            with declared(f"the reference of {self.op.name}, given float64 arrays,"), torch.set_grad_enabled(autograd):
                returned = list(_leaves(wide.to(self.op.reference)))
        except UsageError as error:
            if autograd or "does not require grad" not in str(error):
                raise
            return self._reference(poisoned, autograd=True)
        refuse_hidden_arrays([value for _, value in returned if not isinstance(value, Expected)], "an output")
        fresh = not any(_is_all_of(value, array) for _, value in returned for array in written)
        return returned, written, fresh and all(map(same_values, before, written))

    def _expected(self, returned: Leaves, written: list[Any]) -> list[Expected]:
        outputs = _outputs(returned, [] if self._replaces else written)
        if self._replaces and not all(map(_could_replace, outputs[::-1], written[::-1])):  # the new values came first
            outputs.sort(key=lambda value: any(_could_replace(value, array) for array in written))
        return [x if isinstance(x, Expected) else Expected(x) for x in outputs]

    def _spoil_scratch(self) -> None:
        """Memory that an op keeps between calls would hold the last right config's values. Leave others there."""
        if self._right is not None and not self.op.folder:
            other = private_copy(self.call)
            for tensor in filter(is_inexact, map(as_tensor, arrays_in(other))):
                with suppress(RuntimeError):  # float8 and expanded arrays stay as they are
                    tensor.mul_(0.75)
            with suppress(Exception):  # the op need not accept these values
                self._right.once(other)

    def __call__(self, contender: Contender) -> Verdict:
        if contender.is_peer:
            return self._judge(contender)
        self._spoil_scratch()
        verdict = self._judge(contender)
        self._right = self._right if verdict.fault else contender
        return verdict

    def _judge(self, contender: Contender) -> Verdict:
        fences = Fences()
        trial = private_copy(self.call, fences)
        written = self._written(trial)
        for place in self.pure_outputs:
            poison(written[place])
        try:
            with poisoned_allocations(fences):
                returned = list(_leaves(contender.once(trial)))
        except RuntimeError as cause:
            if "0 active drivers" not in str(cause):
                raise
            raise UsageError(f"{self.op.name} needs a GPU, and there is none; `rooftune check` does not") from cause
        if self._trespassed(trial):
            return Verdict(math.inf, "it changed an argument that mutates= does not name")
        if fault := _misplaced(returned, self._outline):
            return Verdict(math.inf, fault)
        verdict = self._compare(_outputs(returned, written), written, contender.is_peer)
        if verdict.fault or (fences.intact() and gaps_are_intact(written, self._written(self.call))):
            return verdict
        return Verdict(verdict.error, "it wrote outside an array")

    def _compare(self, outputs: list[Any], written: list[Any], is_peer: bool) -> Verdict:
        if is_peer and len(outputs) == len(self.expected) + len(written):
            outputs = outputs[: len(self.expected)]  # a peer may return the new values, as a reference may
        if len(outputs) != len(self.expected):
            hint = "; name the arguments that it writes to in mutates=" if not outputs else ""
            return Verdict(math.inf, f"it gave {len(outputs)} outputs, and the reference {len(self.expected)}{hint}")
        tensors = [self._as_tensor(x) for x in outputs]
        if not is_peer:
            self.dtypes = self.dtypes or [x.dtype for x in tensors]
            if self.dtypes != [x.dtype for x in tensors]:
                return Verdict(math.inf, f"it gave {[x.dtype for x in tensors]}, and the first config {self.dtypes}")
        verdicts = list(map(self._compare_one, tensors, self.expected))
        error = max(verdict.error for verdict in verdicts)
        for number, (output, verdict) in enumerate(zip(outputs, verdicts, strict=True), 1):
            if verdict.fault:
                origin = ", an argument in mutates=," * any(output is array for array in written)
                name = "the output" if len(verdicts) == 1 else f"output {number}{origin}"
                return Verdict(error, f"{name} {verdict.fault}")
        return Verdict(error)

    def _compare_one(self, output: torch.Tensor, expected: Expected) -> Verdict:
        """An output earns no looser tolerance by a narrower type than any that the call or the reference names."""
        if self.tolerance is not None or not is_inexact(output):
            return compare(output, expected, self.tolerance)
        arrays = [x.dtype for x in map(as_tensor, arrays_in(self.call)) if is_inexact(x)]
        named = [x for x in (*self.call.args, *self.call.kwargs.values()) if isinstance(x, torch.dtype)]
        types = [x for x in (*arrays, *named, tensor_of(expected.values).dtype) if x.is_floating_point or x.is_complex]
        loosest = max(map(default_tolerance, types), default=0)
        if not arrays or default_tolerance(output.dtype) <= loosest:
            return compare(output, expected, None)
        verdict = compare(output, expected, loosest)
        hint = f". It is {dtype_name(output.dtype)}: if that is meant, let the reference return that type"
        return Verdict(verdict.error, verdict.fault and verdict.fault + hint)

    def _as_tensor(self, output: Any) -> torch.Tensor:
        """A Python float is no more precise than the arrays that it came from."""
        types = [x.dtype for x in map(as_tensor, arrays_in(self.call)) if x.is_floating_point()]
        narrow = type(output) is float and any(dtype != torch.float64 for dtype in types)
        return tensor_of(output).float() if narrow else tensor_of(output)

    def _trespassed(self, trial: Call) -> bool:
        written = [as_tensor(array) for array in self._written(trial)]
        return any(
            not any(overlaps(as_tensor(after), other) for other in written) and not same_values(before, after)
            for before, after in zip(arrays_in(self.call), arrays_in(trial), strict=True)
        )
