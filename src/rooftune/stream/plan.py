"""From a call's tensors and a config to a function that launches the right kernel."""

from collections.abc import Callable, Sequence

import torch

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Pointer, bind
from rooftune.core.shortcut import Bare
from rooftune.core.space import Config
from rooftune.core.views import Shape, collapse, extent, extent_bytes, mark_changed
from rooftune.core.workspace import COUNTER_BYTES, workspace
from rooftune.stream.space import Problem, block_size, dot_programs

Tensor = torch.Tensor
Plan = Callable[[Tensor, Tensor, float, Tensor | None, int, int, int], Tensor]
"""Takes x, y, the scalar, out, and the addresses of x, y and out."""


def _walk(views: Sequence[Tensor], block: int) -> tuple[Shape, tuple[Shape, ...], bool]:
    """Sizes and strides that visit the first view in memory order, and whether offsets need 64 bits."""
    shape = views[0].shape
    order = sorted(range(len(shape)), key=lambda axis: -views[0].stride()[axis])
    sizes, strides = collapse([shape[i] for i in order], *([view.stride(i) for i in order] for view in views))
    reach = max(views[0].numel(), *(extent(sizes, steps) for steps in strides))
    return sizes, strides, reach + block >= 1 << 31


def _pointer(tensor: Tensor) -> Pointer:
    return Pointer(tensor.dtype, tensor.data_ptr() % 16 == 0)


def bare_elementwise(problem: Problem, gpu: Gpu, config: Config, x: Tensor, y: Tensor, out: Tensor | None) -> Bare:
    from rooftune.stream.kernels import elementwise

    target = torch.empty_like(x, device="meta") if out is None else out
    block = block_size(config, x.dtype)
    sizes, strides, wide = _walk((target, x, y), block)
    launch = bind(
        elementwise,
        gpu,
        -(-problem.elements // block),
        (_pointer(target), _pointer(x), _pointer(y), 0.0),
        *(problem.elements, sizes, *strides),
        *(problem.kind, block, wide, gpu.hopper),
        num_warps=config["warps"],
        launch_pdl=gpu.hopper,
    )
    return Bare(launch, target, (strides[1] == strides[0], strides[2] == strides[0]))


def elementwise_plan(bare: Bare, x: Tensor, y: Tensor, out: Tensor | None) -> Plan:
    launch, _, (x_in_step, y_in_step) = bare
    if out is None:

        def allocating(x: Tensor, y: Tensor, s: float, out: Tensor | None, at_x: int, at_y: int, at_out: int) -> Tensor:
            out = torch.empty_like(x)
            launch(out.data_ptr(), at_x, at_y, s)
            return out

        return allocating

    out_bytes, x_bytes, y_bytes = extent_bytes(out), extent_bytes(x), extent_bytes(y)

    def writing(x: Tensor, y: Tensor, s: float, out: Tensor | None, at_x: int, at_y: int, at_out: int) -> Tensor:
        assert out is not None
        # An input may be the output itself. Any other overlap would be read after it is written.
        if -x_bytes < at_x - at_out < out_bytes and not (x_in_step and at_x == at_out):
            x = _set_aside(x)
            at_x = x.data_ptr()
        if -y_bytes < at_y - at_out < out_bytes and not (y_in_step and at_y == at_out):
            y = _set_aside(y)
            at_y = y.data_ptr()
        launch(at_out, at_x, at_y, s)
        mark_changed((out,))
        return out

    return writing


def _set_aside(tensor: Tensor) -> Tensor:
    """A copy with the same strides, so that the same plan can read it."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,)).clone()


def bare_dot(problem: Problem, gpu: Gpu, config: Config, x: Tensor, y: Tensor, out: Tensor | None) -> Bare:
    from rooftune.stream.kernels import dot

    block, dtype = block_size(config, x.dtype), problem.result_dtype()
    sizes, strides, wide = _walk((x, y), block) if problem.elements else ((1,), ((1,), (1,)), False)
    launch = bind(
        dot,
        gpu,
        dot_programs(config, gpu, problem),
        (Pointer(dtype, False), _pointer(x), _pointer(y), Pointer(torch.int32), Pointer(torch.float64)),
        *(problem.elements, sizes, *strides),
        *(block, wide, gpu.hopper),
        num_warps=config["warps"],
        launch_pdl=gpu.hopper,
    )

    def with_workspace(at_out: int, at_x: int, at_y: int, s: float) -> None:
        scratch = workspace(gpu)
        counter = scratch.data_ptr()
        launch(at_out, at_x, at_y, counter, counter + COUNTER_BYTES)

    return Bare(with_workspace, torch.empty((), dtype=dtype, device="meta"))


def dot_plan(bare: Bare, x: Tensor, y: Tensor, out: Tensor | None) -> Plan:
    launch, dtype, device = bare.launch, bare.result.dtype, x.device

    def run(x: Tensor, y: Tensor, s: float, out: Tensor | None, at_x: int, at_y: int, at_out: int) -> Tensor:
        if out is None:
            out = torch.empty_strided((), (), dtype=dtype, device=device)
        else:
            mark_changed((out,))
        launch(out.data_ptr(), at_x, at_y, s)
        return out

    return run
