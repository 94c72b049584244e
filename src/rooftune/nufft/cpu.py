"""Transforms of CPU arrays, by FINUFFT.

It works in complex128 whatever the data's type, since FINUFFT refuses complex64 at ordinary eps. It is asked for a
quarter of eps at an upsampling of 2, which keeps clusters and corner modes within rooftune's promise.
"""

import threading
from typing import Any

import numpy as np
import torch

from rooftune.core.cache import Cache
from rooftune.nufft.problem import PointSet, Way, unusable, usable


class CpuTransform:
    def __init__(self, given: PointSet, check: bool) -> None:
        self.given, self.problem = given, given.problem
        self.broken = ~torch.stack([usable(values, self.problem.farthest) for values in given.points]).all(0)
        if check and self.broken.any():
            raise unusable(given.points, self.problem.farthest)
        # Copies, since FINUFFT goes on reading the arrays that it is given.
        self.arrays = [
            np.nan_to_num(x.numpy().astype(np.float64), posinf=0, neginf=0) for x in given.points + given.targets
        ]
        for x in self.arrays if self.problem.type != 3 else ():
            far = np.abs(x) > 4 * np.pi  # FINUFFT folds by a rounded 2π, and sin and cos by the exact one
            x[far] = np.arctan2(np.sin(x[far]), np.cos(x[far]))
        self.plans: Cache[tuple[int, int], Any] = Cache(4)
        self.lock = threading.Lock()

    def coordinates(self) -> torch.Tensor:
        return torch.from_numpy(np.stack(self.arrays)).masked_fill(self.broken, torch.nan)

    def _plan(self, transforms: int, threads: int) -> Any:
        import finufft

        problem = self.problem
        # FINUFFT refuses an eps below about 8e-17 times the modes that it transforms, or beyond its widest window.
        eps = max(
            problem.eps / 4, 5e-15, 9e-17 * (3 * max(problem.modes) + 40 if problem.type == 3 else max(problem.modes))
        )
        options = {"modeord": int(problem.fft_order), "upsampfac": 2.0 if eps > 1e-13 else 2.5}
        if problem.spread_only:
            options, eps = {"spreadinterponly": 1, "upsampfac": problem.upsampling or 2.0}, problem.eps
        options |= {"showwarn": 0, "nthreads": threads}
        modes = problem.dim if problem.type == 3 else problem.modes
        plan = finufft.Plan(problem.type, modes, transforms, eps, problem.sign, "complex128", **options)
        plan.setpts(**dict(zip("xyz"[: problem.dim] + "stu", self.arrays, strict=False)))
        return plan

    def execute(self, data: torch.Tensor, out: torch.Tensor, way: Way) -> None:
        # Its threads add in any order. PyTorch allows a DataLoader's worker one, and more would hang after the fork.
        problem, key = self.problem, (way.transforms, 1 if way.deterministic else torch.get_num_threads())
        values = data.detach().to(torch.complex128).reshape(way.transforms, *self.given.shapes(way.adjoint)[0]).numpy()
        with self.lock:
            plan = self.plans.get(key) or self.plans.put(key, self._plan(*key))
            result = torch.from_numpy((plan.execute_adjoint if way.adjoint else plan.execute)(values))
        result[(..., self.broken.any() if problem.spreads(way.adjoint) else self.broken)] = torch.nan
        out.copy_((result if out.is_complex() else result.real).view(out.shape))
