"""Aᴴ W A as a convolution. Its entry (k, l) depends on k - l alone, so FFTs of twice the size apply it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from rooftune.core.arrays import dtype_name, refuse_gradients, same_device, through_torch
from rooftune.core.workspace import capture_id
from rooftune.nufft.problem import Problem, eps_floor, fft_size
from rooftune.nufft.shapes import check_sets, result_type

Tensor = torch.Tensor

_CHUNK = 1 << 24
"""Cells that are transformed at once, unless one grid has more."""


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
        sizes = tuple(fft_size(max(1, 2 * size - 1)) for size in problem.modes)
        # In double precision, whose coordinates hold the folded points. The working precision still follows eps.
        eps, sign = (
            max(problem.eps, eps_floor(torch.complex128, max(sizes))),
            problem.sign * (-1) ** (problem.type == 2),
        )
        plan = make_plan(sizes, eps, sign, torch.complex128, modeord=1)
        plan.setpts(*coordinates, check=False)
        kernel = plan.execute(weights.double()).to(problem.dtype)
        self.spectrum = torch.fft.fftn(kernel, dim=self._axes).real / math.prod(sizes)
        """The circulant's eigenvalues over their number: real, since the operator is Hermitian."""
        self._made_on = torch.cuda.current_stream(kernel.device) if kernel.is_cuda else None

    def __call__(self, data: Any) -> Any:
        """Apply it to modes, whose leading axes are a batch of any size."""
        if not isinstance(data, Tensor):
            refuse_gradients("a normal operator on data that is not a PyTorch tensor", self.spectrum)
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
            self.spectrum.record_stream(stream)

    def _convolve(self, data: Tensor) -> Tensor:
        modes, axes, sizes = self._problem.modes, self._axes, self.spectrum.shape[-self._problem.dim :]
        spectrum, wanted = self.spectrum.view(-1, 1, *sizes), (..., *(slice(size) for size in modes))
        values = data.reshape(len(spectrum), -1, *modes)
        values = torch.fft.fftshift(values, axes) if self._problem.fft_order else values
        parts = [
            torch.fft.ifftn(torch.fft.fftn(part, sizes, axes) * spectrum, dim=axes, norm="forward")[wanted].contiguous()
            for part in values.split(max(1, _CHUNK // spectrum.numel()), 1)
        ]
        result = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return (torch.fft.ifftshift(result, axes) if self._problem.fft_order else result).reshape(data.shape)
