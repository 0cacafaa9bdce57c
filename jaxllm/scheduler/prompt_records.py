"""Remembers the outputs of recent prompts, such as their logprobs, for prompts that begin alike."""

import dataclasses
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

_KEPT_BYTES = 2**26
_OVERHEAD_BYTES = 2**11  # This stands for the Python objects of one chunk.


@dataclasses.dataclass(eq=False)
class PromptRecord:
    """Collects one sequence's answers to its `prompt_queries`."""

    owner: "PromptRecords"
    positions: range  # Those whose outputs are here once the dispatched steps have been read.
    chunks: list[tuple[range, Any]] = dataclasses.field(default_factory=list)

    def add(self, positions: range, results: Any, size: int) -> None:
        """Takes the outputs for the next positions, which have `size` bytes."""
        self.chunks.append((positions, results))
        self.owner.keep(self, size + _OVERHEAD_BYTES)


class PromptRecords:
    """Finds records by the names of their pages, and keeps the most recently used ones alive."""

    def __init__(self) -> None:
        self._by_name: weakref.WeakValueDictionary[tuple[Hashable, bytes], PromptRecord]
        self._by_name = weakref.WeakValueDictionary()
        self._kept: OrderedDict[PromptRecord, int] = OrderedDict()  # With their sizes.
        self._size = 0

    def enter(self, record: PromptRecord, kinds: Hashable, names: Iterable[bytes]) -> None:
        for name in names:
            self._by_name[kinds, name] = record

    def find(self, kinds: Hashable, name: bytes) -> PromptRecord | None:
        if (record := self._by_name.get((kinds, name))) and record in self._kept:
            self._kept.move_to_end(record)
        return record

    def keep(self, record: PromptRecord, more: int) -> None:
        self._kept[record], self._size = self._kept.pop(record, 0) + more, self._size + more
        while self._size > _KEPT_BYTES:
            self._size -= self._kept.popitem(last=False)[1]
