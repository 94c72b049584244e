"""Direct sums written apart from the package's own reference."""

import math

import torch

from rooftune import nufft

HAS_GPU = torch.cuda.is_available()


def uniform(dim, count, dtype=torch.complex64):
    return [(2 * torch.rand(count, dtype=dtype.to_real()) - 1) * math.pi for _ in range(dim)]


def mode_grid(modes):
    axes = [torch.arange(-(size // 2), (size + 1) // 2) for size in modes]
    return [axis.flatten() for axis in torch.meshgrid(axes, indexing="ij")]


def matrix(points, frequencies, sign):
    """[frequency, point]. float32 heads make the large part of each phase exact."""
    waves = 1
    for x, k in zip(points, frequencies, strict=True):
        x, k = x.double(), k.double()
        x_head, k_head = x.float().double(), k.float().double()
        for phase in (k_head.outer(x_head), k.outer(x - x_head) + (k - k_head).outer(x_head)):
            waves = waves * torch.exp(1j * sign * phase)
    return waves


def transform(kind, points, data, modes, targets=None, sign=1, **options):
    """Ours, and the direct sum, each as [transform, output]."""
    count = math.prod(modes) if kind == 2 else len(points[0])
    plan = nufft.Plan(
        kind, len(points) if kind == 3 else modes, data.numel() // count, isign=sign, dtype=data.dtype, **options
    )
    plan.setpts(*points, **dict(zip("stu", targets or (), strict=False)))
    waves = matrix(points, targets if kind == 3 else mode_grid(modes), sign)
    expected = data.to(torch.complex128).reshape(-1, count) @ (waves if kind == 2 else waves.T)
    return plan.execute(data).reshape(expected.shape), expected


def random_problem(kind, modes, count, dtype=torch.complex64, transforms=1):
    """The points, data, modes and targets for `transform`."""
    data = torch.randn(transforms, *(modes if kind == 2 else (count,)), dtype=dtype)
    targets = [size * (torch.rand(count + 3, dtype=dtype.to_real()) - 0.3) for size in modes] if kind == 3 else None
    return uniform(len(modes), count, dtype), data, modes, targets


def worst_case_error(result, expected, data):
    """Relative to the larger of the result's norm and what random data of this norm would give."""
    floor = math.sqrt(expected.shape[-1]) * float(data.to(torch.complex128).norm())
    return float((result - expected).norm()) / max(float(expected.norm()), floor)


class Planned:
    """A plan on random points, beside its matrix."""

    def __init__(self, kind, modes, count, dtype=torch.complex64, isign=1, **options):
        self.points, _, _, targets = random_problem(kind, modes, count, dtype)
        self.targets, self.dtype = targets or [], dtype
        self.plan = nufft.Plan(kind, len(modes) if kind == 3 else modes, isign=isign, dtype=dtype, **options)
        self.plan.setpts(*self.points, **dict(zip("stu", self.targets, strict=False)))
        grid = [k.view(*modes) for k in mode_grid(modes)]
        grid = [(torch.fft.ifftshift(k) if options.get("modeord") else k).flatten() for k in grid]
        waves = matrix(self.points, targets or grid, isign)
        self.matrix, self.shapes = waves, [(count,), (len(waves),) if kind == 3 else tuple(modes)]
        if kind == 2:
            self.matrix, self.shapes = waves.T, self.shapes[::-1]

    def random(self, *batch, adjoint=False):
        return torch.randn(*batch, *self.shapes[adjoint], dtype=self.dtype)

    def exact(self, data, adjoint=False):
        values = data.to(torch.complex128).flatten(-len(self.shapes[adjoint]))
        return (values @ (self.matrix.conj() if adjoint else self.matrix.T)).unflatten(-1, self.shapes[not adjoint])
