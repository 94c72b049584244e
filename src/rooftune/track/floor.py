"""Holding a call to a least speed-up over its peer, for the pytest fixture."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from rooftune.core.declaration import Call
from rooftune.core.loading import UsageError
from rooftune.core.op import own_config, resolve
from rooftune.measure.benchmark import measure
from rooftune.measure.checker import runs_on_cpu
from rooftune.measure.inputs import build, private_copy
from rooftune.measure.result import Result

_SECONDS = (1, 4)
"""A floor that lies inside the first interval gets a longer run."""


class NoGpuError(RuntimeError):
    pass


def held_to_floor(
    target: Any,
    /,
    *args: Any,
    at_least: float = 1.0,
    peer: str | None = None,
    case: str | None = None,
    config: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> tuple[Result, bool, str]:
    """The result, whether it meets the floor, and one line that says so."""
    if not 0 < at_least < math.inf:
        raise ValueError(f"at_least is a speed-up above 0, such as 0.95; got {at_least!r}")
    (op, call), config = resolve(target, Call(*args, **kwargs)), own_config(target, config)
    if case is not None and (args or kwargs):
        raise TypeError("give a case or arguments, not both")
    if case is not None and case not in op.cases and op.sized is None:
        raise UsageError(f"{op.name} has no case {case!r}; its cases are {', '.join(op.cases)}")
    if peer not in (None, *op.peers):
        raise UsageError(f"{op.name} has no peer {peer!r}; its peers are {', '.join(op.peers)}")
    make = None if case is None else op.cases.get(case) or op.sized(case)  # type: ignore[misc]
    if not torch.cuda.is_available() and not runs_on_cpu(op, make or (lambda: private_copy(call))):
        raise NoGpuError(f"{op.name} needs a GPU to be timed")
    call = build(make) if make else call
    for seconds in _SECONDS:
        result = measure(op, call, case or "", config, seconds, peer and [peer], parts=False)
        if result.fault:
            return result, False, f"{result.name} is wrong: {result.fault}"
        if result.notes or result.ratio is None:  # a floor that a missing peer lifts would be no floor
            return (
                result,
                False,
                f"{result.name} cannot be held to its peer: {'; '.join(result.notes) or 'it has none'}",
            )
        if not result.ratio.low < at_least <= result.ratio.high:
            break
    assert result.ratio is not None
    met = result.ratio.high >= at_least
    against = peer or result.peers[0]
    return (
        result,
        met,
        f"{result.name}: {result.ratio} of {against}, {'with a' if met else 'below the'} floor of {at_least:g}",
    )
