"""A backend for mri-nufft. After `import rooftune.nufft.mri`, `mrinufft.get_operator("rooftune")` gives it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, is_array, through_torch
from rooftune.core.gpu import default_device
from rooftune.nufft.plan import Plan

try:
    from mrinufft._utils import proper_trajectory
    from mrinufft.operators.base import FourierOperatorBase
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("rooftune.nufft.mri needs mri-nufft: pip install mri-nufft") from error

__all__ = ["Operator"]

Tensor = torch.Tensor

_CHUNK = 1 << 27
"""Voxels of the coil images that exist at one time, unless one image has more."""


def _on_host(array: Any, name: str) -> np.ndarray:
    return as_tensor(array, name).numpy(force=True)


class Operator(FourierOperatorBase):
    """It works on the GPU of `samples`, else on the current GPU, else on the CPU. Results come back where the data was.

    `n_trans` changes nothing. Further options go to `rooftune.nufft.Plan`.
    """

    backend = "rooftune"
    available = True
    autograd_available = True

    def __init__(
        self,
        samples: Any,
        shape: tuple[int, ...],
        density: Any = False,
        n_coils: int = 1,
        n_batchs: int = 1,
        n_trans: int = 1,
        smaps: Any = None,
        squeeze_dims: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self.shape, self.n_coils, self.n_batchs, self.n_trans = shape, n_coils, n_batchs, n_trans
        self.squeeze_dims, self._conjugated = squeeze_dims, False
        given = as_tensor(samples, "samples")
        if given.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"samples must be float32 or float64; got {given.dtype}")
        self.device, self.dtype = given.device if given.is_cuda else default_device(), given[:0].numpy(force=True).dtype
        self._copies: dict[str, Tensor] = {}
        self.plan = Plan(2, self.shape, n_batchs * n_coils, dtype=self.cpx_dtype, **options)
        self.update_samples(given)
        self.compute_density(density)
        self.compute_smaps(smaps)

    def update_samples(self, new_samples: Any, *, unsafe: bool = False) -> None:
        samples = _on_host(new_samples, "samples").astype(self.dtype)
        if samples.shape[-1] != self.ndim:
            raise ValueError(f"samples must have {self.ndim} coordinates along the last axis; got {samples.shape}")
        samples = samples if unsafe else proper_trajectory(samples, normalize="pi")
        self.plan.setpts(*torch.from_numpy(samples).to(self.device).T)
        self._samples = samples
        if self._density_method is not None:
            self.compute_density(self._density_method)

    def compute_density(self, method: Any = None) -> None:
        if is_array(method):
            self.density = method.reshape(-1)
        else:
            super().compute_density(method)

    def compute_smaps(self, method: Any = None) -> None:
        if is_array(method):
            self.smaps = method.reshape(-1, *self.shape)
        else:
            super().compute_smaps(method)

    @property
    def smaps(self) -> Any:
        return self._smaps

    @smaps.setter
    def smaps(self, maps: Any) -> None:
        if maps is not None:
            if tuple(maps.shape[1:]) != self.shape:
                raise ValueError(f"smaps must have shape (coils, *{self.shape}); got {tuple(maps.shape)}")
            self.n_coils = len(maps)
        self._smaps = maps
        self._copies.pop("smaps", None)

    @property
    def density(self) -> Any:
        return self._density

    @density.setter
    def density(self, weights: Any) -> None:
        FourierOperatorBase.density.fset(self, weights)
        self._copies.pop("density", None)

    def _here(self, array: Any, name: str) -> Tensor:
        tensor = as_tensor(array, name)
        wide = self.dtype == np.float64
        dtype = torch.float64 if wide else torch.float32
        return tensor.to(self.device, dtype.to_complex() if tensor.is_complex() else dtype)

    def _kept(self, name: str) -> Tensor:
        """The maps or the density on the device, where they are copied once for each assignment."""
        array = getattr(self, name)
        if getattr(array, "requires_grad", False):  # it is being learned, and so changes in place
            return self._here(array, name)
        if name not in self._copies:
            with torch.inference_mode(False):  # a backward pass may need it later
                self._copies[name] = self._here(array, name)
        return self._copies[name]

    def _coil_chunks(self) -> list[slice]:
        step = max(1, _CHUNK // (self.n_batchs * math.prod(self.shape)))
        return [slice(first, first + step) for first in range(0, self.n_coils, step)]

    def _forward(self, image: Tensor) -> Tensor:
        image = image.reshape(self.img_full_shape)
        if not self.uses_sense:
            return self.plan.execute(image) / self.norm_factor
        image, maps = image / self.norm_factor, self._kept("smaps")
        parts = [self.plan.execute(image * maps[coils]) for coils in self._coil_chunks()]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _backward(self, kspace: Tensor) -> Tensor:
        kspace = kspace.reshape(self.ksp_full_shape)
        kspace = kspace * self._kept("density") if self.uses_density else kspace
        if not self.uses_sense:
            return self.plan.execute_adjoint(kspace) / self.norm_factor
        maps = self._kept("smaps")
        parts = (self.plan.execute_adjoint(kspace[:, coils]) * maps[coils].conj() for coils in self._coil_chunks())
        return sum(part.sum(1, keepdim=True) for part in parts) / self.norm_factor

    def _call(self, function: Callable[..., Tensor], out: Any, **arrays: Any) -> Any:
        def on_tensors(out: Tensor | None = None, **tensors: Tensor) -> Tensor:
            result = self._safe_squeeze(function(*(self._here(x, name) for name, x in tensors.items())))
            if out is not None:
                return out.copy_(result.reshape(out.shape))
            return result.to(next(iter(tensors.values())).device)

        return through_torch(on_tensors, arrays | {"out": out})

    def op(self, data: Any, ksp: Any = None) -> Any:
        self.check_shape(image=data, ksp=ksp)
        if self._conjugated:
            return self._call(lambda image: self._forward(image.conj()).conj_physical(), ksp, data=data)
        return self._call(self._forward, ksp, data=data)

    def adj_op(self, coeffs: Any, img: Any = None) -> Any:
        self.check_shape(image=img, ksp=coeffs)
        return self._call(self._backward, img, coeffs=coeffs)

    def data_consistency(self, image_data: Any, obs_data: Any) -> Any:
        def gradient(image: Tensor, observed: Tensor) -> Tensor:
            return self._backward(self._forward(image) - observed.reshape(self.ksp_full_shape))

        self.check_shape(image=image_data, ksp=obs_data)
        return self._call(gradient, None, image_data=image_data, obs_data=obs_data)

    @contextmanager
    def grad_traj_plan(self) -> Iterator[None]:
        """For the trajectory's gradient, mri-nufft wants `op` with its matrix conjugated."""
        self._conjugated = True
        try:
            yield
        finally:
            self._conjugated = False

    @classmethod
    def pipe(
        cls,
        kspace_loc: Any,
        volume_shape: Any,
        max_iter: int = 30,
        osf: float = 2,
        normalize: bool = True,
        **options: Any,
    ) -> np.ndarray:
        """`Plan.density_weights`, scaled so that `adj_op` undoes `op`. `osf` and `normalize` change nothing."""
        operator = cls(kspace_loc, volume_shape, **options)
        return (operator.plan.density_weights(max_iter) * operator.norm_factor**2).numpy(force=True)
