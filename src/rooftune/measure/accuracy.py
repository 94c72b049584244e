"""Is a result right? Each trial runs on private copies, into poisoned outputs, against the reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, is_array
from rooftune.core.declaration import Call, Expected
from rooftune.core.loading import UsageError
from rooftune.core.op import Op
from rooftune.core.views import overlaps
from rooftune.measure.contender import Contender
from rooftune.measure.inputs import (
    Fences,
    arrays_in,
    poison,
    poisoned_allocations,
    private_copy,
    refuse_hidden_arrays,
    widened,
)

OUTLIER = 16
"""One element may be off by this many tolerances of its own size plus the typical element's."""

DEFAULT_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}

_CHUNK = 1 << 25


@dataclass(frozen=True)
class Verdict:
    error: float
    """The l2 norm of the difference from the reference, over the reference's."""
    fault: str | None = None
    """What is wrong, if anything is."""


def _tensor(value: Any) -> torch.Tensor:
    return as_tensor(value if is_array(value) else np.array(value)).detach()


def compare(result: torch.Tensor, expected: Expected, tolerance: float | None) -> Verdict:
    """Judge one output: NaN and Inf in the reference's places, the whole within tolerance, and no outlier."""
    wanted = _tensor(expected.values).to(result.device)
    if expected.index is not None:
        result = result.reshape(*wanted.shape[:-1], -1)[..., _tensor(expected.index).to(result.device)]
    if result.shape != wanted.shape and not result.numel() == wanted.numel() == 1:
        return Verdict(math.inf, f"has shape {tuple(result.shape)}, and the reference {tuple(wanted.shape)}")
    if not (result.is_floating_point() or result.is_complex()):
        wrong = int((result != wanted).sum())
        return Verdict(wrong / max(1, result.numel()), f"has {wrong} wrong elements" if wrong else None)
    facts = torch.finfo(result.dtype)
    if tolerance is None:
        tolerance = DEFAULT_TOLERANCES.get(result.real.dtype, 2 * facts.eps)
    if result.element_size() == 1:  # float8 has little arithmetic of its own
        result = result.float()
    if result.numel() == 0:
        return Verdict(0)

    wide = torch.complex128 if result.is_complex() or wanted.is_complex() else torch.float64
    pairs = list(zip(result.reshape(-1).split(_CHUNK), wanted.reshape(-1).split(_CHUNK), strict=True))
    norm = math.hypot(*(float(torch.linalg.vector_norm(y.to(wide).nan_to_num(0, 0, 0))) for _, y in pairs))
    norm = max(norm, expected.norm, facts.tiny * math.sqrt(result.numel()))
    typical = norm / math.sqrt(result.numel())
    difference, unfinished, outliers = 0.0, 0, 0
    for x, y in pairs:
        rounded = y.to(x.dtype) if x.is_complex() == y.is_complex() else y
        agreed = ~x.isfinite() & ((x == rounded) | (x.isnan() & y.isnan()))
        gap = (x.to(wide) - y.to(wide)).abs().masked_fill_(agreed, 0)
        unfinished += int((~gap.isfinite()).sum())
        outliers += int((gap > OUTLIER * tolerance * (y.abs() + typical)).sum())
        difference = math.hypot(difference, float(torch.linalg.vector_norm(gap)))
    if unfinished:
        return Verdict(math.inf, f"has {unfinished} of {result.numel()} elements unwritten, or NaN or Inf in error")
    error = difference / norm
    if error > tolerance:
        return Verdict(error, f"is off by {error:.2g}, and the tolerance is {tolerance:.2g}")
    return Verdict(error, f"has {outliers} elements far from the reference" if outliers else None)


