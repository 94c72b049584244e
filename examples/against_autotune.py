"""Tune one plain Triton matmul with rooftune and with `triton.autotune`, each from a cold compile cache.

Usage: against_autotune.py [BUDGET] [--bound]. With --bound, autotune stops once it has taken twice as long.
"""

import os
import signal
import sys
import tempfile
import time

import torch
import triton
import triton.language as tl

import rooftune

SIZE = 4096


@triton.jit
def matmul_kernel(a, b, c, SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr):
    row, column = tl.swizzle2d(
        tl.program_id(0) // (SIZE // N), tl.program_id(0) % (SIZE // N), SIZE // M, SIZE // N, GROUP
    )
    rows, columns, depth = row * M + tl.arange(0, M)[:, None], column * N + tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, SIZE, K):
        total = tl.dot(
            tl.load(a + rows * SIZE + k + depth[None, :]), tl.load(b + (k + depth[:, None]) * SIZE + columns), total
        )
    tl.store(c + rows * SIZE + columns, total)


def fits(config):
    shared = config["num_stages"] * (config["M"] + config["N"]) * config["K"] * 2
    return shared <= 227 << 10 and config["M"] * config["N"] <= 4096 * config["num_warps"]


def grid(config):
    return (SIZE // config["M"] * (SIZE // config["N"]),)


@rooftune.op(
    space={
        "M": [64, 128, 256],
        "N": [64, 128, 256],
        "K": [32, 64, 128],
        "GROUP": [1, 8],
        "num_warps": [4, 8],
        "num_stages": [2, 3, 4],
    },
    constraints={"the tile must fit in shared memory and in registers": fits},
    reference=lambda a, b: a @ b,
)
def matmul(a, b, *, config):
    c = torch.empty_like(a)
    matmul_kernel[grid(config)](a, b, c, SIZE, **config)
    return c


def autotune(a, b, configs, limit):
    """How many configs `triton.autotune` got through."""
    begun = set()
    candidates = [
        triton.Config(
            {name: c[name] for name in ("M", "N", "K", "GROUP")},
            c["num_warps"],
            c["num_stages"],
            pre_hook=lambda _, c=c: begun.add(c),
        )
        for c in configs
    ]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        triton.autotune(candidates, key=[])(matmul_kernel)[grid](a, b, torch.empty_like(a), SIZE)
        signal.alarm(0)
    except KeyboardInterrupt:
        pass
    return len(begun)


def main(budget, bound):
    a, b = torch.randn(2, SIZE, SIZE, dtype=torch.float16, device="cuda")
    configs = list(filter(fits, matmul.space))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ROOFTUNE_HOME=f"{folder}/home", TRITON_CACHE_DIR=f"{folder}/ours")
        start = time.monotonic()
        tuned = rooftune.tune(matmul, a, b, budget=budget)
        ours = time.monotonic() - start
        print(f"rooftune: {ours:.1f} s for {len(tuned.trials)} of {len(configs)} configs, and chose {tuned.config}")

        os.environ["TRITON_CACHE_DIR"] = f"{folder}/theirs"
        start = time.monotonic()
        reached = autotune(a, b, configs, 2 * ours * bound)
        print(f"triton.autotune: {time.monotonic() - start:.1f} s for {reached} of {len(configs)} configs")

        os.environ["TRITON_CACHE_DIR"] = f"{folder}/ours"
        whole = rooftune.tune(matmul, a, b, budget=600)
        matmul.peers = {"best": rooftune.Peer(lambda a, b: matmul(a, b, config=whole.config))}
        ratio = rooftune.bench(matmul, a, b, config=tuned.config).ratio
        print(f"the choice runs at {ratio} of the best of all {len(whole.trials)}, {whole.config}")


if __name__ == "__main__":
    main(float(next((word for word in sys.argv[1:] if word != "--bound"), 30)), "--bound" in sys.argv)
