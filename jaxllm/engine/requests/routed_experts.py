"""Collects the experts that each token of a sequence went through.

The host keeps the ids of every token in the KV cache, in pages with the same numbers. So a sequence
gets the ids of a cached prefix from the very steps that computed its keys and values.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm.runner.step.routed_experts import RoutedShape
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.output import LAST_SAMPLED, LONG, SchedulerOutput
from jaxllm.scheduler.sequence import Ints


@dataclasses.dataclass(slots=True)
class RoutedExperts:
    """One sequence's ids. A position that runs again has those of its latest run."""

    limit: int  # The sequence's greatest length.
    known: int = 0  # The positions that have ids.
    ids: Any = None  # [limit, layers, top_k], from its first step on.

    def put(self, start: int, ids: NDArray[Any]) -> None:
        """Takes ids [positions, layers, top_k] for the positions from `start` on."""
        if self.ids is None:  # The system supplies memory only for the part that is written.
            self.ids = np.empty((self.limit, *ids.shape[1:]), ids.dtype)
        self.ids[start : (stop := start + len(ids))] = ids
        self.known = max(self.known, stop)

    def between(self, start: int, stop: int) -> NDArray[Any] | None:
        """Copies the ids of positions [start, stop), or returns None if some have never run."""
        return None if self.ids is None or self.known < stop else self.ids[start:stop].copy()


class _Step(NamedTuple):
    scheduled: SchedulerOutput[Any]
    owners: list[RoutedExperts | None]  # For each run.
    prefixes: dict[int, Ints]  # The pages before each run whose sequence lacks their ids.


class RoutingLog:
    """Follows an engine's steps in the order in which the device runs them."""

    def __init__(self, shape: RoutedShape, limits: SchedulerConfig) -> None:
        sizes = limits.total_pages, limits.page_size, shape.layers, shape.top_k
        self._pages = np.empty(sizes, shape.dtype)  # Those of the group that has no window.
        self._steps: collections.deque[_Step] = collections.deque()

    def expect(self, scheduled: SchedulerOutput[Any], running: Mapping[int, Any]) -> None:
        """Notes a step that was just scheduled, while its rows still have their sequences."""
        rows, size = scheduled.run_rows.tolist(), self._pages.shape[1]
        owners = [getattr(running[row], "routed_experts", None) for row in rows]
        # Only a run that begins with one of the host's tokens can follow a cached prefix.
        from_host = (scheduled.token_ids[scheduled.run_starts] - LAST_SAMPLED) % LONG
        prefixes = {}
        for run in np.flatnonzero(from_host).tolist():
            if (owner := owners[run]) and owner.known < (first := scheduled.span_of(run)[0]):
                prefixes[run] = scheduled.block_tables[0, rows[run], : -(-first // size)].copy()
        self._steps.append(_Step(scheduled, owners, prefixes))

    def record(self, found: Any) -> None:
        """Takes the ids [bucket, layers, top_k] of the oldest step that is expected.

        They are None if the step left out layers, which it does only when nobody needs them.
        """
        scheduled, owners, prefixes = self._steps.popleft()
        if found is None:
            return
        ids, slots = np.asarray(found), self._pages.reshape(-1, *self._pages.shape[2:])
        if scheduled.copied_pages:
            sources, targets = np.array(scheduled.copied_pages).T
            self._pages[targets] = self._pages[sources]
        slots[scheduled.slot_mappings[0]] = ids[: len(scheduled.rows)]
        starts, firsts = scheduled.run_starts, scheduled.positions[scheduled.run_starts].tolist()
        spans = zip(owners, firsts, starts.tolist(), scheduled.run_lengths.tolist(), strict=True)
        for run, (owner, first, start, length) in enumerate(spans):
            if owner is None:
                continue
            if run in prefixes:
                owner.put(0, self._pages[prefixes[run]].reshape(-1, *ids.shape[1:])[:first])
            owner.put(first, ids[start : start + length])

    def reset(self) -> None:
        """Forgets the steps whose results will never be read."""
        self._steps.clear()
