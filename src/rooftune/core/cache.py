"""Bounded caches, and the one switch that empties them all."""

import threading
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

K = TypeVar("K")
V = TypeVar("V")

_caches: "WeakValueDictionary[int, Cache]" = WeakValueDictionary()
_lock = threading.RLock()


class Cache(dict[K, V], Generic[K, V]):
    """A dict that forgets its oldest entry once it is full. A hit costs what a dict's does."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        with _lock:
            _caches[id(self)] = self

    def put(self, key: K, value: V) -> V:
        with _lock:
            self.pop(key, None)
            while len(self) >= self.limit:
                del self[next(iter(self))]
            self[key] = value
        return value


class PlanCache(Cache[tuple, list[tuple]]):
    """Plans under a key that is cheap to build. Those that share a key are told apart by their guards."""

    def add(self, key: tuple, *guards_and_plan: Any) -> None:
        self.put(key, [guards_and_plan, *self.get(key, ())[:15]])


def clear_cache() -> None:
    """Give back cached plans and workspace. Tuned configs stay on disk and are read again."""
    with _lock:
        for cache in list(_caches.values()):
            cache.clear()
