"""The gradients of a product's operands, which are two more products.

A first derivative launches them from addresses, since making the transposed views takes longer than a small kernel.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from rooftune.core import trust
from rooftune.core.cache import PlanCache
from rooftune.core.gpu import gpu_of
from rooftune.core.views import guard, is_lazy
from rooftune.gemm.choice import bare, choose
from rooftune.gemm.problem import tf32_is_on

Tensor = torch.Tensor
Direct = Callable[[int, int, float], Tensor]
"""Takes the addresses of the result's gradient and of the other operand, and alpha."""

_directs = PlanCache(1024)


class Factors(NamedTuple):
    """An operand's gradient is `finish(x @ y)`."""

    x: Tensor
    y: Tensor
    finish: Callable[[Tensor], Tensor]
    gradient_first: bool = True
    """Whether x comes from the result's gradient and y from the other operand, or the reverse."""


def _like(operand: Tensor, gradient: Tensor, matrices: Tensor) -> Tensor:
    """A gradient summed over the axes along which an operand's `matrices` were broadcast."""
    if gradient.shape == matrices.shape and operand is matrices:
        return gradient
    return gradient.sum_to_size(matrices.shape).reshape(operand.shape)


def factors(gradient: Tensor, a: Tensor, b: Tensor, wanted: Sequence[bool]) -> list[Factors | None]:
    """Those for a and for b."""
    left, right = a, b
    if b.ndim == 1:
        gradient, right = gradient.unsqueeze(-1), b.unsqueeze(-1)
    if a.ndim == 1:
        gradient, left = gradient.unsqueeze(-2), a.unsqueeze(0)
    for_a = Factors(gradient, right.mT, lambda product: _like(a, product, left)) if wanted[0] else None
    if not wanted[1]:
        return [for_a, None]
    rows = left
    if right.ndim == 2 < gradient.ndim:  # one product sums over the batch too
        rows, gradient = left.flatten(0, -2), gradient.flatten(0, -2)
    if right.stride(-1) != 1:  # a weight that is stored transposed gets its gradient so, which spares autograd a copy
        return [for_a, Factors(gradient.mT, rows, lambda product: _like(b, product.mT, right))]
    return [for_a, Factors(rows.mT, gradient, lambda product: _like(b, product, right), gradient_first=False)]


def _direct(found: Factors, gradient: Tensor, other: Tensor, alpha: float, precision: str | None) -> Direct | None:
    """None if a factor had to be copied, or the product has to be summed."""
    x, y, finish, gradient_first = found
    sources = (gradient, other) if gradient_first else (other, gradient)
    if [x.data_ptr(), y.data_ptr()] != [source.data_ptr() for source in sources]:
        return None
    launch, product, _ = bare(*choose(x, y, None, alpha=alpha, precision=precision), None)
    like = finish(product)
    if like is not product and like._base is not product:
        return None
    shape, strides, dtype, device = like.shape, like.stride(), like.dtype, x.device

    def run(at_gradient: int, at_other: int, alpha: float) -> Tensor:
        result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        at_x, at_y = (at_gradient, at_other) if gradient_first else (at_other, at_gradient)
        launch(result.data_ptr(), at_x, at_y, 0, alpha, 0.0)
        return result

    return run


def _learn(
    gradient: Tensor, a: Tensor, b: Tensor, wanted: Sequence[bool], alpha: float, precision: str | None
) -> list[Direct | None] | None:
    if gpu_of(a.device) is None or gradient.dtype != a.dtype or any(is_lazy(x) for x in (gradient, a, b)):
        return None
    directs = [
        found and _direct(found, gradient, other, alpha, precision)
        for found, other in zip(factors(gradient, a, b, wanted), (b, a), strict=True)
    ]
    return directs if tuple(map(bool, directs)) == wanted[:2] else None


def directly(
    gradient: Tensor, a: Tensor, b: Tensor, wanted: tuple[bool, ...], alpha: float, precision: str | None
) -> tuple[Tensor | None, Tensor | None] | None:
    """The gradients of a and b, outside autograd. None if either is more than one product."""
    at, at_a, at_b = gradient.data_ptr(), a.data_ptr(), b.data_ptr()
    key = gradient.shape, b.shape, at & 15, at_a & 15, at_b & 15, wanted, alpha != 1, precision, tf32_is_on()
    for fits, a_fits, b_fits, directs in _directs.get(key, ()):  # noqa: B007
        if fits(gradient) and a_fits(a) and b_fits(b):
            break
    else:
        directs = _learn(gradient, a, b, wanted, alpha, precision)
        if not trust.is_postponed(gpu_of(a.device)):
            _directs.add(key, guard(gradient), guard(a), guard(b), directs)
    if directs is None:
        return None
    for_a, for_b = directs
    return for_a and for_a(at, at_b, alpha), for_b and for_b(at, at_a, alpha)
