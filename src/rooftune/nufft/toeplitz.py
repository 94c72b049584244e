"""Aᴴ W A as a convolution. Its entry (k, l) depends on k - l alone, so FFTs of twice the size apply it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.autograd import forward_ad

from rooftune.core import trust
from rooftune.core.arrays import (
    dtype_name,
    in_transform,
    kind_of,
    refuse_gradients,
    same_device,
    stream_owner,
    through_torch,
)
from rooftune.core.gpu import INTERPRETER, Gpu, gpu_of
from rooftune.core.workspace import capture_id
from rooftune.nufft.problem import Problem, Shape, eps_floor, fft_size
from rooftune.nufft.shapes import check_sets, result_type

if TYPE_CHECKING:
    from rooftune.nufft.circulant import Convolution

Tensor = torch.Tensor

_CHUNK = 1 << 24
"""Cells that are transformed at once, unless one grid has more."""


def convolved(values: Tensor, spectrum: Tensor) -> Tensor:
    """By PyTorch's FFTs: [set, item, *modes] with [set, *sizes]."""
    sizes, axes, wanted = spectrum.shape[1:], tuple(range(2, values.ndim)), tuple(slice(size) for size in values.shape)
    factors = spectrum[:, None]
    parts = [
        torch.fft.ifftn(torch.fft.fftn(part, sizes, axes) * factors, dim=axes, norm="forward")[wanted].contiguous()
        for part in values.split(max(1, _CHUNK // spectrum.numel()), 1)
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _is_trusted(gpu: Gpu, size: int, axis: int, real: torch.dtype) -> bool:
    def trial() -> tuple[float, float]:
        from rooftune.nufft.circulant import Convolution

        random: dict[str, Any] = {"generator": torch.Generator(gpu.device).manual_seed(0), "device": gpu.device}
        modes, sizes = (*[3] * axis, size // 2 - 1, 10), (*[16] * axis, size, 20)
        values, spectrum = (
            torch.randn(2, *modes, dtype=real.to_complex(), **random),
            torch.randn(sizes, dtype=real, **random),
        )
        Convolution(gpu, modes, sizes, axis + 1, real)(values, spectrum, out := torch.empty_like(values))
        return trust.relative_error(out, convolved(values[None], spectrum[None])), 100 * torch.finfo(real).eps

    return trust.proven(gpu) or trust.passes(gpu, "the normal operator's kernel", (size, axis, real), trial)


def _padded_sizes(gpu: Gpu | None, modes: Shape, real: torch.dtype) -> tuple[Shape, int]:
    """The sizes, and how many of the first axes the kernel of circulant.py takes. It needs powers of two."""
    sizes = [fft_size(max(1, 2 * size - 1)) for size in modes]
    for axis, count in enumerate(modes[:-1]):
        size = max(16, 2 << (count - 1).bit_length())
        cells = size * math.prod(sizes) // sizes[axis]
        # Along the first axis only the spectrum is stored with its padding, and so more of that is affordable.
        affordable = size <= 1.25 * sizes[axis] if axis else size <= 2 * sizes[axis] or cells <= 1 << 20
        fits = affordable and size * real.itemsize <= 8192 and cells < 1 << 30
        if gpu is None or gpu == INTERPRETER or not (fits and _is_trusted(gpu, size, axis, real)):
            return tuple(sizes), axis
        sizes[axis] = size
    return tuple(sizes), len(modes) - 1


class Normal:
    """What `Plan.normal` returns. It keeps no points, so the plan may move on."""

    def __init__(
        self,
        problem: Problem,
        coordinates: Tensor,
        weights: Tensor | None,
        make_plan: Callable[..., Any],
        on_stream: Callable[[torch.device], AbstractContextManager],
    ) -> None:
        if weights is None:
            weights = torch.ones_like(coordinates[0])
        same_device({"x": coordinates, "weights": weights})
        if weights.is_complex() or weights.shape != coordinates.shape[1:]:
            raise TypeError(
                f"weights must be real, with shape {tuple(coordinates.shape[1:])}; "
                f"got {dtype_name(weights.dtype)} with shape {tuple(weights.shape)}"
            )
        self._problem, self._on_stream, self._sets = problem, on_stream, len(weights) if weights.ndim == 2 else 0
        self._axes = tuple(range(-problem.dim, 0))
        gpu = gpu_of(coordinates.device)
        sizes, axes = _padded_sizes(gpu, problem.modes, problem.real)
        # In double precision, whose coordinates hold the folded points. The working precision still follows eps.
        eps, sign = (
            max(problem.eps, eps_floor(torch.complex128, max(sizes))),
            problem.sign * (-1) ** (problem.type == 2),
        )
        plan = make_plan(sizes, eps, sign, torch.complex128, modeord=1)
        plan.setpts(*coordinates, check=False)
        kernel = (plan.execute(weights.double()) / math.prod(sizes)).to(problem.dtype)
        self.spectrum = torch.fft.fftn(kernel, dim=self._axes).real.contiguous()
        """The circulant's eigenvalues over their number: real, since the operator is Hermitian."""
        self._convolution: Convolution | None = None
        if gpu and axes:
            from rooftune.nufft import circulant

            self._convolution = circulant.Convolution(gpu, problem.modes, sizes, axes, problem.real)
        self._made_on = torch.cuda.current_stream(kernel.device) if kernel.is_cuda else None
        self._stream_owners = [stream_owner(self._made_on.cuda_stream)] if self._made_on else []

    def __reduce__(self) -> NoReturn:
        raise TypeError("a normal operator cannot be copied or pickled; make another with Plan.normal")

    def __call__(self, data: Any) -> Any:
        """Apply it to modes, whose leading axes are a batch of any size."""
        if not isinstance(data, Tensor):
            refuse_gradients("a normal operator on data that is not a PyTorch tensor", self.spectrum)
            with self._on_stream(self.spectrum.device) if kind_of(data) == "jax" else nullcontext():
                return through_torch(self, {"data": data})
        problem = self._problem
        result_type(problem, data, None, real=False)
        if self._sets:
            check_sets(self._sets, data, None)
        if data.shape[(self._sets > 0) :][-problem.dim :] != problem.modes:
            raise TypeError(f"data must end in the modes' shape, {problem.modes}; got {tuple(data.shape)}")
        if not data.numel():
            return data.to(problem.dtype)
        if data.device != self.spectrum.device:
            raise ValueError(f"the points are on {self.spectrum.device} and data is on {data.device}")
        with self._on_stream(data.device):
            if data.is_cuda and not torch.compiler.is_compiling():
                self._follow(torch.cuda.current_stream(data.device))
            return self._convolve(data)

    def _follow(self, stream: torch.cuda.Stream) -> None:
        """Order this stream after the one that made the spectrum, and tell the allocator that it reads it."""
        if self._made_on is not None and stream != self._made_on and not capture_id(stream.device.index):
            stream.wait_stream(self._made_on)
            if (owner := stream_owner(stream.cuda_stream)) not in self._stream_owners:
                self._stream_owners.append(owner)
            for tensor in (self.spectrum, *(self._convolution.roots if self._convolution else ())):
                tensor.record_stream(stream)

    def _convolve(self, data: Tensor) -> Tensor:
        problem, axes, spectrum = self._problem, self._axes, self.spectrum
        values = torch.fft.fftshift(data, axes) if problem.fft_order else data
        if self._convolution is None or _is_watched(data, spectrum):
            spectra = spectrum.view(-1, *spectrum.shape[-problem.dim :])
            result = convolved(values.reshape(len(spectra), -1, *problem.modes), spectra).reshape(data.shape)
        else:
            result = data.new_empty(data.shape, dtype=problem.dtype)
            for arrays in zip(values, spectrum, result, strict=True) if self._sets else [(values, spectrum, result)]:
                self._convolution(*arrays)
        return torch.fft.ifftshift(result, axes) if problem.fft_order else result


def _is_watched(*tensors: Tensor) -> bool:
    """Whether autograd, the compiler, torch.func or a tracer must see each step."""
    return (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        or forward_ad._current_level >= 0
        or in_transform()
    )
