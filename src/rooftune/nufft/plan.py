"""cuFINUFFT's `Plan`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from rooftune.core.arrays import as_tensor, callers_stream, dtype_name, stream_of, through_torch
from rooftune.core.declaration import Call
from rooftune.core.op import Op, registry
from rooftune.core.space import Config
from rooftune.nufft.arguments import make_point_set, make_problem
from rooftune.nufft.transform import Transform

_NOTHING = nullcontext()


def _stream_handle(stream: Any) -> int:
    """From a number, a ctypes pointer, or a stream of PyTorch, CuPy, PyCUDA or Numba. 0 means none was given."""
    if stream is None or isinstance(stream, int):
        return stream or 0
    for name in ("cuda_stream", "ptr", "handle", "value"):
        stream = getattr(stream, name, stream)
    return int(stream or 1)  # CUDA's other handle for the default stream


class Plan:
    """A non-uniform FFT that is planned once, given points by `setpts`, and run by `execute`.

        type 1   f[k] = Σ_j c[j] exp(±i k·x[j])       from points to modes
        type 2   c[j] = Σ_k f[k] exp(±i k·x[j])       from modes to points
        type 3   f[k] = Σ_j c[j] exp(±i s[k]·x[j])    from points to targets

    Modes run from -(N // 2) to (N - 1) // 2 along each axis, and `x` pairs with the first. For type 3, `n_modes`
    is the dimension. `isign` defaults to -1 for type 2, else +1. `config` overrides the choice of method.
    The other options are cuFINUFFT's: see docs/nufft.md.
    """

    _refuses_capture = True

    def __init__(
        self,
        nufft_type: int,
        n_modes: Any,
        n_trans: int = 1,
        eps: float = 1e-6,
        isign: int | None = None,
        dtype: Any = "complex64",
        *,
        config: Mapping[str, Any] | None = None,
        gpu_device_id: int | None = None,
        gpu_stream: Any = None,
        **options: Any,
    ) -> None:
        if self._refuses_capture and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a Plan cannot be made during CUDA graph capture: make it first, and capture execute")
        self._problem = make_problem(nufft_type, n_modes, n_trans, eps, isign, dtype, options)
        self._device_id, self._stream, self._stream_owner = (
            gpu_device_id,
            _stream_handle(gpu_stream),
            gpu_stream,
        )
        self._transform = Transform(config)

    @property
    def type(self) -> int:
        return self._problem.type

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(dtype_name(self._problem.dtype))

    @property
    def dim(self) -> int:
        return self._problem.dim

    @property
    def n_modes(self) -> tuple[int, ...]:
        return self._problem.modes

    @property
    def n_trans(self) -> int:
        return self._problem.transforms

    @property
    def config(self) -> Config | None:
        """The config that `setpts` resolved. None before that, and on the CPU."""
        return self._transform.config

    def _on_own_stream(self, device: torch.device) -> AbstractContextManager:
        return (
            torch.cuda.stream(stream_of(self._stream, device)) if self._stream and device.type == "cuda" else _NOTHING
        )

    def setpts(
        self, x: Any, y: Any = None, z: Any = None, s: Any = None, t: Any = None, u: Any = None, *, check: bool = True
    ) -> None:
        """Give the plan its points and, for type 3, its targets. Later changes to the arrays do not affect it.

        `check` waits for the GPU to refuse a NaN or infinite coordinate. Without it, the output has NaN.
        """
        with _NOTHING if isinstance(x, torch.Tensor) else callers_stream([x]):
            x = as_tensor(x, "x")
            if self._device_id is not None and x.is_cuda and x.device.index != self._device_id:
                raise ValueError(f"gpu_device_id is {self._device_id}, and x is on {x.device}")
            with self._on_own_stream(x.device):
                self._transform.set_points(make_point_set(self._problem, (x, y, z), (s, t, u)), check)

    def execute(self, data: Any, out: Any = None) -> Any:
        """Transform `data`, whose first axis is the batch if there is one. Never waits for the GPU."""
        if isinstance(data, torch.Tensor) and (out is None or isinstance(out, torch.Tensor)):
            if not self._stream:
                return self._transform.execute(data, out)
            with self._on_own_stream(data.device):
                return self._transform.execute(data, out)
        return through_torch(self.execute, {"data": data, "out": out})

    def take_tuned_config(self) -> None:
        """`rooftune.tune(plan, data)` calls this when it is done."""
        self._transform.take_tuned_config()

    def as_op_call(self, data: Any, out: Any = None) -> tuple[Op, Call]:
        """What `rooftune.tune(plan, data)` and `rooftune.bench(plan, data)` work on."""
        if self._transform.given is None:
            raise RuntimeError("the plan has no points yet: call setpts first")
        return registry["nufft"], Call(self._transform.given, as_tensor(data, "data"))
