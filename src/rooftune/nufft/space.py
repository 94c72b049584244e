"""The configs of a NUFFT, and the reasons against some."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rooftune.core.gpu import H100, INTERPRETER
from rooftune.nufft.accuracy import windows
from rooftune.nufft.problem import Grid, Problem, grids, held_cells

Values = Mapping[str, Any]
Test = Callable[[Values, Problem], bool]

TILES: dict[int, list[tuple[int, ...]]] = {
    1: [(16,), (32,)],
    2: [(8, 16), (16, 16), (32, 32)],
    3: [(8, 8, 16), (8, 16, 16), (16, 16, 16), (16, 16, 32)],
}

SPACE: dict[str, list] = {
    "method": ["tiles", "points", "direct"],
    "tile": [tile for tiles in TILES.values() for tile in tiles],
    "upsampling": [1.25, 1.5, 1.75, 2.0, 2.5, 3.0],
    "precision": ["float16", "float32", "float64"],
    "transforms": [1, 2, 4, 8],
    "job_points": [256, 1024, 4096],
    "step": [16, 32],
    "sort": [True, False],
}

UNUSED_BY_POINTS = {"transforms": 1, "job_points": 256, "step": 16}
UNUSED_BY_DIRECT = UNUSED_BY_POINTS | {"upsampling": 2.0, "precision": "float64", "sort": False}
DIRECT_WARPS = 4


def tile_words(config: Values) -> int:
    """The 32-bit registers that the tiles of one pass take, over all lanes."""
    return held_cells(config["tile"]) * config["transforms"] * (4 if config["precision"] == "float64" else 2)


def tile_warps(config: Values) -> int:
    """As few as keep the tiles within 128 registers a lane: each further warp repeats work and adds barriers."""
    return max(1, tile_words(config) // 4096)


def direct_shares(problem: Problem, transforms: int, to_modes: bool) -> tuple[int, int, int]:
    """The direct method's blocks of one result, the turns that each takes, and the programs that share those."""
    runs = math.prod(problem.modes[:-1]) * -(-problem.modes[-1] // 16)
    blocks, summed = (-(-size // 16) for size in (runs, problem.points)[:: 1 if to_modes else -1])
    turns = -(-summed // DIRECT_WARPS)
    # Sharing costs as much as three turns, and a tenth of one for each share. The workspace holds 256 shares.
    shares = min(256 // max(1, blocks * transforms), turns, math.isqrt(10 * turns))
    return blocks, turns, shares if shares > 1 and turns > 3 + turns / shares else 1


def _grids(problem: Problem, config: Values) -> tuple[Grid, ...]:
    return grids(problem, config) or ()


def grid_bytes(problem: Problem, config: Values) -> int:
    if config["method"] == "direct":
        return 0
    return sum(grid.cells for grid in _grids(problem, config)) * (16 if config["precision"] == "float64" else 8)


def _honours_upsampfac(config: Values, problem: Problem) -> bool:
    if problem.upsampling is None:
        return True
    *smaller, largest = SPACE["upsampling"]
    enough = (
        factor
        for factor in smaller
        if factor >= problem.upsampling and windows(problem.design_eps, problem.dim, factor, "float64", problem.stages)
    )
    return config["upsampling"] == next(enough, largest)


def _fixes_window(config: Values, problem: Problem) -> bool:
    """Plans with different numbers of points must agree on it."""
    if not problem.spread_only:
        return True
    single = problem.dtype == torch.complex64 and windows(
        problem.design_eps, problem.dim, config["upsampling"], "float32"
    )
    return config["precision"] == ("float32" if single else "float64")


def _for(method: str, test: Test) -> Test:
    return lambda config, problem: config["method"] != method or test(config, problem)


CONSTRAINTS: dict[str, Test] = {
    "the tile needs one side for each dimension": lambda config, problem: len(config["tile"]) == problem.dim,
    "tiles need sorted points": _for("tiles", lambda config, problem: config["sort"]),
    "tiles are written in Gluon, which has no interpreter": _for(
        "tiles", lambda config, problem: problem.gpu != INTERPRETER
    ),
    "float64 tiles need Hopper's float64 tensor cores": _for(
        "tiles", lambda config, problem: config["precision"] != "float64" or (problem.gpu or H100).hopper
    ),
    "a pass cannot have more transforms than the call": lambda config, problem: (
        config["transforms"] < 2 * max(1, problem.transforms)
    ),
    "the tiles of several transforms must fit in one warp's registers": _for(
        "tiles", lambda config, problem: config["transforms"] == 1 or tile_warps(config) == 1
    ),
    "the points method has no float16 arithmetic": _for(
        "points", lambda config, problem: config["precision"] != "float16"
    ),
    f"the points method has no passes, jobs or steps, and takes {UNUSED_BY_POINTS}": _for(
        "points", lambda config, problem: all(config[name] == value for name, value in UNUSED_BY_POINTS.items())
    ),
    "the direct method is for types 1 and 2, with up to 2^22 modes and 2^30 pairs of a mode and a point": _for(
        "direct",
        lambda _, problem: (
            problem.type != 3
            and not problem.spread_only
            and max(math.prod(problem.modes), problem.points >> 4) <= 1 << 22
            and math.prod(problem.modes) * problem.points <= 1 << 30
        ),
    ),
    f"the direct method has no grid, and takes {UNUSED_BY_DIRECT}": _for(
        "direct", lambda config, problem: all(config[name] == value for name, value in UNUSED_BY_DIRECT.items())
    ),
    "unsorted points have no bins, and take the smallest tile": lambda config, problem: (
        config["sort"] or config["tile"] == TILES[problem.dim][0]
    ),
    "gpu_spreadinterponly shows the window, so the precision must be the data's if that reaches eps": _fixes_window,
    "upsampfac was given: the upsampling must be the least at or above it that reaches eps": _honours_upsampfac,
    "no window reaches eps with this upsampling and precision": lambda config, problem: bool(_grids(problem, config)),
    "the window must fit in the tile, and the tile in the grid": _for(
        "tiles",
        lambda config, problem: all(
            grid.window.width <= side <= size
            for grid in _grids(problem, config)
            for side, size in zip(grid.tile, grid.shape, strict=True)
        ),
    ),
    "the bins must number less than 2^30": lambda config, problem: (
        not config["sort"] or all(math.prod(grid.bins) < 1 << 30 for grid in _grids(problem, config))
    ),
}
