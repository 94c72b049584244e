"""Direct sums in float64, for all outputs of a small problem and a random sample of a large one's."""

import functools
import math

import torch

from rooftune.core.declaration import Expected
from rooftune.nufft.problem import PointSet, frequencies

Tensor = torch.Tensor

_CHUNK = 1 << 24


def _waves(rates: Tensor, x: Tensor, sign: int) -> Tensor:
    """exp(sign·i·rate·x) as [rate, point]. Both factors are split, so that the large part of the phase is exact."""
    rates, x = sign * rates.double(), x.double()
    coarse_rates, coarse = rates.float().double(), x.float().double()
    waves = torch.polar(x.new_ones(()), torch.outer(coarse_rates, coarse))
    if torch.equal(coarse, x) and torch.equal(coarse_rates, rates):
        return waves
    return waves * torch.polar(
        x.new_ones(()), torch.outer(rates, x - coarse) + torch.outer(rates - coarse_rates, coarse)
    )


def _sample(size: int, count: int | None, device: torch.device) -> Tensor:
    """One index from each of `count` equal stretches, since the error varies along an axis."""
    if count is None or size <= count:
        return torch.arange(size, device=device)
    jitter = torch.rand(count, generator=torch.Generator().manual_seed(size), dtype=torch.float64, device="cpu")
    return ((torch.arange(count, device="cpu") + jitter) * (size / count)).long().to(device)


def _type1(given: PointSet, data: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
    problem, device = given.problem, data.device
    picks = [_sample(size, (256, 48, 16)[problem.dim - 1] if sampled else None, device) for size in problem.modes]
    rates = [k[pick] for k, pick in zip(frequencies(problem.modes, problem.fft_order, device), picks, strict=True)]
    index = picks[0]
    for size, pick in zip(problem.modes[1:], picks[1:], strict=True):
        index = (index[:, None] * size + pick).flatten()
    total = data.new_zeros(len(data), len(index))
    step = max(1, _CHUNK // max(1, len(data) * math.prod(map(len, rates[:-1])), len(rates[-1])))
    for start in range(0, problem.points, step):
        *outer, last = (
            _waves(k, x[start : start + step], problem.sign) for k, x in zip(rates, given.points, strict=True)
        )
        terms = data[:, start : start + step]
        for waves in outer:
            terms = terms[..., None, :] * waves
        total += (terms @ last.T).flatten(1)
    return total, index


def _type2(given: PointSet, data: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
    problem, device = given.problem, data.device
    index, rates = (
        _sample(problem.points, 512 if sampled else None, device),
        frequencies(problem.modes, problem.fft_order, device),
    )
    step = max(1, _CHUNK // max(1, len(data) * math.prod(problem.modes[:-1]), problem.modes[-1]))
    columns = []
    for pick in index.split(step):
        *outer, last = (_waves(k, x[pick], problem.sign) for k, x in zip(rates, given.points, strict=True))
        terms = data @ last
        for waves in reversed(outer):
            terms = (terms * waves).sum(-2)
        columns.append(terms)
    return torch.cat(columns, -1), index


def _type3(given: PointSet, data: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
    problem = given.problem
    index = _sample(problem.targets, 256 if sampled else None, data.device)
    total, step = data.new_zeros(len(data), len(index)), max(1, _CHUNK // max(1, len(index)))
    for start in range(0, problem.points, step):
        axes = zip(given.targets, given.points, strict=True)
        waves = functools.reduce(torch.mul, (_waves(s[index], x[start : start + step], problem.sign) for s, x in axes))
        total += data[:, start : start + step] @ waves.T
    return total, index


def direct_sum(given: PointSet, data: Tensor, sampled: bool = False) -> tuple[Tensor, Tensor]:
    """The values [transform, output], and which of the flattened outputs they are."""
    problem = given.problem
    data = data.to(torch.complex128).reshape(problem.transforms, *problem.input_shape)
    return (_type1, _type2, _type3)[problem.type - 1](given, data, sampled)


def expected(given: PointSet, data: Tensor) -> Expected:
    """A sample may miss the few large outputs of a smooth result, so the data's norm counts too."""
    if given.problem.spread_only:
        raise ValueError("gpu_spreadinterponly shows the window itself, so it has no reference to check against")
    values, index = direct_sum(given, data, sampled=True)
    return Expected(values, index, norm=math.sqrt(len(index)) * float(torch.linalg.vector_norm(data)))
