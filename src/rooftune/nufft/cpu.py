"""Transforms of CPU arrays, by FINUFFT.

It works in complex128 whatever the data's type, since FINUFFT refuses complex64 at ordinary eps. It is asked for a
quarter of eps at an upsampling of 2, which keeps clusters and corner modes within rooftune's promise.
"""

import threading

import numpy as np
import torch

from rooftune.nufft.problem import PointSet, not_finite


class CpuTransform:
    def __init__(self, given: PointSet, check: bool) -> None:
        import finufft

        self.problem = problem = given.problem
        self.broken = ~torch.stack([values.isfinite() for values in given.points]).all(0)
        if check and self.broken.any():
            raise not_finite(given.points)
        self.plan, self.lock = None, threading.Lock()
        if 0 in (*problem.input_shape, *problem.output_shape, problem.transforms):
            return
        # FINUFFT refuses an eps below about 8e-17 times the modes that it transforms, or beyond its widest window.
        eps = max(
            problem.eps / 4, 5e-15, 9e-17 * (3 * max(problem.modes) + 40 if problem.type == 3 else max(problem.modes))
        )
        options = {"modeord": int(problem.fft_order), "upsampfac": 2.0 if eps > 1e-13 else 2.5}
        if problem.spread_only:
            options, eps = {"spreadinterponly": 1, "upsampfac": problem.upsampling or 2.0}, problem.eps
        options["showwarn"] = 0
        modes = problem.dim if problem.type == 3 else problem.modes
        self.plan = finufft.Plan(problem.type, modes, problem.transforms, eps, problem.sign, "complex128", **options)
        # Copies, since FINUFFT goes on reading the arrays that it is given.
        arrays = [
            np.nan_to_num(x.detach().numpy().astype(np.float64), posinf=0, neginf=0)
            for x in given.points + given.targets
        ]
        self.plan.setpts(**dict(zip("xyz"[: problem.dim] + "stu", arrays, strict=False)))

    def execute(self, data: torch.Tensor, out: torch.Tensor) -> None:
        if self.plan is None:
            out.zero_()
            return
        problem = self.problem
        values = data.detach().to(torch.complex128).reshape(problem.transforms, *problem.input_shape).numpy()
        with self.lock:
            result = torch.from_numpy(self.plan.execute(values))
        result[(..., self.broken if problem.type == 2 else self.broken.any())] = torch.nan
        out.copy_(result.view(out.shape))
