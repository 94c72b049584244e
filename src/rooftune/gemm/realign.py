"""A copy of an operand whose rows start on cache lines. A large product gains more from it than it costs."""

import triton
import triton.language as tl

from rooftune.core.device import await_previous_kernel
from rooftune.gemm.blocks import block, opened


@triton.jit(do_not_specialize=["blocks_down", "blocks_across"])
def realign(
    source: tl.tensor,
    target: tl.tensor,
    blocks_down: tl.tensor,
    blocks_across: tl.tensor,
    source_view: tl.tuple,
    target_view: tl.tuple,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Both are stored by rows. The target's are padded with zeros to whole vectors."""
    program = tl.program_id(0)
    item = program // (blocks_down * blocks_across)
    rows = program // blocks_across % blocks_down * ROWS + tl.arange(0, ROWS)
    columns = program % blocks_across * COLUMNS + tl.arange(0, COLUMNS)
    PADDED: tl.constexpr = (8, "rows")
    pointers, inside = block(opened(source, source_view, item, FORM[0]), rows, columns, FORM)
    copies, wanted = block(opened(target, target_view, item, 8), rows, columns, PADDED)
    await_previous_kernel(OVERLAP)
    tl.store(copies, tl.load(pointers, inside, 0.0), wanted)
