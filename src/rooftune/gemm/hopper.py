"""The matrix product for Hopper: persistent, warp-specialised, on TMA and wgmma.

One producer warp fills a ring of shared-memory stages by TMA. Up to three consumer warpgroups each multiply
their own rows of the tile. They wait for each other only through the ring, so one's epilogue overlaps the
others' products.

Tiles that would leave SMs idle in the last wave can be shared: their steps are laid end to end and cut into equal
stretches. Where the cuts fall on the tiles' ends that is split-K, and elsewhere it is stream-K.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from rooftune.core import toolchain
from rooftune.core.device import await_previous_kernel, sum_parts
from rooftune.gemm.blocks import block, opened
from rooftune.gemm.epilogue import activated, row_of, summed
from rooftune.gemm.halves import LOW, unscaled
from rooftune.gemm.hopper_loads import advance, assignment, place_of, produce, turns
from rooftune.gemm.tiling import tile_position

_, tma_store = toolchain.gluon_copies()


@gluon.jit
def _matrix(slot: gl.shared_memory_descriptor, TRANSPOSED: gl.constexpr) -> gl.shared_memory_descriptor:
    """A TMA tile without its batch axis, and the right way up."""
    matrix = slot.reshape([slot.shape[1], slot.shape[2]])
    if TRANSPOSED:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def _multiply(ring: gl.tuple, cursor: gl.tuple, steps: gl.tuple, TILE: gl.constexpr, WHICH: gl.constexpr) -> gl.tuple:
    """This consumer's rows of a tile over some steps, and the ring's stage and phase after them."""
    a_slots, b_slots, full, empty = ring
    stage, phase = cursor
    CONSUMERS: gl.constexpr = TILE[3]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TILE[1], 16])
    total = gl.full([TILE[0], TILE[1]], 0.0, gl.float32, LAYOUT)
    running, previous = hopper.warpgroup_mma_init(total), 0
    for step in range(steps[0], steps[1]):
        mbarrier.wait(full.index(stage), phase)
        x = _matrix(a_slots.index(stage * TILE[4] * CONSUMERS + WHICH), TILE[5])
        y = _matrix(b_slots.index(stage * TILE[4]), TILE[6])
        if TILE[4] == 1:
            running = hopper.warpgroup_mma(x, y, running, is_async=True)
            # With one product still in flight, the one before it has read its stage.
            running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (running,)))
        else:  # the large product leaves the tensor cores at each step, while the two small ones keep them busy
            large = hopper.warpgroup_mma(x, y, gl.zeros_like(total), use_acc=False, is_async=True)
            x_low = _matrix(a_slots.index((2 * stage + 1) * CONSUMERS + WHICH), TILE[5])
            running = hopper.warpgroup_mma(x_low, y, running, is_async=True)
            running = hopper.warpgroup_mma(x, _matrix(b_slots.index(2 * stage + 1), TILE[6]), running, is_async=True)
            total += hopper.warpgroup_mma_wait(2, (large,))
        mbarrier.arrive(empty.index(previous), pred=step > steps[0])
        previous = stage
        stage, phase = advance(stage, phase, full.shape[0])
    last = hopper.warpgroup_mma_wait(0, (running,))
    mbarrier.arrive(empty.index(previous))
    return last if TILE[4] == 1 else total + last * LOW, (stage, phase)


@gluon.jit
def _store(
    c: gl.tensor,
    out: gl.tuple,
    staging: gl.tuple,
    values: gl.tensor,
    origin: gl.tuple,
    COLUMN: gl.constexpr,
    C: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    """Write a consumer's rows in strips through shared memory. C is the form of an output that TMA cannot write."""
    WIDTH: gl.constexpr = values.shape[1]
    if c.block_type.shape[2] < WIDTH:
        left, right = gl.split(values.reshape(values.shape[0], 2, WIDTH // 2).permute(0, 2, 1))
        _store(c, out, staging, left, origin, COLUMN, C, ACTIVATION)
        _store(c, out, staging, right, origin, COLUMN + WIDTH // 2, C, ACTIVATION)
    elif C is None:
        buffer = staging[COLUMN // WIDTH % len(staging)]
        tma.store_wait(len(staging) - 1)
        _matrix(buffer, False).store(activated(values, ACTIVATION).to(c.dtype))
        hopper.fence_async_shared()
        tma_store(c, [origin[0], origin[1], origin[2] + COLUMN], buffer)
    else:
        LANES: gl.constexpr = min(32, WIDTH // C[0])
        BY_ROW: gl.constexpr = gl.BlockedLayout([1, C[0]], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
        strip = _matrix(staging[COLUMN // WIDTH % len(staging)], False)
        strip.store(activated(values, ACTIVATION).to(c.dtype))
        rows = origin[1] + gl.arange(0, values.shape[0], gl.SliceLayout(1, BY_ROW))
        pointers, inside = block(out, rows, origin[2] + COLUMN + gl.arange(0, WIDTH, gl.SliceLayout(0, BY_ROW)), C)
        gl.store(pointers, strip.load(BY_ROW), inside)


@gluon.jit
def _gather(
    total: gl.tensor, tile: gl.tensor, work: gl.tuple, scratch: gl.tuple, TILE: gl.constexpr, WHICH: gl.constexpr
) -> gl.tuple:
    """Hand in this program's part of a shared tile. The last to do so gets the sum, and True."""
    counters, partials = scratch
    shared, sharers, steps = work[0] - work[1], work[2], work[3]
    tile -= work[1]
    first = ((tile * steps + 1) * sharers - 1) // (shared * steps)
    last = ((tile + 1) * steps * sharers - 1) // (shared * steps)
    streaming = sharers % shared != 0
    slot = first + gl.where(streaming, tile, 0)  # under stream-K a program may hand in two parts
    # wgmma's layout, as [16 rows, 8 columns, lane, value]: a lane's four values lie together, and so do a warp's.
    M: gl.constexpr = TILE[0] // 16
    N: gl.constexpr = TILE[1] // 8
    flat = total.reshape(M, 2, 8, N, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(TILE[0] * TILE[1])
    slots = partials + (slot * TILE[3] + WHICH) * flat.shape[0] + gl.arange(0, flat.shape[0], flat.type.layout)
    counter = counters + tile * TILE[3] + WHICH
    mine, parts = gl.program_id(0) - first, last - first + 1
    flat, ready = sum_parts(flat, slots, TILE[3] * flat.shape[0], mine, parts, counter, streaming, 1)
    summed_up = flat.reshape(M, N, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(TILE[0], TILE[1])
    return gl.convert_layout(summed_up, total.type.layout), ready


@gluon.jit
def _consume(
    c_tiles: gl.tensor,
    staging: gl.tuple,
    common: gl.tuple,
    FORM: gl.constexpr,
    ACTIVATION: gl.constexpr,
    WHICH: gl.constexpr,
) -> None:
    TILE: gl.constexpr = FORM[0]
    SPLIT: gl.constexpr = FORM[1]
    C: gl.constexpr = FORM[2]
    BY_TMA: gl.constexpr = FORM[3]
    EPILOGUE: gl.constexpr = FORM[4]
    BY_LANE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    ring, work, scratch, halves, ending = common
    c, c_view, c_places, bias, bias_view, alpha, beta = ending
    stage, phase = 0, 0
    if EPILOGUE[2] == "by column":  # any other access to memory comes after a load that the producer has made
        await_previous_kernel(True)
    for turn in range(turns(work, SPLIT)):
        tile, first, last = assignment(turn, work, SPLIT)
        item, row, column = tile_position(tile, work[4], work[5], work[6])
        origin = (place_of(item, c_places), (row * TILE[3] + WHICH) * TILE[0], column * TILE[1])
        biases = opened(bias, bias_view, item, 1)
        # Fetched now, a value or two for each lane, so that the epilogue does not wait for memory.
        bias_row = row_of(biases, origin[2] + gl.arange(0, TILE[1], BY_LANE), EPILOGUE)
        total, cursor = _multiply(ring, (stage, phase), (first, last), TILE, WHICH)
        stage, phase = cursor
        rows = origin[1] + gl.arange(0, TILE[0], gl.SliceLayout(1, total.type.layout))
        columns = origin[2] + gl.arange(0, TILE[1], gl.SliceLayout(0, total.type.layout))
        ready = True
        if SPLIT:  # noqa: SIM102  (one test is for the compiler, and one for the GPU)
            if last - first < work[3]:
                total, ready = _gather(total, tile, work, scratch, TILE, WHICH)
        if TILE[4] == 2:
            a_summary, b_summary, doubts, sizes, a_batched, b_batched = halves
            ready &= origin[1] < sizes[0]
            if ready:
                total, doubtful = unscaled(
                    total, rows, columns, (a_summary, item * a_batched, b_summary, item * b_batched), sizes
                )
                gl.store(
                    doubts + (item * gl.cdiv(sizes[0], TILE[0]) + row * TILE[3] + WHICH) * work[5] + column, doubtful
                )
                ready = doubtful == 0
        if ready:
            out = opened(c, c_view, item, C[0])
            spread = gl.convert_layout(bias_row, columns.type.layout)
            total = summed(total, rows, columns, out, (biases, spread), (alpha, beta), C, EPILOGUE)
            _store(c_tiles, out, staging, total, origin, 0, None if BY_TMA else C, ACTIVATION)
    tma.store_wait(0)


@gluon.jit
def _staging(c: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tuple:
    """Two buffers where there are two strips, so that one fills while TMA drains the other."""
    buffers: gl.tuple = (gl.allocate_shared_memory(c.dtype, c.block_type.shape, c.layout),)
    if c.block_type.shape[2] < BLOCK_N:
        buffers += (gl.allocate_shared_memory(c.dtype, c.block_type.shape, c.layout),)
    return buffers


@gluon.jit(
    do_not_specialize=[
        "m",
        "n",
        "k",
        "a_batched",
        "b_batched",
        "tiles",
        "whole",
        "sharers",
        "steps",
        "tiles_m",
        "tiles_n",
        "group",
    ]
)
def hopper_matmul(
    a: gl.tensor,
    b: gl.tensor,
    c_tiles: gl.tensor,
    c: gl.tensor,
    bias: gl.tensor,
    counters: gl.tensor,
    partials: gl.tensor,
    a_summary: gl.tensor,
    b_summary: gl.tensor,
    doubts: gl.tensor,
    alpha: gl.float64,
    beta: gl.float64,
    places: gl.tuple,
    c_view: gl.tuple,
    bias_view: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    a_batched: gl.tensor,
    b_batched: gl.tensor,
    C: gl.constexpr,
    EPILOGUE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    tiles: gl.tensor,
    whole: gl.tensor,
    sharers: gl.tensor,
    steps: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    group: gl.tensor,
    TILE: gl.constexpr,
    STAGES: gl.constexpr,
    SPLIT: gl.constexpr,
    BY_TMA: gl.constexpr,
) -> None:
    """The first `whole` tiles go to one program each, and `sharers` programs share the rest.

    `places` holds a table each for a, b and c, which is empty unless the matrices are separate buffers.
    """
    SLOTS: gl.constexpr = STAGES * TILE[4]
    a_slots = gl.allocate_shared_memory(a.dtype, [SLOTS * TILE[3]] + a.block_type.shape, a.layout)  # noqa: RUF005
    b_slots = gl.allocate_shared_memory(b.dtype, [SLOTS] + b.block_type.shape, b.layout)  # noqa: RUF005
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    warmed = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), TILE[3])
    mbarrier.init(warmed, 1)
    hopper.fence_async_shared()
    operands, ring = (a, b, a_batched, b_batched, places[0], places[1]), (a_slots, b_slots, full, empty)
    work, scratch = (tiles, whole, sharers, steps, tiles_m, tiles_n, group), (counters, partials)
    halves = (a_summary, b_summary, doubts, (m, n, k), a_batched, b_batched)
    common = (ring, work, scratch, halves, (c, c_view, places[2], bias, bias_view, alpha, beta))
    FORM: gl.constexpr = (TILE, SPLIT, C, BY_TMA, EPILOGUE)
    first = _staging(c_tiles, TILE[1])
    if TILE[3] == 1:
        gl.warp_specialize(
            [
                (_consume, (c_tiles, first, common, FORM, ACTIVATION, 0)),
                (produce, (operands, ring, warmed, work, TILE, SPLIT)),
            ],
            [1],
            [40],
        )
    elif TILE[3] == 3:
        second, third = _staging(c_tiles, TILE[1]), _staging(c_tiles, TILE[1])
        gl.warp_specialize(
            [
                (_consume, (c_tiles, first, common, FORM, ACTIVATION, 0)),
                (_consume, (c_tiles, second, common, FORM, ACTIVATION, 1)),
                (_consume, (c_tiles, third, common, FORM, ACTIVATION, 2)),
                (produce, (operands, ring, warmed, work, TILE, SPLIT)),
            ],
            [4, 4, 1],
            [152, 152, 56],
        )
    else:
        second = _staging(c_tiles, TILE[1])
        gl.warp_specialize(
            [
                (_consume, (c_tiles, first, common, FORM, ACTIVATION, 0)),
                (_consume, (c_tiles, second, common, FORM, ACTIVATION, 1)),
                (produce, (operands, ring, warmed, work, TILE, SPLIT)),
            ],
            [4, 1],
            [232, 40],
        )
