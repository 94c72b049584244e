"""A zero-padded circular convolution on the GPU, which never transforms or stores more of the padding than it must.

cuFFT takes the last axis, on the rows that are not zero. Along the first, one kernel pads, transforms, multiplies by
the spectrum, transforms back and crops. Either half of that kernel can take the middle axis.

Its FFT of P·Q points is one of P in each lane's registers, an exchange between the lanes, and one of Q. A complex
number is a pair of its parts, and swapping them turns an FFT into its inverse.
"""

import math
from collections.abc import Callable

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rooftune.core.gpu import Gpu
from rooftune.core.launch import Pointer, bind
from rooftune.nufft.fft import Fft, fft
from rooftune.nufft.problem import Shape
from rooftune.nufft.tile_parts import for_both_parts, with_parts

Tensor = torch.Tensor

_CHUNK = 1 << 25
"""Cells of spectra whose arrays are convolved at once, unless one has more."""

_COSINES = tuple(math.cos(math.pi * k / 32) for k in range(64))


@gluon.jit
def _times(x: gl.tuple, re: gl.tensor, im: gl.tensor) -> gl.tuple:
    return x[0] * re - x[1] * im, x[0] * im + x[1] * re


@gluon.jit
def _butterflies(values: gl.tuple, COSINES: gl.constexpr) -> gl.tuple:
    """The FFT of a tuple of up to 64 numbers."""
    HALF: gl.constexpr = len(values) // 2
    if HALF == 0:
        return values
    else:
        sums: gl.tuple = ()
        gaps: gl.tuple = ()
        for j in gl.static_range(HALF):
            x, y = values[j], values[j + HALF]
            sums += ((x[0] + y[0], x[1] + y[1]),)
            if 2 * j == HALF:
                gaps += ((x[1] - y[1], y[0] - x[0]),)
            elif j == 0:
                gaps += ((x[0] - y[0], x[1] - y[1]),)
            else:
                cosine = gl.full((), COSINES[32 * j // HALF], x[0].dtype)
                sine = gl.full((), COSINES[(32 * j // HALF + 16) % 64], x[0].dtype)
                gaps += (_times((x[0] - y[0], x[1] - y[1]), cosine, sine),)
        even, odd = _butterflies(sums, COSINES), _butterflies(gaps, COSINES)
        result: gl.tuple = ()
        for k in gl.static_range(HALF):
            result += (even[k], odd[k])
        return result


@gluon.jit
def _along_registers(x: gl.tuple, COSINES: gl.constexpr) -> gl.tuple:
    """The FFT along the last axis of [lane, column, number], which is taken apart into a tuple and put back."""
    SHAPE: gl.constexpr = x[0].shape
    values: gl.tuple = (x,)
    for level in gl.static_range(1, 7):
        if SHAPE[2] >> level:
            even: gl.tuple = ()
            odd: gl.tuple = ()
            for i in gl.static_range(len(values)):
                re = gl.split(values[i][0].reshape(SHAPE[0], SHAPE[1], SHAPE[2] >> level, 2))
                im = gl.split(values[i][1].reshape(SHAPE[0], SHAPE[1], SHAPE[2] >> level, 2))
                even += ((re[0], im[0]),)
                odd += ((re[1], im[1]),)
            values = even + odd
    values = _butterflies(values, COSINES)
    for level in gl.static_range(1, 7):
        if SHAPE[2] >> level:
            joined: gl.tuple = ()
            for i in gl.static_range(SHAPE[2] >> level):
                first, second = values[i], values[i + (SHAPE[2] >> level)]
                re = gl.join(first[0], second[0]).reshape(SHAPE[0], SHAPE[1], 1 << level)
                joined += ((re, gl.join(first[1], second[1]).reshape(SHAPE[0], SHAPE[1], 1 << level)),)
            values = joined
    return gl.convert_layout(values[0][0], x[0].type.layout), gl.convert_layout(values[0][1], x[0].type.layout)


@gluon.jit
def _exchanged(x: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    """Number i of lane j becomes number j of lane i."""
    return gl.convert_layout(x[0].permute(2, 1, 0), LAYOUT), gl.convert_layout(x[1].permute(2, 1, 0), LAYOUT)


@gluon.jit
def _indices(LANES: gl.constexpr, COLUMNS: gl.constexpr, NUMBERS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    lane = gl.arange(0, LANES, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    return lane, column, gl.arange(0, NUMBERS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]


@gluon.jit
def _load(start: gl.tensor, offsets: gl.tensor, wanted: gl.tensor, CACHE: gl.constexpr) -> gl.tuple:
    re, im = gl.split(gl.load(start + with_parts(offsets), for_both_parts(wanted), 0.0, cache_modifier=CACHE))
    return gl.convert_layout(re, offsets.type.layout), gl.convert_layout(im, offsets.type.layout)


@gluon.jit(do_not_specialize=["rows", "width", "items", "frequency_step"])
def transform_columns(
    matrices: gl.tensor,
    spectrum: gl.tensor,
    roots: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    items: gl.tensor,
    frequency_step: gl.tensor,
    COSINES: gl.constexpr,
    P: gl.constexpr,
    Q: gl.constexpr,
    COLUMNS: gl.constexpr,
    FORTH: gl.constexpr,
    BACK: gl.constexpr,
) -> None:
    """In place, on complex [plane, item, row, column]. With both ways, by a real [frequency, plane, column] between.

    With one way only, there is one matrix, and it has room for every frequency.
    """
    ROWS: gl.constexpr = gl.BlockedLayout([1, 1, P], [32 // COLUMNS, COLUMNS, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    SPECTRA: gl.constexpr = gl.BlockedLayout([1, 1, Q], [32 // COLUMNS, COLUMNS, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    item, blocks = gl.program_id(0) % items, gl.cdiv(width, COLUMNS)
    plane, first = (gl.program_id(0) // items // blocks).to(gl.int64), gl.program_id(0) // items % blocks * COLUMNS
    matrices += 2 * ((plane * items + item) * rows * width + first)
    lane, column, number = _indices(Q, COLUMNS, P, ROWS)
    row = number * Q + lane
    cells, inside = row * width + column, (number < P // 2) & (row < rows) & (first + column < width)
    low, across, high = _indices(P, COLUMNS, Q, SPECTRA)
    frequency, present = high * P + low, first + across < width

    if FORTH:
        x = _along_registers(_load(matrices, cells, inside, ".cg"), COSINES)
        x = _times(x, *_load(roots, lane * P + number, lane < Q, ""))
        x = _along_registers(_exchanged(x, SPECTRA), COSINES)
    else:
        x = _load(matrices, frequency * width + across, present, ".cg")
    if FORTH and BACK:
        factors = gl.load(spectrum + (plane * width + first) + (frequency * frequency_step + across), present, 0.0)
        x = x[0] * factors, x[1] * factors
    if BACK:
        x = _exchanged(_along_registers((x[1], x[0]), COSINES), ROWS)
        # Were the two loads of the roots alike, the compiler would keep the first's in registers.
        x = _along_registers(_times(x, *_load(roots, lane * P + number, lane < Q, ".ca")), COSINES)
        gl.store(matrices + with_parts(cells), gl.join(x[1], x[0]), for_both_parts(inside))
    else:
        gl.store(matrices + with_parts(frequency * width + across), gl.join(x[0], x[1]), for_both_parts(present))


def _lanes(size: int) -> int:
    return 1 << (size.bit_length() - 1) // 2


def _roots(size: int, real: torch.dtype, device: torch.device) -> Tensor:
    """The factors between the kernel's two FFTs, as [lane, number]."""
    lane, number = (torch.arange(n, dtype=torch.float64, device=device) for n in (_lanes(size), size // _lanes(size)))
    return torch.exp(lane.outer(number) * (-2j * math.pi / size)).to(real.to_complex())


class Convolution:
    """Of arrays of `modes`, by a real spectrum of `sizes`. The kernel takes the first `axes` axes: one or two."""

    def __init__(self, gpu: Gpu, modes: Shape, sizes: Shape, axes: int, real: torch.dtype) -> None:
        self.gpu, self.real = gpu, real
        self.modes, self.sizes = ((x[0], math.prod(x[1:-1]), x[-1]) for x in (modes, sizes))
        self.roots = [_roots(size, real, gpu.device) for size in sizes[:axes]]
        self._most_items = max(1, _CHUNK // math.prod(sizes))
        self._passes: dict[int, list[Callable[[Tensor, Tensor], None]]] = {}

    def _kernel(
        self, axis: int, planes: int, items: int, width: int, forth: bool, back: bool
    ) -> Callable[[Tensor, Tensor], None]:
        size, roots = self.sizes[axis], self.roots[axis].data_ptr()
        lanes = _lanes(size)
        columns = max(128 // lanes if size <= 512 else 0, 32 // self.real.itemsize)
        launch = bind(
            transform_columns,
            self.gpu,
            planes * items * -(-width // columns),
            [Pointer(self.real), Pointer(self.real, False), Pointer(self.real)],
            *(self.modes[axis], width, items, planes * width, _COSINES, size // lanes, lanes, columns, forth, back),
            num_warps=lanes * columns // 32,
            maxnreg=(168 if size <= 512 else 128) if self.real == torch.float32 and size <= 1024 else None,
        )
        return lambda memory, spectrum: launch(memory.data_ptr(), spectrum.data_ptr(), roots)

    def _passes_for(self, items: int) -> list[Callable[[Tensor, Tensor], None]]:
        """They work in place on [middle axis, item, first axis, last axis]."""
        (rows, height, _), (_, planes, width) = self.modes, self.sizes
        plane = items * rows * width

        def both_ways(transform: Fft) -> list[Callable[[Tensor, Tensor], None]]:
            return [lambda memory, _: transform(memory, -1), lambda memory, _: transform(memory, 1)]

        passes = [self._kernel(0, planes, items, width, True, True)]
        if planes > 1:
            forth, back = (
                [self._kernel(1, 1, 1, plane, forth, not forth) for forth in (True, False)]
                if len(self.roots) > 1
                else both_ways(fft(self.gpu, (planes,), plane, self.real, stride=plane))
            )
            passes = [forth, *passes, back]
        forth, back = both_ways(fft(self.gpu, (width,), height * items * rows, self.real))
        return [forth, *passes, back]

    def __call__(self, values: Tensor, spectrum: Tensor, out: Tensor) -> None:
        """`values` and `out` have any batch axes. `spectrum` and `out` are contiguous."""
        if values.ndim != spectrum.ndim + 1:
            shape = -1, *values.shape[-spectrum.ndim :]
            values, out = values.reshape(shape), out.view(shape)
        if len(values) > self._most_items:
            for part, target in zip(values.split(self._most_items), out.split(self._most_items), strict=True):
                self(part, spectrum, target)
            return
        items, (rows, height, length), (_, planes, width) = len(values), self.modes, self.sizes
        if items not in self._passes:
            self._passes[items] = self._passes_for(items)
        row_steps = rows * width, width, items * rows * width, 1
        padded = out.new_empty(planes * row_steps[2])
        if len(self.roots) > 1:
            padded.as_strided(
                (items, rows, height, width - length), row_steps, padded.storage_offset() + length
            ).zero_()
        else:
            padded.zero_()
        inner = padded.as_strided(values.shape, row_steps if values.ndim == 4 else (*row_steps[:2], 1))
        inner.copy_(values)
        memory = padded.view(self.real)
        for step in self._passes[items]:
            step(memory, spectrum)
        out.copy_(inner)
