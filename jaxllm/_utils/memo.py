"""Provides a bounded cache whose hits cost one dictionary look-up."""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_ENTRIES = 30_000


class Memo(dict[K, V]):
    """Memoises a function as `memo[argument]`, and forgets all results when it is full."""

    def __init__(self, function: Callable[[K], V], entries: int = _ENTRIES) -> None:
        self._function, self._entries = function, entries

    def __missing__(self, key: K) -> V:
        return self.keep(key, self._function(key))

    def keep(self, key: K, value: V) -> V:
        if len(self) >= self._entries:
            self.clear()
        self[key] = value
        return value
