"""Hopper's float64 matrix instruction, for Gluon kernels.

From 3.8 Triton emits only the 8-row instruction, which Hopper runs at half the rate. So the 16-row one is written out.
Every reshape here only renames registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _registers(x: gl.tensor, WARPS: gl.constexpr) -> gl.tuple:
    """[fragment down, fragment across, lane // 4, lane % 4, register] as a tensor for each register."""
    HALF: gl.constexpr = x.shape[4] // 2
    if HALF == 0:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 1, 1], [1, 1, 8, 4], [WARPS[0], WARPS[1], 1, 1], [3, 2, 1, 0])
        return (gl.convert_layout(x.reshape(x.shape[0], x.shape[1], 8, 4), LAYOUT),)
    else:
        PAIRS: gl.constexpr = gl.BlockedLayout(
            [1, 1, 1, 1, HALF, 2], [1, 1, 8, 4, 1, 1], [WARPS[0], WARPS[1], 1, 1, 1, 1], [5, 4, 3, 2, 1, 0]
        )
        halves = x.reshape(x.shape[0], x.shape[1], 8, 4, 2, HALF).permute(0, 1, 2, 3, 5, 4)
        first, second = gl.split(gl.convert_layout(halves, PAIRS))
        return _registers(first, WARPS) + _registers(second, WARPS)


@gluon.jit
def multiply_add(a: gl.tensor, b: gl.tensor, total: gl.tensor) -> gl.tensor:
    """`total` + a·b, in the layouts of `mma_v2` with an instruction shape of [16, 8]. K is a multiple of 16."""
    M: gl.constexpr = total.shape[0] // 16
    N: gl.constexpr = total.shape[1] // 8
    K: gl.constexpr = a.shape[1]
    RUN: gl.constexpr = a.type.layout.k_width
    WARPS: gl.constexpr = total.type.layout.warps_per_cta
    a = a.reshape(M, 2, 8, K // (4 * RUN), 4, RUN).permute(0, 2, 4, 3, 5, 1).reshape(M, 1, 8, 4, K // 2)
    b = b.reshape(K // (4 * RUN), 4, RUN, N, 8).permute(3, 4, 1, 0, 2).reshape(1, N, 8, 4, K // 4)
    c = total.reshape(M, 2, 8, N, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(M, N, 8, 4, 4)
    x, y = _registers(a, WARPS), _registers(b, WARPS)
    c0, c1, c2, c3 = _registers(c, WARPS)
    for k in gl.static_range(K // 16):
        c0, c1, c2, c3 = gl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {$0, $1, $2, $3},"
            " {$8, $9, $10, $11, $12, $13, $14, $15}, {$16, $17, $18, $19}, {$4, $5, $6, $7};",
            "=d,=d,=d,=d,d,d,d,d,d,d,d,d,d,d,d,d,d,d,d,d",
            (c0, c1, c2, c3) + x[8 * k : 8 * k + 8] + y[4 * k : 4 * k + 4],  # noqa: RUF005
            (gl.float64, gl.float64, gl.float64, gl.float64),
            False,
            1,
        )
    joined = gl.join(gl.join(c0, c2), gl.join(c1, c3)).permute(0, 4, 2, 1, 3, 5)
    return gl.convert_layout(joined.reshape(16 * M, 8 * N), total.type.layout)
