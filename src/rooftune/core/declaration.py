"""The parts that an op's declaration is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True, init=False)
class Call:
    """The arguments of one call. A case returns a tuple, or a `Call` if it has keyword arguments."""

    args: tuple
    kwargs: dict[str, Any]

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "kwargs", kwargs)

    def to(self, function: Callable[..., Any], /, **more: Any) -> Any:
        """Make this call to `function`."""
        return function(*self.args, **self.kwargs, **more)


@dataclass(frozen=True)
class Cost:
    """The least work that a problem takes."""

    bytes: float = 0
    flops: float = 0
    dtype: torch.dtype = torch.float32
    """The precision whose matrix rate is the roof for `flops`."""
    slowdown: float = 1
    """How many operations of that precision each one takes."""


@dataclass(frozen=True)
class Expected:
    """A reference result that says more than an array can."""

    values: Any
    index: Any = None
    """For a sample: the positions of `values`' last axis in the flattened last axes of the output."""
    norm: float = 0
    """Errors are relative to the larger of this and the norm of `values`: for sums that may cancel."""


@dataclass(frozen=True)
class Part:
    """One stage of a prepared call, to be timed by itself."""

    run: Callable[[], Any]
    items: int = 0
    """How many things it handles, if its rate is of interest."""


@dataclass(frozen=True)
class Peer:
    """Another way to the same result, for when a plain function does not say enough."""

    run: Callable[..., Any]
    needs: str | None = None
    """A module without which this peer is named and skipped."""
    optional: bool = False
    """Whether it is timed only on request, as it is slow to set up."""
    prepare: Callable[..., Any] | None = None
    """Takes the arguments and one of `settings` as `config=`. `run` gets its result as `prepared=`."""
    settings: Sequence[Mapping[str, Any]] = field(default=({},))
    """The fastest of these at comparable error is timed."""
    parts: Callable[..., Mapping[str, Part]] | None = None
    """Takes the arguments and `prepared=`. A part is timed beside the op's part of the same name."""
