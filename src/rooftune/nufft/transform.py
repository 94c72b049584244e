"""A transform with its points in place, on tensors. Plans and the one-call functions are wrappers around it."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rooftune.core import trust
from rooftune.core.arrays import same_device, stream_of, stream_owner
from rooftune.core.cache import Cache
from rooftune.core.declaration import Call
from rooftune.core.gpu import Gpu
from rooftune.core.launch import current_stream
from rooftune.core.op import on_missing_entry, registry
from rooftune.core.space import Config
from rooftune.core.views import check_output, guard, is_lazy, mark_changed, materialised
from rooftune.core.workspace import capture_id
from rooftune.nufft.arguments import too_large
from rooftune.nufft.cpu import CpuTransform
from rooftune.nufft.problem import PointSet, Problem, Way
from rooftune.nufft.shapes import batch_and_shape, result_type
from rooftune.nufft.space import grid_bytes

if TYPE_CHECKING:
    from rooftune.nufft.pipeline import Pipeline
    from rooftune.nufft.steps import Placed

Tensor = torch.Tensor

_deterministic = torch._C._get_deterministic_algorithms

_pipelines: "Cache[tuple[Problem, str, bool, torch.dtype], Pipeline]" = Cache(32)
_captured_pipelines: "set[Pipeline]" = set()
"""A CUDA graph goes on using a pipeline's cuFFT plans, and nothing tells when the graph is gone."""


def random_data(given: PointSet) -> Tensor:
    problem = given.problem
    generator = torch.Generator(given.device).manual_seed(0)
    shape = (problem.transforms, *problem.input_shape)
    return torch.randn(shape, dtype=problem.dtype, device=given.device, generator=generator)


def pipeline_for(given: PointSet, config: Mapping[str, Any] | None) -> "Pipeline":
    problem, key = given.problem, (given.problem, repr(config), _deterministic(), given.points[0].dtype)
    pipeline = _pipelines.get(key)
    if pipeline is None:
        from rooftune.nufft.pipeline import Pipeline
        from rooftune.nufft.trial import is_trusted

        assert problem.gpu is not None
        tuning = config is None and on_missing_entry.get() is not None and not capture_id(problem.gpu.index)
        chosen = registry["nufft"].choose(Call(given, random_data(given) if tuning else None), config).config
        if not is_trusted(problem, chosen, problem.deterministic or _deterministic()):
            chosen = registry["nufft"].choose(Call(given, None), {"method": "points"}).config
        if problem.type == 3 and (needed := grid_bytes(problem, chosen)) > problem.gpu.memory_bytes:
            raise too_large(problem.modes, needed)
        pipeline = Pipeline(problem, problem.gpu, chosen, given.points[0].dtype)
        if not trust.is_postponed(problem.gpu):
            _pipelines.put(key, pipeline)
    return pipeline


def _stream(gpu: Gpu) -> dict[int, Any]:
    """The current stream's handle, with its owner."""
    handle = current_stream(gpu.index) if gpu.index >= 0 else 0
    return {handle: stream_owner(handle)}


class _Checked(NamedTuple):
    """What is known of the last call's tensors, which spares the next like call its checks."""

    data_fits: Callable[[Any], bool]
    out_fits: Callable[[Any], bool]
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dtype: torch.dtype = torch.complex64
    way: Way = Way(0)
    plain: bool = False
    """Whether the kernels can use their memory as it is."""
    better: Config | None = None


_UNCHECKED = _Checked(guard(None), guard(None))


