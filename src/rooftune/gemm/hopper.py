"""The half-precision matrix product for Hopper: persistent, warp-specialised, on TMA and wgmma.

One producer warp fills a ring of shared-memory stages by TMA. One or two consumer warpgroups each multiply
their own rows of the tile. They wait for each other only through the ring, so one's epilogue overlaps the
other's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from rooftune.core import toolchain
from rooftune.core.device import await_previous_kernel
from rooftune.core.gpu import Gpu
from rooftune.core.launch import Launch, Tiles, bind
from rooftune.core.space import Config
from rooftune.gemm.problem import Operand, Problem
from rooftune.gemm.space import STORE_COLUMNS, hopper_consumers
from rooftune.gemm.tiling import tile_position

tma_load, tma_store = toolchain.gluon_copies()


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wrapped = stage == STAGES - 1
    return gl.where(wrapped, 0, stage + 1), gl.where(wrapped, phase ^ 1, phase)


@gluon.jit
def _matrix(slot: gl.shared_memory_descriptor, TRANSPOSED: gl.constexpr) -> gl.shared_memory_descriptor:
    """A TMA tile without its batch axis, and the right way up."""
    matrix = slot.reshape([slot.shape[1], slot.shape[2]])
    if TRANSPOSED:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def _load_stage(
    operands: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    arrival: gl.shared_memory_descriptor,
    position: gl.tuple,
    k: gl.tensor,
    TILE: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> None:
    a, b, a_batched, b_batched = operands
    item, row, column = position
    ROWS: gl.constexpr = TILE[0]
    CONSUMERS: gl.constexpr = TILE[3]
    mbarrier.expect(arrival, (CONSUMERS * ROWS + TILE[1]) * TILE[2] * 2)
    for i in gl.static_range(CONSUMERS):
        m = (row * CONSUMERS + i) * ROWS
        a_origin = [item * a_batched, k, m] if A_TRANSPOSED else [item * a_batched, m, k]
        tma_load(a, a_origin, arrival, ring[0].index(stage * CONSUMERS + i))
    n = column * TILE[1]
    tma_load(b, [item * b_batched, n, k] if B_TRANSPOSED else [item * b_batched, k, n], arrival, ring[1].index(stage))


@gluon.jit
def _produce(
    operands: gl.tuple,
    ring: gl.tuple,
    warmed: gl.shared_memory_descriptor,
    work: gl.tuple,
    TILE: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> None:
    _, _, full, empty = ring
    tiles, tiles_m, tiles_n, group, steps = work
    LAST: gl.constexpr = full.shape[0] - 1
    # While the previous kernel drains, fetch the first step and throw it away, as it may be out of date.
    # The descriptors and the lines are then in the caches when the real load asks for them.
    position = tile_position(gl.program_id(0), tiles_m, tiles_n, group)
    _load_stage(operands, ring, gl.to_tensor(LAST), warmed, position, 0, TILE, A_TRANSPOSED, B_TRANSPOSED)
    await_previous_kernel(True)
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        for step in range(steps):
            mbarrier.wait(warmed, 0, pred=stage == LAST)
            mbarrier.wait(empty.index(stage), phase)
            k = step * TILE[2]
            _load_stage(operands, ring, stage, full.index(stage), position, k, TILE, A_TRANSPOSED, B_TRANSPOSED)
            stage, phase = _advance(stage, phase, full.shape[0])
        position = tile_position(gl.minimum(tile + gl.num_programs(0), tiles - 1), tiles_m, tiles_n, group)
    mbarrier.wait(warmed, 0)


@gluon.jit
def _store(c: gl.tensor, staging: gl.tuple, values: gl.tensor, origin: gl.tuple, COLUMN: gl.constexpr) -> None:
    """Write a consumer's rows a strip at a time, filling one staging buffer while TMA drains the other."""
    WIDTH: gl.constexpr = values.shape[1]
    if c.block_type.shape[2] < WIDTH:
        left, right = gl.split(values.reshape(values.shape[0], 2, WIDTH // 2).permute(0, 2, 1))
        _store(c, staging, left, origin, COLUMN)
        _store(c, staging, right, origin, COLUMN + WIDTH // 2)
    else:
        buffer = staging[COLUMN // WIDTH % len(staging)]
        tma.store_wait(len(staging) - 1)
        _matrix(buffer, False).store(values)
        hopper.fence_async_shared()
        tma_store(c, [origin[0], origin[1], origin[2] + COLUMN], buffer)


@gluon.jit
def _consume(
    c: gl.tensor,
    staging: gl.tuple,
    ring: gl.tuple,
    work: gl.tuple,
    TILE: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    a_slots, b_slots, full, empty = ring
    tiles, tiles_m, tiles_n, group, steps = work
    ROWS: gl.constexpr = TILE[0]
    BLOCK_N: gl.constexpr = TILE[1]
    CONSUMERS: gl.constexpr = TILE[3]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, BLOCK_N, 16])
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        item, row, column = tile_position(tile, tiles_m, tiles_n, group)
        total = hopper.warpgroup_mma_init(gl.zeros([ROWS, BLOCK_N], gl.float32, LAYOUT))
        previous = 0
        for step in range(steps):
            mbarrier.wait(full.index(stage), phase)
            x = _matrix(a_slots.index(stage * CONSUMERS + WHICH), A_TRANSPOSED)
            y = _matrix(b_slots.index(stage), B_TRANSPOSED)
            total = hopper.warpgroup_mma(x, y, total, is_async=True)
            # With one product still in flight, the one before it has read its stage.
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
            mbarrier.arrive(empty.index(previous), pred=step > 0)
            previous = stage
            stage, phase = _advance(stage, phase, full.shape[0])
        values = hopper.warpgroup_mma_wait(0, (total,))
        mbarrier.arrive(empty.index(previous))
        _store(c, staging, values.to(c.dtype), (item, (row * CONSUMERS + WHICH) * ROWS, column * BLOCK_N), 0)
    tma.store_wait(0)


@gluon.jit
def _staging(c: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = (gl.allocate_shared_memory(c.dtype, c.block_type.shape, c.layout),)
    if c.block_type.shape[2] < BLOCK_N:
        buffers = (buffers[0], gl.allocate_shared_memory(c.dtype, c.block_type.shape, c.layout))
    return buffers


@gluon.jit(do_not_specialize=["tiles", "tiles_m", "tiles_n", "group", "steps", "a_batched", "b_batched"])
def hopper_matmul(
    a: gl.tensor,
    b: gl.tensor,
    c: gl.tensor,
    tiles: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    group: gl.tensor,
    steps: gl.tensor,
    a_batched: gl.tensor,
    b_batched: gl.tensor,
    TILE: gl.constexpr,
    STAGES: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> None:
    """`TILE` holds the rows of one consumer, the tile's columns, its depth and the number of consumers."""
    CONSUMERS: gl.constexpr = TILE[3]
    a_slots = gl.allocate_shared_memory(a.dtype, [STAGES * CONSUMERS] + a.block_type.shape, a.layout)  # noqa: RUF005
    b_slots = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_type.shape, b.layout)  # noqa: RUF005
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), CONSUMERS)
    warmed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(warmed, 1)
    hopper.fence_async_shared()
    operands, ring = (a, b, a_batched, b_batched), (a_slots, b_slots, full, empty)
    work = (tiles, tiles_m, tiles_n, group, steps)
    first = _staging(c, TILE[1])
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (c, first, ring, work, TILE, A_TRANSPOSED, B_TRANSPOSED, 0)),
                (_produce, (operands, ring, warmed, work, TILE, A_TRANSPOSED, B_TRANSPOSED)),
            ],
            [1],
            [40],
        )
    else:
        second = _staging(c, TILE[1])
        gl.warp_specialize(
            [
                (_consume, (c, first, ring, work, TILE, A_TRANSPOSED, B_TRANSPOSED, 0)),
                (_consume, (c, second, ring, work, TILE, A_TRANSPOSED, B_TRANSPOSED, 1)),
                (_produce, (operands, ring, warmed, work, TILE, A_TRANSPOSED, B_TRANSPOSED)),
            ],
            [4, 1],
            [232, 40],
        )


