"""The gradients of a product's operands, which are two more products.

A first derivative launches them from addresses, since making the transposed views takes longer than a small kernel.
"""

from collections.abc import Callable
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


Outline = tuple[torch.Size, torch.Size, bool]
"""The shapes of a and b, and whether b is stored transposed. An operand is kept only for the other's gradient."""


def _like(shape: torch.Size, gradient: Tensor, matrices: tuple[int, ...]) -> Tensor:
    """A gradient summed over the axes along which an operand's `matrices` were broadcast."""
    return gradient if gradient.shape == shape else gradient.sum_to_size(matrices).reshape(shape)


def factors(gradient: Tensor, a: Tensor | None, b: Tensor | None, outline: Outline) -> list[Factors | None]:
    """Those for a, if b is given, and those for b, if a is."""
    a_shape, b_shape, transposed = outline
    left: tuple[int, ...] = a_shape
    right: tuple[int, ...] = b_shape
    if len(b_shape) == 1:
        gradient, right, b = gradient.unsqueeze(-1), (*b_shape, 1), b if b is None else b.unsqueeze(-1)
    if len(a_shape) == 1:
        gradient, left, a = gradient.unsqueeze(-2), (1, *a_shape), a if a is None else a.unsqueeze(0)
    for_a = None if b is None else Factors(gradient, b.mT, lambda product: _like(a_shape, product, left))
    if a is None:
        return [for_a, None]
    if len(right) == 2 < gradient.ndim:  # one product sums over the batch too
        a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
    if transposed and len(b_shape) > 1:  # a weight gets its gradient in its own layout, which spares autograd a copy
        return [for_a, Factors(gradient.mT, a, lambda product: _like(b_shape, product.mT, right))]
    return [for_a, Factors(a.mT, gradient, lambda product: _like(b_shape, product, right), gradient_first=False)]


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
    gradient: Tensor, a: Tensor | None, b: Tensor | None, outline: Outline, alpha: float, precision: str | None
) -> list[Direct | None] | None:
    given = [x for x in (gradient, a, b) if x is not None]
    if gpu_of(gradient.device) is None or any(x.dtype != gradient.dtype or is_lazy(x) for x in given):
        return None
    directs = [
        _direct(found, gradient, other, alpha, precision) if found and other is not None else None
        for found, other in zip(factors(gradient, a, b, outline), (b, a), strict=True)
    ]
    return directs if sum(map(bool, directs)) == len(given) - 1 else None


def directly(
    gradient: Tensor, a: Tensor | None, b: Tensor | None, outline: Outline, alpha: float, precision: str | None
) -> tuple[Tensor | None, Tensor | None] | None:
    """The gradients that `factors` describes, outside autograd. None if either is more than one product."""
    at, at_a, at_b = gradient.data_ptr(), 0 if a is None else a.data_ptr(), 0 if b is None else b.data_ptr()
    key = outline, at & 15, at_a & 15, at_b & 15, alpha != 1, precision, tf32_is_on()
    for fits, a_fits, b_fits, directs in _directs.get(key, ()):  # noqa: B007
        if a_fits(a) and b_fits(b) and fits(gradient):
            break
    else:
        directs = _learn(gradient, a, b, outline, alpha, precision)
        if not trust.is_postponed(gpu_of(gradient.device)):
            _directs.add(key, guard(gradient), guard(a), guard(b), directs)
    if directs is None:
        return None
    for_a, for_b = directs
    return for_a and for_a(at, at_b, alpha), for_b and for_b(at, at_a, alpha)
