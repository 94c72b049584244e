"""Benchmark cases for the NUFFT."""

import functools
import math
import random
import re
from collections.abc import Callable

import torch

from rooftune.core.sizes import DTYPES, parse_count, parse_size
from rooftune.nufft.arguments import make_point_set, make_problem
from rooftune.nufft.problem import PointSet, eps_floor

_PROBLEMS = {
    "3d-loose": "128x128x128:m=2^24:eps=1e-3",
    "3d": "128x128x128:m=2^24:eps=1e-5",
    "3d-sparse": "128x128x128:m=2^21:eps=1e-5",
    "3d-double": "128x128x128:m=2^24:c128:eps=1e-6",
    "3d-double-sparse": "128x128x128:m=2^21:c128:eps=1e-6",
    "3d-tight": "128x128x128:m=2^24:c128:eps=1e-9",
    "plasma": "64x64x64:m=2621440:c128:eps=1e-4",
    "2d": "2048x2048:m=2^24:eps=1e-5",
    "2d-double": "2048x2048:m=2^24:c128:eps=1e-9",
    "plasma-small": "32x32x32:m=655360:c128:eps=1e-7",
    "mri-2d": "256x256:m=655360:n=32:radial:eps=1e-3",
    "mri-3d": "256x256x176:m=6815744:n=8:radial:eps=1e-3",
    "cluster": "128x128x128:m=2^24:cluster:eps=1e-5",
    "periodogram": "1e6:m=1e7:c128:eps=1e-9",
    "1d": "1e4:m=1e7:eps=1e-4",
    "small": "64x64:m=10240:eps=1e-5",
}
BENCHMARKS = {f"type{kind}/{name}": f"{size}:type{kind}" for kind in (1, 2) for name, size in _PROBLEMS.items()} | {
    "type3/1d": "1e6:m=2^22:c128:eps=1e-9:type3",
    "type3/2d": "1024x1024:m=2^22:eps=1e-5:type3",
    "type3/3d": "64x64x64:m=2^22:eps=1e-5:type3",
}
BENCHMARKS |= {
    f"deterministic/{name}": f"{_PROBLEMS[name]}:deterministic" for name in ("3d", "plasma", "2d", "mri-2d", "cluster")
}
CHECKS = (
    "50:m=300:c128:eps=1e-11:type1",
    "20x31:m=300:n=2:type2",
    "8x9x10:m=100:eps=1e-2:type1",
    "9x8:m=200:eps=1e-4:type3",
    "40:m=200:n=2:eps=1e-4:deterministic",
)

SPOKE = 512


def points(kind: str, dim: int, count: int, real: torch.dtype) -> list[torch.Tensor]:
    """uniform, cluster (normal, σ = 0.02) or radial (spokes of 512 through the centre, in random directions)."""
    if kind == "radial":
        directions = torch.nn.functional.normalize(torch.randn(dim, -(-count // SPOKE), 1, dtype=real), dim=0)
        along = (torch.arange(SPOKE, dtype=real) / SPOKE - 0.5) * 2 * math.pi
        return [(direction * along).flatten()[:count] for direction in directions]
    if kind == "cluster":
        return [0.02 * torch.randn(count, dtype=real) for _ in range(dim)]
    return [(2 * torch.rand(count, dtype=real) - 1) * math.pi for _ in range(dim)]


def _build(
    kind: int,
    modes: list[int],
    count: int,
    transforms: int,
    eps: float,
    dtype: torch.dtype,
    distribution: str,
    deterministic: bool,
) -> tuple[PointSet, torch.Tensor]:
    dim, real = len(modes), dtype.to_real()
    problem = make_problem(
        kind, dim if kind == 3 else modes, transforms, eps, None, dtype, {"deterministic": deterministic}
    )
    targets = [size * (torch.rand(count, dtype=real) - 0.5) for size in modes if kind == 3]
    given = make_point_set(problem, points(distribution, dim, count, real), targets)
    return given, torch.randn((*[transforms] * (transforms > 1), *given.problem.input_shape), dtype=dtype)


def sized(text: str) -> Callable[[], tuple]:
    """The case of this name. Type 3 has as many targets as points, spread over the range of the modes."""
    usage = (
        "a nufft size is MODES[:m=POINTS][:n=TRANSFORMS][:eps=EPS][:c64|c128][:uniform|radial|cluster][:type1|2|3]"
        "[:deterministic], such as 256x256:m=1e6:eps=1e-4:type2"
    )
    modes, words = parse_size(text)
    kind, count, transforms, eps, dtype, distribution = 1, math.prod(modes), 1, 1e-6, torch.complex64, "uniform"
    for word in words:
        name, _, value = word.partition("=")
        if re.fullmatch("type[123]", word):
            kind = int(word[-1])
        elif name in ("m", "n"):
            count, transforms = (parse_count(value), transforms) if name == "m" else (count, parse_count(value))
        elif name == "eps" and float(value) > 0:
            eps = float(value)
        elif DTYPES.get(word) in (torch.complex64, torch.complex128):
            dtype = DTYPES[word]
        elif word in ("uniform", "radial", "cluster"):
            distribution = word
        elif word != "deterministic":
            raise ValueError(usage)
    if len(modes) > 3 or 0 in (*modes, count, transforms):
        raise ValueError(usage)
    return functools.partial(_build, kind, modes, count, transforms, eps, dtype, distribution, "deterministic" in words)


def drawn(generator: random.Random) -> str:
    """Any type, dimension, precision, eps and kind of points. Counts are spread evenly in their logarithm."""

    def count(least: float, most: float) -> int:
        return round(2 ** generator.uniform(least, most))

    kind, dim, double = generator.randint(1, 3), generator.randint(1, 3), generator.random() < 0.5
    transforms = generator.choice([1, 1, 1, count(1, 5)])
    # Type 3 upsamples twice.
    side = count(3, (25 - 2 * dim * (kind == 3) - math.log2(transforms)) / dim)
    modes = [round(side * generator.uniform(0.5, 1)) for _ in range(dim)]
    floor = eps_floor(torch.complex128 if double else torch.complex64, 8 * max(modes))
    words = [
        "x".join(map(str, modes)),
        f"m={count(6, 27 - math.log2(transforms))}",
        f"n={transforms}" * (transforms > 1),
        "c128" * double,
        f"eps=1e-{generator.randint(1, int(1e-9 - math.log10(floor)))}",
        generator.choice(["uniform", "uniform", "radial", "cluster"]),
        f"type{kind}",
    ]
    return ":".join(filter(None, words))
