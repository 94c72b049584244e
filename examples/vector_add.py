"""A Triton kernel of your own, declared as an op.

rooftune check examples/vector_add.py
rooftune bench examples/vector_add.py
rooftune tune examples/vector_add.py
"""

import torch
import triton
import triton.language as tl

import rooftune


@triton.jit
def add_kernel(x, y, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@rooftune.op(
    space={"BLOCK": [128, 256, 1024, 4096], "num_warps": [2, 4, 8]},
    reference=lambda x, y: x + y,
    constraints={"each thread needs an element": lambda config: config["BLOCK"] >= 32 * config["num_warps"]},
    peers={"torch": torch.add},
    cost=lambda x, y: rooftune.Cost(bytes=3 * x.nbytes),
    cases={"large": lambda: (torch.randn(1 << 26), torch.randn(1 << 26))},
    checks={"ragged": lambda: (torch.randn(5003), torch.randn(5003))},
)
def add(x, y, *, config):
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), config["BLOCK"]),)](x, y, out, x.numel(), **config)
    return out
