"""cuFINUFFT's `Plan`, and what whole applications need beyond it."""

import functools
import itertools
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import numpy as np
import torch

from rooftune.core.arrays import (
    as_kind,
    as_tensor,
    callers_stream,
    dtype_name,
    hold_jaxs,
    in_dynamo,
    kind_of,
    needs_copy,
    outside_graph,
    refuse_gradients,
    refuse_tangents,
    refuse_transforms,
    stream_of,
    through_torch,
)
from rooftune.core.declaration import Call
from rooftune.core.op import Op, registry
from rooftune.core.space import Config
from rooftune.nufft import library, shapes
from rooftune.nufft.arguments import checked_coordinates, make_problem, options_text
from rooftune.nufft.density import density_weights
from rooftune.nufft.placement import Placement
from rooftune.nufft.toeplitz import Normal

Tensor = torch.Tensor

_NOTHING = nullcontext()
_is_compiling = torch.compiler.is_compiling


def _stream_handle(stream: Any) -> int:
    """From a number, a ctypes pointer, or a stream of PyTorch, CuPy, PyCUDA or Numba. 0 means none was given."""
    if stream is None or isinstance(stream, int):
        return stream or 0
    for name in ("cuda_stream", "ptr", "handle", "value"):
        stream = getattr(stream, name, stream)
    return int(stream or 1)  # CUDA's other handle for the default stream


def _on_stream(handle: int, device: torch.device) -> AbstractContextManager:
    return torch.cuda.stream(stream_of(handle, device)) if handle and device.type == "cuda" else _NOTHING


def _refuse_other_derivatives(*tensors: Tensor) -> None:
    """The kernels would read past a tangent or a wrapper, and lose it."""
    refuse_transforms("rooftune.nufft")
    refuse_tangents("rooftune.nufft", tensors)


