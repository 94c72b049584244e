"""Run the NUFFT's Gluon kernels in Triton's interpreter, which has no Gluon.

A Gluon program means the same whatever its layouts. So layouts are dropped here, shared memory is a variable,
and the few lines of PTX are done in NumPy. This checks the kernels' logic and precision, not their machine code.
"""

import types

import numpy as np
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.runtime import interpreter


def _tensor(data, dtype):
    data = np.ascontiguousarray(data, interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _data(x):
    return x.handle.data.astype(np.float64)


def _half(x):
    return x.astype(np.float16).astype(np.float64)


def _assembly(text, constraints, arguments, dtype, *rest):
    values = [_data(x) for x in arguments]
    if text.startswith(("cvt", "mul")):
        return _tensor(values[0] * (values[1] if len(values) > 1 else 1), tl.float16)
    if len(values) == 1:
        high = _half(values[0])
        low = values[0] - high
    else:
        x_high, x_low, y_high, y_low = values
        high = _half(x_high * y_high)
        low = _half(_half(x_high * y_high - high) + x_high * y_low) + x_low * y_high
    return _tensor(high, tl.float16), _tensor(low, tl.float16)


class _Shared:
    def __init__(self, dtype, shape, layout, value):
        self.load = lambda layout: value


class _Language(types.ModuleType):
    """Triton's language, looked up on each use since the interpreter patches it for each launch."""

    warps = 1
    allocate_shared_memory = _Shared
    inline_asm_elementwise = staticmethod(_assembly)

    def __getattr__(self, name):
        return (lambda *arguments: None) if name.endswith("Layout") else getattr(tl, name)

    def num_warps(self):
        return self.warps

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def zeros(self, shape, dtype, layout):
        return tl.zeros(shape, dtype)

    def full(self, shape, value, dtype, layout=None):
        return tl.full(shape, value, dtype)

    def convert_layout(self, value, layout):
        return value


def _with_boolean_mask(method, place):
    """The interpreter types some masks as int32, which its own loads and stores refuse from 3.9 on."""

    def mended(*args, **kwargs):
        mask = interpreter.TensorHandle(args[place].data.astype(bool), tl.int1)
        return method(*args[:place], mask, *args[place + 1 :], **kwargs)

    return mended


def install():
    """Call before the kernels are imported."""
    language, jit = _Language("gl"), gluon.jit
    gluon.jit = triton.jit
    try:
        from rooftune.nufft import circulant, halves, tile_interpolate, tile_parts, tile_spread, tiles
    finally:
        gluon.jit = jit
    tl.block_type.layout = None
    normalise = triton.runtime.jit._normalize_ty  # the interpreter knows a constexpr by the text "tl.constexpr"
    triton.runtime.jit._normalize_ty = lambda kind: normalise(tl.constexpr if kind == "gl.constexpr" else kind)
    for module in (halves, tile_parts, tile_spread, tile_interpolate, circulant):
        module.gl, module.tl = language, tl
    halves.mma_v2 = halves.multiply_add = lambda a, b, total: _tensor(_data(a) @ _data(b) + _data(total), total.dtype)
    bind = tiles.bind

    def bind_with_warps(*arguments, **options):
        launch = bind(*arguments, **options)

        def launch_with_warps(*values):
            language.warps = options.get("num_warps", 4)
            launch(*values)

        return launch_with_warps

    tiles.bind = bind_with_warps
    builder = interpreter.InterpreterBuilder
    for name, place in (("create_masked_load", 2), ("create_masked_store", 3), ("create_atomic_rmw", 4)):
        setattr(builder, name, _with_boolean_mask(getattr(builder, name), place))
