"""Which config to try next. This knows nothing of GPUs: it is a search over a space, given costs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rooftune.core.space import Config, ConfigError, Space
from rooftune.search.model import Features, Model

Digits = tuple[int, ...]
"""A config as the position of each of its values."""

LISTED_UP_TO = 30_000
"""A larger space is never listed: candidates are drawn from it."""

_RANDOM_FIRST = 6
_POOL = 2000
_MOST_REMEMBERED = 200
"""The model's cost grows with the cube of the trials that it is fitted to."""


class Search:
    """`ask` for a config and `tell` its cost. No config comes twice, so a long search is exhaustive."""

    def __init__(
        self,
        space: Space,
        valid: Callable[[Config], bool],
        start: Iterable[Config] = (),
        seed: int | None = 0,
        listed: Iterable[Config] | None = None,
    ) -> None:
        self.space, self.valid, self.random = space, valid, np.random.default_rng(seed)
        self.sizes = np.array([len(values) for values in space.parameters.values()], int)
        self._positions = [{value: i for i, value in enumerate(values)} for values in space.parameters.values()]
        self.start = list(dict.fromkeys(map(self._digits, start)))
        self.costs: dict[Digits, float] = {}
        self.pending: set[Digits] = set()
        self._validity: dict[Digits, bool] = {}
        if listed is None and space.size <= LISTED_UP_TO:
            listed = filter(valid, space)
        self.listed = None if listed is None else list(map(self._digits, listed))
        self.features = Features(space.parameters)
        self.model = Model(len(self.features.owners), self.random)

    def _digits(self, config: Mapping[str, Any]) -> Digits:
        return tuple(
            position[config[name]] for name, position in zip(self.space.parameters, self._positions, strict=True)
        )

    def _config(self, digits: Digits) -> Config:
        return Config(
            (name, values[i]) for (name, values), i in zip(self.space.parameters.items(), digits, strict=True)
        )

    def _is_new(self, digits: Digits) -> bool:
        return digits not in self.costs and digits not in self.pending

    def _is_valid(self, digits: Digits) -> bool:
        if digits not in self._validity:
            self._validity[digits] = bool(self.valid(self._config(digits)))
        return self._validity[digits]

    def _neighbours(self) -> np.ndarray:
        """The best few configs, with one, two or three values changed at random."""
        best = sorted(self.costs, key=self.costs.__getitem__)[:3] or self.start or list(self.pending)
        if not best:
            return np.empty((0, len(self.sizes)), int)
        moved = np.array(best)[self.random.integers(len(best), size=_POOL)]
        changes = self.random.random(moved.shape) < 2 / len(self.sizes)
        return np.where(changes, self.random.integers(self.sizes, size=moved.shape), moved)

    def _candidates(self) -> list[Digits]:
        """Untried configs: all of a small space, else a fresh sample and the neighbours of the best."""
        if self.listed is not None and len(self.listed) <= 3 * _POOL:
            return list(filter(self._is_new, self.listed))
        if self.listed is not None:
            self._validity = self._validity or dict.fromkeys(self.listed, True)
            drawn = [self.listed[i] for i in self.random.permutation(len(self.listed))[: _POOL + len(self.costs) + 64]]
            drawn += filter(self._validity.__contains__, map(tuple, self._neighbours().tolist()))
        else:
            sample = self.random.integers(self.sizes, size=(_POOL, len(self.sizes)))
            drawn = list(map(tuple, np.vstack([sample, self._neighbours()]).tolist()))
        return list(filter(self._is_new, dict.fromkeys(drawn)))

    def _ranked(self, candidates: list[Digits]) -> Iterable[int]:
        if len(self.costs) < _RANDOM_FIRST or not self.features.owners:
            return self.random.permutation(len(candidates))
        by_cost = sorted(self.costs, key=self.costs.__getitem__)
        half = _MOST_REMEMBERED // 2
        kept = by_cost[:half] + by_cost[half :: 1 + len(by_cost) // half] if len(by_cost) > 2 * half else by_cost
        tried, pending, untried = (
            self.features(np.array(group, int).reshape(-1, len(self.sizes)))
            for group in (kept, [*self.pending], candidates)
        )
        costs = np.array([self.costs[digits] for digits in kept])
        return np.argsort(self.model.guess(tried, costs, pending, untried))

    def _next(self) -> Digits | None:
        if self.start:
            return self.start.pop(0)
        for _ in range(1 if self.listed is not None else 20):
            candidates = self._candidates()
            for place in self._ranked(candidates) if candidates else ():
                if self.listed is not None or self._is_valid(candidates[place]):
                    return candidates[place]
        return None

    def ask(self) -> Config | None:
        """The next config to try, or None if there is none left. Several may be out at once."""
        digits = self._next()
        if digits is None:
            return None
        self.pending.add(digits)
        return self._config(digits)

    def tell(self, config: Mapping[str, Any], cost: float) -> None:
        """A config's cost: infinite if it failed."""
        digits = self._digits(config)
        self.pending.discard(digits)
        self.costs[digits] = cost


class Found(NamedTuple):
    config: Config
    cost: float
    trials: dict[Config, float]
    """Each config's cost, in the order tried."""


def minimise(
    space: Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]],
    cost: Callable[[Config], float | None],
    trials: int,
    *,
    valid: Callable[[Config], bool] = lambda config: True,
    start: Iterable[Mapping[str, Any]] = (),
    seed: int | None = 0,
) -> Found:
    """Search for the config of least cost, with at most `trials` calls of `cost`.

    `space` maps each parameter to its values, or lists every config. A cost of None, NaN or infinity marks a
    config that failed. The configs in `start` are tried first.
    """
    if isinstance(space, Mapping):
        whole, listed = Space(space), None
    else:
        given = list(space)
        if len({frozenset(config) for config in given}) > 1:
            raise ConfigError("the listed configs must all have the same parameters")
        whole = Space({name: [config[name] for config in given] for name in (given[0] if given else ())})
        listed = list(filter(valid, map(whole.config, given)))
    first = [config for config in map(whole.config, start) if valid(config) and (listed is None or config in listed)]
    search = Search(whole, valid, first, seed, listed)
    tried: dict[Config, float] = {}
    while len(tried) < trials and (config := search.ask()) is not None:
        value = cost(config)
        tried[config] = math.inf if value is None or math.isnan(value) else value
        search.tell(config, tried[config])
    if not tried:
        raise ConfigError("there is no valid config to try")
    return Found(*min(tried.items(), key=lambda item: item[1]), tried)