class Transform:
    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self.wanted_config = config
        self.given: PointSet | None = None
        self.pipeline: Pipeline | None = None
        self.placed: Placed | None = None
        self._checked: dict[tuple[bool, bool], _Checked] = {}
        """For each direction, and for complex and real results."""
        self._on_cpu: CpuTransform | None = None
        self._others: dict[Config, Transform] = {}
        """The same points under other configs, once calls have asked for those."""
        self._streams: dict[int, Any] = {}
        """Where the placed points have been used, first the stream that wrote them, and what keeps each alive."""
        self._in_graphs: dict[Problem, tuple[Pipeline, Placed, list[Any]]] = {}
        """What a graph reads, and the owners of the streams that have used it."""
        self._kept: dict[int, Tensor] = {}
        """All memory that some graph reads."""

    @property
    def config(self) -> Config | None:
        return self.pipeline.config if self.pipeline else None

    @property
    def device(self) -> torch.device:
        assert self.given is not None
        return self.given.device

    def set_points(self, given: PointSet, check: bool = True) -> "Transform":
        """Take new points. If they are refused, the old ones stay."""
        gpu = given.problem.gpu
        if gpu is None:
            self._on_cpu, self.pipeline, self.placed = CpuTransform(given, check), None, None
        else:
            capturing, stream = capture_id(gpu.index), _stream(gpu)
            # The same config and memory serve again, so that a captured `execute` sees the new points.
            if given.problem in self._in_graphs:
                reuse: Placed | None
                pipeline, reuse, owners = self._in_graphs[given.problem]
                if self.pipeline is pipeline:
                    if not capturing and self._streams.keys() != stream.keys():
                        self._follow(list(self._streams), given.device)
                    owners += [owner for owner in self._streams.values() if owner and owner not in owners]
            else:
                pipeline = pipeline_for(given, self.wanted_config)
                reuse = self.placed if pipeline is self.pipeline and self._streams.keys() == stream.keys() else None
            placed = pipeline.set_points(given, check and not capturing, reuse)
            ordering = given.problem.deterministic or _deterministic()
            self.placed = pipeline.in_order(placed, in_place=True) if ordering else placed
            if pipeline is not self.pipeline:
                self._checked = {}
            self._on_cpu, self.pipeline, self._streams = None, pipeline, stream
            if capturing:
                self._keep_for_graph()
        if self.given is None or (self.given.problem, self.given.device) != (given.problem, given.device):
            self._checked = {}
        self.given, self._others = given, {}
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
        self.pipeline.in_graph = True
        self._in_graphs.setdefault(self.pipeline.problem, (self.pipeline, self.placed, []))
        self._kept |= {id(tensor): tensor for tensor in self.placed.tensors()}

    def snapshot(self) -> "Transform":
        """A copy that keeps the present points."""
        copy = Transform(self.wanted_config)
        copy.given, copy.pipeline, copy._on_cpu = self.given, self.pipeline, self._on_cpu
        if self.pipeline and self.placed:
            copy.placed, copy._streams = self._ready(self.pipeline).clone(), _stream(self.pipeline.gpu)
        return copy

    def coordinates(self) -> Tensor:
        """The points of a type 1 or 2 as they were given, or folded: [axis, point] in float64."""
        if self._on_cpu is not None:
            return self._on_cpu.coordinates()
        assert self.pipeline is not None
        return self.pipeline.coordinates(self._ready(self.pipeline))

    def _ready(self, pipeline: "Pipeline") -> "Placed":
        """The placed points, for use on the current stream."""
        assert self.placed is not None
        index = pipeline.gpu.index
        if capture_id(index):
            self._keep_for_graph()
        elif index >= 0 and current_stream(index) not in self._streams:
            self._follow([next(iter(self._streams))], pipeline.device)
            self._streams |= _stream(pipeline.gpu)
        return self.placed

    def _under(self, config: Config, pipeline: "Pipeline") -> "Transform | None":
        """None with graphs, whose replays may change the points."""
        if self._in_graphs or capture_id(pipeline.gpu.index):
            return None
        if config not in self._others:
            given = PointSet(pipeline.problem, tuple(self.coordinates()))
            self._others[config] = Transform(config).set_points(given, check=False)
        return self._others[config]

    def execute(self, data: Tensor, out: Tensor | None = None, adjoint: bool = False, real: bool = False) -> Tensor:
        given, pipeline = self.given, self.pipeline
        assert given is not None
        data_fits, out_fits, shape, strides, dtype, way, plain, better = self._checked.get((adjoint, real), _UNCHECKED)
        if not (data_fits(data) and out_fits(out)):
            checked = _check(given, data, out, adjoint, real)
            if pipeline and self.wanted_config is None and data.numel():
                checked = checked._replace(better=pipeline.better_config(checked.way))
            _, _, shape, strides, dtype, way, plain, better = self._checked[adjoint, real] = checked
        if better and pipeline and (other := self._under(better, pipeline)):
            return other.execute(data, out, adjoint, real)
        if _deterministic():
            way = way._replace(deterministic=True)
        direct = out is not None and plain and not -data.nbytes < data.data_ptr() - out.data_ptr() < out.nbytes
        if not plain:
            data = materialised(data).contiguous()
        result = (
            out if direct and out is not None else torch.empty_strided(shape, strides, dtype=dtype, device=data.device)
        )

        if not data.numel() or not result.numel():
            result.zero_()
        elif self._on_cpu is not None:
            self._on_cpu.execute(data, result, way)
        else:
            assert pipeline is not None
            placed = self._ready(pipeline)
            if way.deterministic and not placed.ordered and given.problem.spreads(adjoint):
                placed = pipeline.in_order(placed, in_place=False)
            (pipeline.execute_real if real or not data.is_complex() else pipeline.execute)(placed, data, result, way)
        if out is None:
            return result
        mark_changed((out,))
        return out if direct else out.copy_(result)


def _check(given: PointSet, data: Tensor, out: Tensor | None, adjoint: bool, real: bool) -> _Checked:
    problem, (item, result) = given.problem, given.shapes(adjoint)
    named = {"data": data} if out is None else {"data": data, "out": out}
    dtype = result_type(problem, data, out, real)
    same_device({"x": given.points[0], **named})
    batch, shape = batch_and_shape(problem, item, result, 0, data, out)
    if out is not None and not out.is_contiguous():
        check_output(out, shape)
    plain = all(x.is_contiguous() and not is_lazy(x) for x in named.values())
    strides = tuple(math.prod(max(1, size) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    way = Way(math.prod(batch), adjoint, problem.deterministic)
    return _Checked(guard(data), guard(out), shape, strides, dtype, way, plain)
