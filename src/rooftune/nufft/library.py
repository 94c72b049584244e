"""`setpts` and `execute` as `torch.library` operators, for autograd and `torch.compile`. Plain calls never come here.

An operator takes only tensors and numbers, so sorted points travel as a ticket: a number in a CPU tensor, whose
memory keeps them alive. A backward pass thus finds the points of its forward pass, and sorts nothing.
"""

import ast
import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from rooftune.core.arrays import is_traced
from rooftune.nufft.arguments import make_problem
from rooftune.nufft.placement import Placement
from rooftune.nufft.problem import frequencies

Tensor = torch.Tensor


class _Holder(np.ndarray):
    """A ticket's memory. PyTorch holds on to it for as long as the ticket or a view of it lives."""

    placement: Placement


_holders: "WeakValueDictionary[int, _Holder]" = WeakValueDictionary()
_numbers = itertools.count()


def issue(placement: Placement) -> Tensor:
    number = next(_numbers)
    holder = _holders[number] = np.array([number], np.int64).view(_Holder)
    holder.placement = placement
    with torch.inference_mode(False):
        return torch.from_numpy(holder)


def redeem(ticket: Tensor) -> Placement:
    holder = _holders.get(int(ticket.item()))
    if holder is None:
        raise RuntimeError("the points of this NUFFT are gone: a hook on saved tensors must not copy those on the CPU")
    return holder.placement


def detach(number: int) -> None:
    """Give a backward pass that still holds this ticket its own copy of the points, which are about to change."""
    if (holder := _holders.get(number)) is not None:
        holder.placement = holder.placement.snapshot()


_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe]  # a replay would skip the ticket's look-up
torch.library.define(
    "rooftune::nufft_setpts",
    "(Tensor[] points, Tensor[] targets, int type, SymInt[] modes, SymInt transforms, float eps, int sign,"
    " ScalarType dtype, str options, bool check) -> Tensor",
    tags=_TAGS,
)
torch.library.define(
    "rooftune::nufft_execute",
    "(Tensor ticket, Tensor data, Tensor[] near, Tensor[] far, SymInt[] result, int sign, bool fft_order,"
    " bool adjoint, bool real) -> Tensor",
    tags=_TAGS,
)


@torch.library.impl("rooftune::nufft_setpts", ["cpu", "cuda"])
def _setpts(
    points: Sequence[Tensor],
    targets: Sequence[Tensor],
    kind: int,
    modes: Sequence[int],
    transforms: int,
    eps: float,
    sign: int,
    dtype: torch.dtype,
    options: str,
    check: bool,
) -> Tensor:
    named = ast.literal_eval(options)
    placement = Placement(named.pop("config"))
    problem = make_problem(kind, len(modes) if kind == 3 else modes, transforms, eps, sign, dtype, named)
    placement.set_points(problem, points, targets, check)
    return issue(placement)


@torch.library.register_fake("rooftune::nufft_setpts")
def _fake_setpts(*arguments: Any) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def _execute(ticket: Tensor, data: Tensor, *rest: Any) -> Tensor:
    """`result` is the result's shape, and `sign` is that of this direction.

    `near` and `far` hold the coordinates on the input's side and on the output's, if any needs a gradient. The modes'
    side has none. With them, `data` is [set of points, transform, item].
    """
    *_, adjoint, real = rest
    placement = redeem(ticket)
    placement.lent = True
    return placement.target.execute(data, None, adjoint, real)


torch.library.impl("rooftune::nufft_execute", ["cpu", "cuda"], _execute)


@torch.library.register_fake("rooftune::nufft_execute")
def _fake_execute(ticket: Tensor, data: Tensor, near: Any, far: Any, result: Sequence[int], *rest: Any) -> Tensor:
    dtype = data.dtype.to_real() if rest[-1] else data.dtype.to_complex()
    return data.new_empty(result, dtype=dtype)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ticket, data, near, far, _, sign, fft_order, adjoint, _ = inputs
    number = int(ticket.item()) if type(ticket) is Tensor else None  # it has no value while it is traced
    ctx.hooked = number is not None and _holders[number].placement.hooked
    ctx.facts = number, data.shape, not data.is_complex(), len(near), sign, fft_order, adjoint
    ctx.save_for_backward(ticket, data if near or far else None, *near, *far)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _remember(ctx, inputs, result := _execute(*inputs))
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        return None, _backward(ctx, *gradients)[1], *[None] * 7


_apply = super(torch.autograd.Function, _Eager).apply
"""`Function.apply` without its slow search for `torch.func`, under which no call comes here."""


def execute(ticket: Tensor, data: Tensor, near: Sequence[Tensor], far: Sequence[Tensor], *rest: Any) -> Tensor:
    """The operator. It takes longer than a small transform, so eager calls with fixed points go around it."""
    if near or far or is_traced(data) or is_traced(ticket):
        return torch.ops.rooftune.nufft_execute(ticket, data, near, far, *rest)
    return (_apply if data.requires_grad and torch.is_grad_enabled() else _execute)(ticket, data, near, far, *rest)


def _times_coordinates(values: Tensor, coordinates: Sequence[Tensor], fft_order: bool) -> Tensor:
    """The values times each coordinate of their own side in turn, as that many times the transforms."""
    if coordinates:
        products = [values * x.unsqueeze(-2) for x in coordinates]
    else:
        axes = frequencies(values.shape[2:], fft_order, values.device)
        products = [values * k.view(-1, *[1] * (len(axes) - 1 - axis)) for axis, k in enumerate(axes)]
    return torch.cat(products, 1)


def _slopes(
    ticket: Tensor, source: Tensor, near: Sequence[Tensor], far: Sequence[Tensor], target: Tensor, way: tuple
) -> list[Tensor]:
    """The gradients of the `far` coordinates. `way` holds the sign, the order and the direction that lead there.

    With p and q the coordinates of the two sides, the kernel is exp(sign·i·p·q). A slope along p brings down q.
    """
    sign, fft_order, _ = way
    weighted = _times_coordinates(source, near, fft_order)
    transformed = execute(ticket, weighted, near, far, (*weighted.shape[:2], *target.shape[2:]), *way, False)
    terms = (transformed.unflatten(1, (len(far), target.shape[1])) * target.conj().unsqueeze(1)).imag.sum(2)
    return [-sign * terms[:, axis].sum_to_size(x.shape) for axis, x in enumerate(far)]


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    ticket, data, *coordinates = ctx.saved_tensors
    number, shape, real, axes, sign, fft_order, adjoint = ctx.facts
    near, far = coordinates[:axes], coordinates[axes:]
    if number is not None and number != ticket.item() and not (ctx.hooked and redeem(ticket).recomputed):
        raise RuntimeError(
            "a checkpoint ran this NUFFT again after its plan got other points; call setpts inside the checkpoint"
        )
    forth, back = (sign, fft_order, adjoint), (-sign, fft_order, not adjoint)
    for_near: Sequence[Tensor | None] = [None] * len(near)
    for_far: Sequence[Tensor | None] = [None] * len(far)
    if near and any(ctx.needs_input_grad[2]):
        for_near = _slopes(ticket, gradient, far, near, data, back)
    if far and any(ctx.needs_input_grad[3]):
        for_far = _slopes(ticket, data, near, far, gradient, forth)
    for_data = execute(ticket, gradient, far, near, shape, *back, real) if ctx.needs_input_grad[1] else None
    return None, for_data, for_near, for_far, None, None, None, None, None


torch.library.register_autograd("rooftune::nufft_execute", _backward, setup_context=_remember)
