"""A transform with its points in place, on tensors. Plans and the one-call functions are wrappers around it."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rooftune.core.arrays import dtype_name, refuse_gradients, same_device, stream_of
from rooftune.core.cache import Cache
from rooftune.core.declaration import Call
from rooftune.core.launch import current_stream
from rooftune.core.op import on_missing_entry, registry
from rooftune.core.space import Config
from rooftune.core.views import check_output, guard, mark_changed
from rooftune.core.workspace import capture_id
from rooftune.nufft.arguments import too_large
from rooftune.nufft.cpu import CpuTransform
from rooftune.nufft.problem import PointSet, Problem
from rooftune.nufft.space import grid_bytes

if TYPE_CHECKING:
    from rooftune.nufft.pipeline import Pipeline, Placed

Tensor = torch.Tensor

_pipelines: "Cache[tuple[Problem, str], Pipeline]" = Cache(32)
_captured_pipelines: "set[Pipeline]" = set()
"""A CUDA graph goes on using a pipeline's cuFFT plans, and nothing tells when the graph is gone."""


def random_data(given: PointSet) -> Tensor:
    problem = given.problem
    generator = torch.Generator(given.device).manual_seed(0)
    shape = (problem.transforms, *problem.input_shape)
    return torch.randn(shape, dtype=problem.dtype, device=given.device, generator=generator)


def _pipeline(given: PointSet, config: Mapping[str, Any] | None) -> "Pipeline":
    problem, key = given.problem, (given.problem, repr(config))
    pipeline = _pipelines.get(key)
    if pipeline is None:
        from rooftune.nufft.pipeline import Pipeline

        assert problem.gpu is not None
        tuning = config is None and on_missing_entry.get() is not None and not capture_id(problem.gpu.index)
        chosen = registry["nufft"].choose(Call(given, random_data(given) if tuning else None), config).config
        if problem.type == 3 and (needed := grid_bytes(problem, chosen)) > problem.gpu.memory_bytes:
            raise too_large(problem.modes, needed)
        pipeline = _pipelines.put(key, Pipeline(problem, problem.gpu, chosen))
    return pipeline


class _Checked(NamedTuple):
    """What is known of the last call's tensors, which spares the next like call its checks."""

    data_fits: Callable[[Any], bool]
    out_fits: Callable[[Any], bool]
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    plain: bool = False
    """Whether the kernels can use their memory as it is."""


_UNCHECKED = _Checked(guard(None), guard(None))


