"""The example of docs/tuning.md: a Triton softmax, from declaration to tuned. Usage: softmax.py [SECONDS]"""

import sys

import torch
import triton
import triton.language as tl

import rooftune


@triton.jit
def softmax_kernel(x, out, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * columns + column, (row < rows) & (column < columns), -1e30)
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(out + row * columns + column, weights / tl.sum(weights, 1)[:, None], (row < rows) & (column < columns))


@rooftune.op(
    space={"ROWS": [1, 2, 4, 8, 16], "BLOCK": [256, 1024, 4096], "num_warps": [1, 2, 4, 8]},
    reference=lambda x: torch.softmax(x, 1),
    constraints={"a block must hold a whole row": lambda config, x: config["BLOCK"] >= x.shape[1]},
    peers={"torch": lambda x: torch.softmax(x, 1)},
    cost=lambda x: rooftune.Cost(bytes=2 * x.nbytes),
    cases={"wide": lambda: torch.randn(16384, 1000)},
    checks={"ragged": lambda: torch.randn(13, 200)},
)
def softmax(x, *, config):
    out = torch.empty_like(x)
    softmax_kernel[(triton.cdiv(len(x), config["ROWS"]),)](x, out, *x.shape, **config)
    return out


if __name__ == "__main__":
    x = torch.randn(16384, 1000, device="cuda" if torch.cuda.is_available() else "cpu")
    if x.is_cuda:
        print(rooftune.tune(softmax, x, budget=float(sys.argv[1]) if sys.argv[1:] else 30))
        print(rooftune.bench(softmax, x))
    print(rooftune.explain(softmax, x))