def _leaves(value: Any) -> list[Any]:
    """A nest's values, a dict's in the order of its keys."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, tuple | list) else [value]


def _same_bits(x: Any, y: Any) -> bool:
    x, y = _tensor(x), _tensor(y)
    return torch.equal(x, y) or bool(((x == y) | (x.isnan() & y.isnan())).all())


class Judge:
    """Holds one call's reference result, and judges contenders against it. The call itself is never changed."""

    def __init__(self, op: Op, call: Call) -> None:
        self.op, self.call = op, call
        if not op.folder:
            refuse_hidden_arrays(call)
        self.dtypes: list[torch.dtype] | None = None
        """Those of the first config's outputs. A config must not buy speed, and tolerance, with a narrower type."""
        self.tolerance = op.describe(call).to(op.tolerance) if callable(op.tolerance) else op.tolerance
        self.expected = self._reference(())
        # An argument is a pure output, and can be poisoned, if the reference gives the same when it is.
        self.pure_outputs = [
            place
            for place in range(len(self._written(call)))
            if all(
                _same_bits(x.values, y.values) for x, y in zip(self._reference((place,)), self.expected, strict=True)
            )
            and self._stands_alone(place)
        ]

    def _written(self, call: Call) -> list[Any]:
        given = self.op.signature.bind_partial(*call.args, **call.kwargs).arguments
        return arrays_in([given.get(name) for name in self.op.mutates])

    def _stands_alone(self, place: int) -> bool:
        target = as_tensor(self._written(self.call)[place])
        return sum(overlaps(target, as_tensor(array)) for array in arrays_in(self.call)) <= 1

    def _outputs(self, returned: Any, call: Call) -> list[Any]:
        """What a function returned, then the arguments that it wrote to."""
        written = self._written(call)
        results = [x for x in _leaves(returned) if is_array(x) or isinstance(x, Expected | Number)]
        return [x for x in results if not any(x is other for other in written)] + written

    def _reference(self, poisoned: tuple[int, ...]) -> list[Expected]:
        written = self._written(self.call)
        untouched = [x for x in arrays_in(self.call) if self.op.folder and not any(x is other for other in written)]
        wide = widened(self.call, untouched)
        for place in poisoned:
            poison(self._written(wide)[place])
        before = [_tensor(array).clone() for array in self._written(wide)]
        try:
            outputs = self._outputs(wide.to(self.op.reference), wide)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UsageError(
                f"the reference of {self.op.name}, given float64 arrays, raised {type(error).__name__}: {error}"
            ) from error
        if len(outputs) > len(before) > 0 and all(map(_same_bits, before, self._written(wide))):
            outputs = outputs[: -len(before)]  # it returned the new values in place of writing them
        if not outputs:
            raise TypeError(f"the reference of {self.op.name} returned no array, and mutates= names none")
        return [x if isinstance(x, Expected) else Expected(x) for x in outputs]

    def __call__(self, contender: Contender) -> Verdict:
        fences = Fences()
        trial = private_copy(self.call, fences)
        written = self._written(trial)
        for place in self.pure_outputs:
            poison(written[place])
        try:
            with poisoned_allocations(fences):
                outputs = self._outputs(contender.once(trial), trial)
        except RuntimeError as cause:
            if "0 active drivers" not in str(cause):
                raise
            raise UsageError(f"{self.op.name} needs a GPU, and there is none; `rooftune check` does not") from cause
        if self._trespassed(trial):
            return Verdict(math.inf, "it changed an argument that mutates= does not name")
        if contender.is_peer and len(outputs) == len(self.expected) + len(written):
            outputs = outputs[: len(self.expected)]  # a peer may return the new values, as a reference may
        if len(outputs) != len(self.expected):
            hint = "; name the arguments that it writes to in mutates=" if not outputs else ""
            return Verdict(math.inf, f"it gave {len(outputs)} outputs, and the reference {len(self.expected)}{hint}")
        outputs = [self._as_tensor(x) for x in outputs]
        if not contender.is_peer:
            self.dtypes = self.dtypes or [x.dtype for x in outputs]
            if self.dtypes != [x.dtype for x in outputs]:
                return Verdict(math.inf, f"it gave {[x.dtype for x in outputs]}, and the first config {self.dtypes}")
        verdicts = [compare(x, y, self.tolerance) for x, y in zip(outputs, self.expected, strict=True)]
        error = max(verdict.error for verdict in verdicts)
        for number, verdict in enumerate(verdicts, 1):
            if verdict.fault:
                return Verdict(error, f"{'the output' if len(verdicts) == 1 else f'output {number}'} {verdict.fault}")
        return Verdict(error, None if fences.intact() else "it wrote outside an array")

    def _as_tensor(self, output: Any) -> torch.Tensor:
        """A Python float is no more precise than the arrays that it came from."""
        types = [x.dtype for x in map(as_tensor, arrays_in(self.call)) if x.is_floating_point()]
        narrow = type(output) is float and any(dtype != torch.float64 for dtype in types)
        return _tensor(output).float() if narrow else _tensor(output)

    def _trespassed(self, trial: Call) -> bool:
        written = [as_tensor(array) for array in self._written(trial)]
        return any(
            not any(overlaps(as_tensor(after), other) for other in written) and not _same_bits(before, after)
            for before, after in zip(arrays_in(self.call), arrays_in(trial), strict=True)
        )