def _tiles(problem: Problem, x: Operand, block: tuple[int, int]) -> Tiles:
    stored = x.stored
    row_stride = stored.row_stride if stored.rows > 1 else -(-stored.columns // 8) * 8
    count, step = (problem.batches, x.batch_strides[0]) if x.batch_strides[0] else (1, row_stride)
    block = block[::-1] if x.column_major else block
    return Tiles(problem.dtype, (count, stored.rows, stored.columns), (step, row_stride, 1), (1, *block))


def hopper_launch(problem: Problem, gpu: Gpu, config: Config) -> Launch:
    a, b, c = problem.a, problem.b, problem.c
    block_m, block_n, block_k = config["block_m"], config["block_n"], config["block_k"]
    consumers = hopper_consumers(config)
    rows = block_m // consumers
    tiles = problem.tiles(block_m, block_n)
    return bind(
        hopper_matmul,
        gpu,
        min(tiles, gpu.sms),
        (
            _tiles(problem, a, (rows, block_k)),
            _tiles(problem, b, (block_k, block_n)),
            _tiles(problem, c, (rows, min(block_n, STORE_COLUMNS * 64 // max(64, block_m // 2)))),
        ),
        *(tiles, -(-problem.m // block_m), -(-problem.n // block_n), config["group"], -(-problem.k // block_k)),
        *(int(a.batch_strides[0] > 0), int(b.batch_strides[0] > 0)),
        *((rows, block_n, block_k, consumers), config["stages"], a.column_major, b.column_major),
        num_warps=4,
        launch_pdl=True,
    )
