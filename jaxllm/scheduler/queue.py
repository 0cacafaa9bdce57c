"""Orders the waiting sequences by priority and arrival: all together, and for each adapter."""

import heapq
from collections.abc import Set
from typing import Generic

from jaxllm.scheduler.output import S
from jaxllm.scheduler.sequence import Adapter, SequenceStatus

Heap = list[tuple[tuple[int, float, int], S]]


class WaitingQueue(Generic[S]):
    """A priority queue. A sequence leaves it by running or finishing, and is pruned lazily."""

    def __init__(self, *, by_adapter: bool) -> None:
        self._all: Heap[S] = []
        self._by_adapter: dict[Adapter | None, Heap[S]] | None = {} if by_adapter else None

    def sequences(self) -> set[S]:
        return {seq for _, seq in self._all if _waits(seq)}

    def about_size(self) -> int:
        """Counts its sequences at once, with any that were aborted and are not yet pruned."""
        return len(self._all) if self.first() else 0

    def add(self, seq: S) -> None:
        heapq.heappush(self._all, (seq.queue_order, seq))
        if self._by_adapter is not None:
            heapq.heappush(self._by_adapter.setdefault(seq.adapter, []), (seq.queue_order, seq))

    def remove(self, gone: Set[S]) -> None:
        """Takes out sequences that another scheduler will run."""
        for heap in self._all, *(self._by_adapter or {}).values():
            heap[:] = [entry for entry in heap if entry[1] not in gone]
            heapq.heapify(heap)

    def first(self) -> S | None:
        return _first(self._all)

    def first_with(self, adapter: Adapter | None) -> S | None:
        if not self._by_adapter or adapter not in self._by_adapter:
            return None
        if (seq := _first(self._by_adapter[adapter])) is None:
            del self._by_adapter[adapter]
        return seq


def _waits(seq: S) -> bool:
    return seq.status is SequenceStatus.WAITING and not seq.is_postponed


def _first(heap: Heap[S]) -> S | None:
    while heap and not _waits(heap[0][1]):
        heapq.heappop(heap)
    return heap[0][1] if heap else None
