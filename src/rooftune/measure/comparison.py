"""Is one output right? It is compared with the reference's, element by element and as a whole."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, is_array
from rooftune.core.declaration import Expected

OUTLIER = 16
"""One element may be off by this many tolerances of its own size plus the typical element's."""

_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}

_CHUNK = 1 << 25


@dataclass(frozen=True)
class Verdict:
    error: float
    """The l2 norm of the difference from the reference, over the reference's."""
    fault: str | None = None
    """What is wrong, if anything is."""


def tensor_of(value: Any) -> torch.Tensor:
    return as_tensor(value if is_array(value) else np.array(value)).detach()


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def default_tolerance(dtype: torch.dtype) -> float:
    """float8 is for storage only, so it gets one rounding."""
    return _TOLERANCES.get(dtype.to_real(), torch.finfo(dtype).eps / 2)


def same_values(x: Any, y: Any) -> bool:
    x, y = tensor_of(x), tensor_of(y)
    return torch.equal(x, y) or bool(((x == y) | (x.isnan() & y.isnan())).all())


def _exactly(result: torch.Tensor, wanted: torch.Tensor, hint: str) -> Verdict:
    wide = torch.promote_types(wanted.dtype, torch.float64) if is_inexact(wanted) else torch.int64
    wrong = int((result.to(wide) != wanted.to(wide)).sum())
    return Verdict(wrong / max(1, result.numel()), f"has {wrong} wrong elements{hint}" if wrong else None)


def compare(result: torch.Tensor, expected: Expected, tolerance: float | None) -> Verdict:
    """Judge one output: NaN and Inf in the reference's places, the whole within tolerance, and no outlier."""
    wanted = tensor_of(expected.values).to(result.device)
    if expected.index is not None:
        result = result.reshape(*wanted.shape[:-1], -1)[..., tensor_of(expected.index).to(result.device)]
    if result.shape != wanted.shape and not result.numel() == wanted.numel() == 1:
        return Verdict(math.inf, f"has shape {tuple(result.shape)}, and the reference {tuple(wanted.shape)}")
    if not is_inexact(result):
        if tolerance is None or not is_inexact(wanted):
            hint = "; tolerance= holds for integers only where the reference gives floats" * (tolerance is not None)
            return _exactly(result, wanted, hint)
        result = result.double()
    facts = torch.finfo(result.dtype)
    if tolerance is None:
        tolerance = default_tolerance(result.dtype)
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
        outliers += int((gap > OUTLIER * tolerance * (y.to(wide).abs() + typical)).sum())
        difference = math.hypot(difference, float(torch.linalg.vector_norm(gap)))
    if unfinished:
        return Verdict(math.inf, f"has {unfinished} of {result.numel()} elements unwritten, or NaN or Inf in error")
    error = difference / norm
    if error > tolerance:
        return Verdict(error, f"is off by {error:.2g}, and the tolerance is {tolerance:.2g}")
    return Verdict(error, f"has {outliers} elements far from the reference" if outliers else None)
