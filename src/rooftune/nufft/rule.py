"""The default rule: the valid config with the least modelled time.

The model's constants are picoseconds, fitted to sweeps on an H200. Only their ratios matter, and they are much
the same on other cards, apart from float64 arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from rooftune.core.gpu import H100, Gpu
from rooftune.core.keys import bucket
from rooftune.core.space import ConfigError, first_refusal
from rooftune.nufft.problem import Grid, Problem, grids, held_cells
from rooftune.nufft.space import (
    CONSTRAINTS,
    SPACE,
    TILES,
    UNUSED_BY_DIRECT,
    UNUSED_BY_POINTS,
    Values,
    direct_shares,
    grid_bytes,
    tile_warps,
    tile_words,
)

_PER_CELL_OF_PRODUCT = {"float16": 0.017, "float32": 0.045, "float64": 0.098}
_LAUNCHES_SAVED = 1.8e7
"""What the host spends on the four more launches of a method with a grid."""
PLACING_AGAIN = 3e8
"""What it takes to read a few placed points back, and sort them for another config."""
_FEW_MODES = 1 << 16
"""Up to here an FFT's exact size hardly matters, so close sizes share the rule's work, which takes far longer."""
_SHARE_OF_SETPTS = 0.25
"""A plan is run a few times for each set of points, or once, or very often."""


def _float64_slowdown(config: Values, gpu: Gpu) -> float:
    """Other cards have one float64 unit in 32 or 64."""
    return 1 if gpu.fast_float64 or config["precision"] != "float64" else 20


def _occupied_bins(grid: Grid, count: int) -> float:
    bins = math.prod(grid.bins)
    return -bins * math.expm1(-count / bins)


def _tiles_time(config: Values, grid: Grid, count: int, spread: bool) -> float:
    """Arithmetic and tile traffic overlap, but not fully."""
    cells, bins = held_cells(grid.tile), _occupied_bins(grid, count)
    double = config["precision"] == "float64"
    windows = (0.075 if double else 0.05) * sum(grid.tile) * (grid.window.width + 7) / config["transforms"]
    per_point = (windows + _PER_CELL_OF_PRODUCT[config["precision"]] * cells) * (1 if spread or double else 0.75)
    arithmetic = (count + bins * config["step"] / 2) * per_point + bins * 250 / config["transforms"]
    traffic = bins * math.prod(grid.tile) * (4.6 if spread else 1.3) * (2.3 if double else 1)
    return math.cbrt(arithmetic**3 + traffic**3) if spread else arithmetic + traffic


def _points_time(config: Values, grid: Grid, count: int, spread: bool, gpu: Gpu) -> float:
    """Each row of a stencil costs the memory sectors that it touches."""
    width, cell_bytes = grid.window.width, 16 if spread or config["precision"] == "float64" else 8
    sectors = width ** (len(grid.shape) - 1) * (width * cell_bytes / 32 + 0.9)
    size = grid.cells * cell_bytes
    cached = config["sort"] or size <= 0.7 * gpu.l2_bytes
    per_sector = (36 if cached else 70) if spread else 4.5 if size < 180_000 else 6.5 if cached else 12
    return count * sectors * per_sector * _float64_slowdown(config, gpu) ** 0.5


def direct_time(problem: Problem) -> float:
    """On the device. A program's turns follow each other, and two programs keep an SM busy."""
    gpu = problem.gpu or H100
    blocks, turns, shares = direct_shares(problem, problem.transforms, problem.type == 1)
    waves = max(1, problem.transforms * blocks * shares / (2 * gpu.sms))
    time = waves * (1 + -(-turns // shares)) * 2.1e6 + (shares > 1) * (2e6 + 1e5 * shares)
    return time * _float64_slowdown(UNUSED_BY_DIRECT, gpu)


def modelled_time(problem: Problem, config: Values, gpu: Gpu) -> float:
    if config["method"] == "direct":
        return direct_time(problem) - _LAUNCHES_SAVED
    stages = grids(problem, config) or ()
    tiled, total = config["method"] == "tiles", 0.0
    spreads = (problem.type != 2, False)
    for grid, count, spread in zip(stages, (problem.points, problem.targets), spreads, strict=False):
        work = _tiles_time(config, grid, count, spread) if tiled else _points_time(config, grid, count, spread, gpu)
        # Sorted points fetch or deliver their values in random order.
        beyond_cache = count * problem.dtype.itemsize > gpu.l2_bytes // 2
        permutation = count * config["sort"] * ((22 if beyond_cache else 9) if spread else (58 if beyond_cache else 15))
        total += problem.transforms * math.hypot(work, permutation)
        total += _SHARE_OF_SETPTS * (count * 55 + math.prod(grid.bins) * 100 + 3e7 if config["sort"] else count * 8)
    size = grid_bytes(problem, config) * (
        2 if not tiled and problem.type == 1 and config["precision"] != "float64" else 1
    )
    if not problem.spread_only:
        awkward = 1.2 if any(side % 5 == 0 for side in stages[-1].shape) else 1
        total += problem.transforms * size * awkward * (2.7, 2.1, 1.8)[problem.dim - 1]
    total *= max(1, 3 * size / gpu.memory_bytes) ** 4  # a grid must leave room for the data
    # An upsampling above 2 must not buy speed with memory that users of other libraries would not expect.
    return total * (1 if config["upsampling"] <= 2 else 4 if size > max(1 << 22, 2 * problem.points) else 1.05)


def _candidates(problem: Problem, gpu: Gpu, asked: bool) -> Iterator[dict[str, Any]]:
    """Unless some values are `asked` for, only those that reach eps."""
    yield {"method": "direct", "tile": TILES[problem.dim][0]} | UNUSED_BY_DIRECT
    names = "tile", "upsampling", "precision"
    passes = [size for size in SPACE["transforms"] if size < 2 * max(1, problem.transforms)]
    for values in itertools.product(TILES[problem.dim], SPACE["upsampling"], SPACE["precision"]):
        config = dict(zip(names, values, strict=True))
        if not (asked or grids(problem, config | {"method": "tiles"})):
            continue
        for sort in (True, False) * (asked or config["precision"] != "float16"):
            yield config | {"method": "points", "sort": sort} | UNUSED_BY_POINTS
        # Small jobs, if large ones would leave SMs idle.
        job_points = 256 if problem.points < 1024 * 32 * gpu.sms else 1024
        for transforms, step in itertools.product(passes, SPACE["step"]):
            yield config | {
                "method": "tiles",
                "sort": True,
                "job_points": job_points,
                "transforms": transforms,
                "step": step,
            }


def _step_factor(config: Values) -> float:
    """A step of 32 shares its overheads, unless its operands leave the tile no registers."""
    if config["step"] == 16:
        return 1.0
    if config["precision"] == "float64":
        return 0.93 if tile_warps(config) == 4 else 1.2
    if config["precision"] == "float32" and tile_words(config) >= 2048:
        return 0.97 if tile_words(config) == 2048 else 1.2
    return 0.9


@functools.lru_cache(maxsize=1024)
def _best(problem: Problem, given: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    gpu, furthest = problem.gpu or H100, 0
    configs = [config | dict(given) for config in _candidates(problem, gpu, bool(given))]
    if given:  # the model takes the parameters to suit each other
        refusals = [first_refusal(CONSTRAINTS, config, problem) for config in configs]
        furthest = max(filter(None, refusals), default=0)
        configs = [config for config, refusal in zip(configs, refusals, strict=True) if refusal is None]
    for config in sorted(configs, key=lambda config: modelled_time(problem, config, gpu) * _step_factor(config)):
        if first_refusal(CONSTRAINTS, config, problem) is None:
            return config
    raise ConfigError(f"no config with {dict(given)} is valid for this problem: {list(CONSTRAINTS)[furthest]}")


def default(problem: Problem, given: Values | None = None) -> dict[str, Any]:
    """The best config among those that have the `given` values."""
    rounded = problem._replace(points=bucket(problem.points, 4), targets=bucket(problem.targets, 4), sign=1)
    if not given and 32 < math.prod(problem.modes) <= _FEW_MODES:
        config = _best(rounded._replace(modes=tuple(bucket(size, 4) for size in problem.modes)), ())
        if first_refusal(CONSTRAINTS, config, problem) is None:
            return dict(config)
    return dict(_best(rounded, tuple((given or {}).items())))