class Transform:
    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.wanted_config = config
        self.given: PointSet | None = None
        self.pipeline: Pipeline | None = None
        self.placed: Placed | None = None
        self._checked = _UNCHECKED
        self._on_cpu: CpuTransform | None = None
        self._streams: list[int] = []
        """Where the placed points have been used: first the stream that wrote them."""
        self._in_graphs: dict[tuple[Problem, Config], Placed] = {}
        self._kept: dict[int, Tensor] = {}
        """All memory that some graph reads."""

    @property
    def config(self) -> Config | None:
        return self.pipeline.config if self.pipeline else None

    def set_points(self, given: PointSet, check: bool = True) -> "Transform":
        """Take new points. If they are refused, the old ones stay."""
        gpu = given.problem.gpu
        if gpu is None:
            self._on_cpu, self.pipeline, self.placed = CpuTransform(given, check), None, None
        else:
            pipeline, capturing = _pipeline(given, self.wanted_config), capture_id(gpu.index)
            # The same memory serves again, so that a captured `execute` sees the new points.
            old, same = self.pipeline, (pipeline.problem, pipeline.config)
            reuse = self.placed if old and (old.problem, old.config) == same else self._in_graphs.get(same)
            stream = current_stream(gpu.index) if gpu.index >= 0 else 0
            if reuse and reuse is self.placed and not capturing and self._streams != [stream]:
                self._follow(self._streams, given.device)
            self.placed = pipeline.set_points(given, check and not capturing, reuse)
            self._on_cpu, self.pipeline, self._streams = None, pipeline, [stream]
            if capturing:
                self._keep_for_graph()
        if self.given is None or (self.given.problem, self.given.device) != (given.problem, given.device):
            self._checked = _UNCHECKED
        self.given = given
        return self

    def take_tuned_config(self) -> None:
        """Sort the points again under the config that is stored now, unless the caller's arrays have changed since."""
        given, pipeline, placed = self.given, self.pipeline, self.placed
        if given is None or pipeline is None or placed is None or self.wanted_config is not None:
            return
        if not self._in_graphs and pipeline.holds(placed, given):  # a graph goes on using the old config's memory
            self.set_points(given, check=False)

    def _follow(self, streams: list[int], device: torch.device) -> None:
        """Order the current stream after these, and tell the allocator that it uses the placed points."""
        assert self.placed is not None
        current = torch.cuda.current_stream(device)
        for handle in streams:
            current.wait_stream(stream_of(handle, device))
        for tensor in self.placed.tensors():
            tensor.record_stream(current)

    def _keep_for_graph(self) -> None:
        assert self.placed is not None and self.pipeline is not None
        _captured_pipelines.add(self.pipeline)
        self._in_graphs[self.pipeline.problem, self.pipeline.config] = self.placed
        self._kept |= {id(tensor): tensor for tensor in self.placed.tensors()}

    def execute(self, data: Tensor, out: Tensor | None = None) -> Tensor:
        given = self.given
        if given is None:
            raise RuntimeError("the plan has no points yet: call setpts before execute")
        problem = given.problem
        data_fits, out_fits, shape, strides, plain = self._checked
        if not (data_fits(data) and out_fits(out)):
            _, _, shape, strides, plain = self._checked = _check(given, data, out)
        direct = out is not None and plain and not -data.nbytes < data.data_ptr() - out.data_ptr() < out.nbytes
        if not plain:
            refuse_gradients("rooftune.nufft", data, out)
            data = data.resolve_conj().resolve_neg().contiguous()
        result = (
            out
            if direct and out is not None
            else torch.empty_strided(shape, strides, dtype=problem.dtype, device=data.device)
        )

        if self._on_cpu is not None:
            self._on_cpu.execute(data, result)
        elif not data.numel() or not result.numel():
            result.zero_()
        else:
            assert self.pipeline is not None and self.placed is not None
            index = self.pipeline.gpu.index
            if capture_id(index):
                self._keep_for_graph()
            elif index >= 0 and current_stream(index) not in self._streams:
                self._follow(self._streams[:1], data.device)
                self._streams.append(current_stream(index))
            self.pipeline.execute(self.placed, data, result, problem.transforms)
        if out is None:
            return result
        mark_changed((out,))
        return out if direct else out.copy_(result)


def _check(given: PointSet, data: Tensor, out: Tensor | None) -> _Checked:
    problem = given.problem
    named = {"data": data} if out is None else {"data": data, "out": out}
    for name, tensor in named.items():
        if tensor.dtype != problem.dtype:
            raise TypeError(f"{name} is {dtype_name(tensor.dtype)}, and the plan is {dtype_name(problem.dtype)}")
    same_device({"x": given.points[0], **named})
    item, transforms = problem.input_shape, problem.transforms
    if data.numel() != transforms * math.prod(item):
        raise TypeError(f"data must have shape {(transforms, *item)}, or as many elements; got {tuple(data.shape)}")
    batch = data.shape[: -len(item)]
    if math.prod(batch) != transforms:
        batch = torch.Size([transforms] * (transforms != 1))
    shape = (*batch, *problem.output_shape)
    if out is not None:
        if out.shape != shape:
            raise TypeError(f"out must have shape {shape}; got {tuple(out.shape)}")
        if not out.is_contiguous():
            check_output(out, shape)
    plain = all(x.is_contiguous() and not (x.is_conj() or x.is_neg() or x.requires_grad) for x in named.values())
    strides = tuple(math.prod(max(1, size) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return _Checked(guard(data), guard(out), shape, strides, plain)