class Plan:
    """A non-uniform FFT that is planned once, given points by `setpts`, and run by `execute`.

        type 1   f[k] = Σ_j c[j] exp(±i k·x[j])       from points to modes
        type 2   c[j] = Σ_k f[k] exp(±i k·x[j])       from modes to points
        type 3   f[k] = Σ_j c[j] exp(±i s[k]·x[j])    from points to targets

    Modes run from -(N // 2) to (N - 1) // 2 along each axis, and `x` pairs with the first. For type 3, `n_modes`
    is the dimension. `isign` defaults to -1 for type 2, else +1. `config` overrides the choice of method, and
    `deterministic=True` gives the same bits on every run. The other options are cuFINUFFT's: see docs/nufft.md.
    """

    _one_call = False
    """A one-call function's plan. It may be made during graph capture, as the graph's pool can own all its memory."""

    _own: Placement | None = None
    _own_ticket: Tensor | None = None
    _compiled_ticket: Tensor | None = None
    """Leads to the points in place of `_own`, if the last `setpts` was compiled."""
    _tracked: tuple[list[Tensor], list[Tensor]] | None = None
    """Copies of the points and the targets, if any needs a gradient."""
    _counts: tuple[int, int, int] | None = None
    """The sets of points (0 for a single one), and the points and targets in each."""
    _kind: str | None = "torch"

    def __init__(
        self,
        nufft_type: int,
        n_modes: Any,
        n_trans: int = 1,
        eps: float = 1e-6,
        isign: int | None = None,
        dtype: Any = "complex64",
        *,
        config: Mapping[str, Any] | None = None,
        gpu_device_id: int | None = None,
        gpu_stream: Any = None,
        **options: Any,
    ) -> None:
        checked = not (self._one_call or _is_compiling())
        if checked and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a Plan cannot be made during CUDA graph capture: make it first, and capture execute")
        self._problem = make_problem(nufft_type, n_modes, n_trans, eps, isign, dtype, options)
        self._eps, self.wanted_config, self._device_id = float(eps), config, gpu_device_id
        self._stream, self._stream_owner = _stream_handle(gpu_stream), gpu_stream

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan cannot be copied or pickled; make another, and give it the same points")

    @property
    def type(self) -> int:
        return self._problem.type

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(dtype_name(self._problem.dtype))

    @property
    def dim(self) -> int:
        return self._problem.dim

    @property
    def n_modes(self) -> tuple[int, ...]:
        return self._problem.modes

    @property
    def n_trans(self) -> int:
        return self._problem.transforms

    @property
    def config(self) -> Config | None:
        """The config that `setpts` resolved. None before that, and on the CPU."""
        return self._placement().items[0].config if self._counts else None

    def _placement(self) -> Placement:
        if self._compiled_ticket is None and self._own is not None and self._counts:
            return self._own
        return library.redeem(self._ticket())

    def _ticket(self) -> Tensor:
        if self._counts is None:
            raise RuntimeError("the plan has no points yet, or its last setpts was cut short: call setpts first")
        ticket = self._own_ticket if self._compiled_ticket is None else self._compiled_ticket
        return library.issue(self._placement()) if ticket is None else ticket

    def setpts(
        self, x: Any, y: Any = None, z: Any = None, s: Any = None, t: Any = None, u: Any = None, *, check: bool = True
    ) -> None:
        """Give the plan its points and, for type 3, its targets. Later changes to the arrays do not affect it.

        Coordinates of shape (sets, points) give each item of a batch its own. `check` waits for the GPU to refuse a
        coordinate that is NaN, infinite or too far to fold. Without it, the output has NaN.
        """
        kind = kind_of(x)
        if kind == "torch" and not self._stream:
            self._set_points((x, y, z), (s, t, u), check)
            hold_jaxs((y, z, s, t, u), x)
        elif not isinstance(x, Tensor) and in_dynamo():
            return outside_graph(self.setpts, x, y, z, s, t, u, check=check)
        else:
            with callers_stream([x]), _on_stream(self._stream, (first := as_tensor(x, "x")).device):
                self._refuse_copies(x, y, z, s, t, u)
                self._set_points((x if kind == "jax" else first, y, z), (s, t, u), check)
                hold_jaxs((x, y, z, s, t, u), first)
        self._kind = kind

    def _refuse_copies(self, *arrays: Any) -> None:
        """CuPy would make them on its own stream, with no moment for the caller to order that after `gpu_stream`."""
        if self._stream and any(kind_of(x) == "cupy" and needs_copy(x, "cupy") for x in arrays):
            raise ValueError("with gpu_stream, CuPy arrays cannot have negative or misaligned strides; pass a copy")

    def _set_points(self, given_points: tuple, given_targets: tuple, check: bool) -> None:
        problem = self._problem
        points, targets, counts = checked_coordinates(problem, given_points, given_targets)
        if self._device_id is not None and points[0].is_cuda and points[0].device.index != self._device_id:
            raise ValueError(f"gpu_device_id is {self._device_id}, and x is on {points[0].device}")
        _refuse_other_derivatives(*points, *targets)
        tracked = None
        if any(x.requires_grad for x in points + targets):
            if problem.spread_only:
                refuse_gradients("gpu_spreadinterponly, as a function of the points,", *points)
            if torch.is_grad_enabled():
                tracked = [x.clone() for x in points], [x.clone() for x in targets]
            points, targets = [x.detach() for x in points], [x.detach() for x in targets]
        if _is_compiling():
            facts = problem.type, problem.modes, problem.transforms, self._eps, problem.sign, problem.dtype
            options = options_text(problem, self.wanted_config)
            self._compiled_ticket = torch.ops.rooftune.nufft_setpts(points, targets, *facts, options, check)
        else:
            self._place(points, targets, check)
        self._tracked, self._counts = tracked, counts

    def _place(self, points: list[Tensor], targets: list[Tensor], check: bool) -> None:
        if self._own is None:
            self._own = Placement(self.wanted_config)
            self._own_ticket = None if self._one_call else library.issue(self._own)
        elif self._own.lent and self._own_ticket is not None:
            number, self._own_ticket, self._own.lent = int(self._own_ticket), library.issue(self._own), False
            library.detach(number)
        try:
            self._own.set_points(self._problem, points, targets, check)
        finally:
            self._counts = None if self._own.spoilt else self._counts
        self._compiled_ticket = None

    def execute(self, data: Any, out: Any = None, *, real: bool = False) -> Any:
        """Transform `data`, whose leading axes are a batch of any size. Never waits for the GPU.

        The data may be real. `real=True` gives the result's real part.
        """
        return self._run(data, out, False, real)

    def execute_adjoint(self, data: Any, out: Any = None, *, real: bool = False) -> Any:
        """The conjugate transpose of `execute`, on the same sorted points: for type 1, a type 2 of the other sign."""
        return self._run(data, out, True, real)

    def _run(self, data: Any, out: Any = None, adjoint: bool = False, real: bool = False) -> Any:
        if not (isinstance(data, Tensor) and (out is None or isinstance(out, Tensor))):
            if in_dynamo():
                return outside_graph(self._run, data, out, adjoint, real)
            refuse_gradients("a NUFFT of data that is not a PyTorch tensor", *itertools.chain(*self._tracked or ()))
            self._refuse_copies(data, out)
            run = functools.partial(self._run, adjoint=adjoint, real=real)
            with _on_stream(self._stream, self._device()) if self._stream and kind_of(data) == "jax" else _NOTHING:
                return through_torch(run, {"data": data, "out": out})
        if not self._stream:
            return self._apply(data, out, adjoint, real)
        with _on_stream(self._stream, data.device):
            return self._apply(data, out, adjoint, real)

    def _apply(self, data: Tensor, out: Tensor | None, adjoint: bool, real: bool) -> Tensor:
        _refuse_other_derivatives(data)
        wanted = data.requires_grad or self._tracked is not None or (out is not None and out.requires_grad)
        if wanted and torch.is_grad_enabled():
            if out is not None:
                raise RuntimeError("a NUFFT with out= is not differentiable: leave out= out, or use torch.no_grad()")
        elif not _is_compiling():
            return self._placement().target.execute(data, out, adjoint, real)
        return self._as_operator(data, out, adjoint, real)

    def _as_operator(self, data: Tensor, out: Tensor | None, adjoint: bool, real: bool) -> Tensor:
        ticket = self._ticket()
        assert self._counts is not None
        sets, points, targets = self._counts
        problem, (near, far) = self._problem, self._tracked or ([], [])
        item, result = problem.shapes(adjoint, points, targets)
        if problem.reverses(adjoint):
            near, far = far, near
        shapes.result_type(problem, data, out, real)
        batch, shape = shapes.batch_and_shape(problem, item, result, sets, data, out)
        leading = (sets or 1, math.prod(batch)) if self._tracked else shape[: -len(result)]
        if data.shape != (*leading, *item):  # autograd takes as long over a view as over a small transform
            data = data.reshape(*leading, *item)
        way = -problem.sign if adjoint else problem.sign, problem.fft_order, adjoint
        found = library.execute(ticket, data, near, far, (*leading, *result), *way, real)
        found = found.view(shape) if self._tracked else found
        return found if out is None else out.copy_(found)

    def _sibling(self, modes: tuple[int, ...], eps: float, isign: int, dtype: torch.dtype, **options: Any) -> "Plan":
        """A type 1 plan that runs as this one does."""
        return Plan(1, modes, 1, eps, isign, dtype, deterministic=self._problem.deterministic, **options)

    def _coordinates(self, what: str) -> Tensor:
        """[axis, point] or [axis, set, point], in float64."""
        if self.type == 3 or self._problem.spread_only:
            raise ValueError(f"{what} is for plans of type 1 or 2, without gpu_spreadinterponly")
        return torch.stack(self._tracked[0]).double() if self._tracked else self._placement().target.coordinates()

    def _device(self) -> torch.device:
        return self._placement().items[0].device

    def normal(self, weights: Any = None) -> Normal:
        """The operator Aᴴ W A on the modes, by FFTs alone, where A goes from the modes to the present points.

        `weights` holds a real number for each point, and defaults to ones.
        """
        with callers_stream([weights]), _on_stream(self._stream, self._device()):
            normal = Normal(
                self._problem,
                self._coordinates("normal"),
                weights if weights is None else as_tensor(weights, "weights"),
                self._sibling,
                functools.partial(_on_stream, self._stream),
            )
            hold_jaxs([weights], normal.spectrum)
            return normal

    def density_weights(self, iterations: int = 30) -> Any:
        """For each point, its share of the periodic box [-π, π)^dim, so that Aᴴ W A is near the identity.

        They sum to the share of the box that the points cover.
        """
        with _on_stream(self._stream, self._device()), torch.no_grad():
            weights = density_weights(self._problem, self._coordinates("density_weights"), iterations, self._sibling)
            return as_kind(weights, self._kind)

    def take_tuned_config(self) -> None:
        """`rooftune.tune(plan, data)` calls this when it is done."""
        for item in self._placement().items:
            item.take_tuned_config()

    def as_op_call(self, data: Any, out: Any = None, *, real: bool = False) -> tuple[Op, Call]:
        """What `rooftune.tune(plan, data)` and `rooftune.bench(plan, data)` work on.

        That is a complex transform into new memory, which has the config of any other. Of several sets, the first.
        """
        first, values = self._placement().items[0], as_tensor(data, "data").detach()
        assert first.given is not None and self._counts is not None
        shapes.result_type(self._problem, values, None, real)
        values, problem = (values[0] if self._counts[0] else values).to(self._problem.dtype), first.given.problem
        if values.numel() != problem.transforms * math.prod(problem.input_shape):
            raise TypeError(
                f"a plan is tuned and timed on n_trans={problem.transforms} transforms; data has another number"
            )
        return registry["nufft"], Call(first.given, values)
