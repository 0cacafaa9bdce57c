"""Decides which replica's scheduler gets each sequence, and moves waiting ones to idle replicas."""

import operator
from collections.abc import Sequence as Listed
from typing import Any

from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence

# A replica takes one sequence beyond its share for so many tokens of a prefix that only it has.
_TOKENS_WORTH_A_SEQUENCE = 64
_ORDER = operator.attrgetter("queue_order")


class Dealer:
    """Remembers which replicas were given each page, whether or not they have computed it yet."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}  # By page name, a bit for each replica.
        self._older: dict[bytes, int] = {}  # When the first is full, it takes this one's place.

    def deal(self, sequences: list[Any], schedulers: Listed[Scheduler[Any]]) -> list[list[Any]]:
        """Returns each replica's share. A sequence follows its prefix, if that is fair."""
        loads, shares = [*map(_load, schedulers)], [list[Any]() for _ in schedulers]
        fair, config = (sum(loads) + len(sequences)) / len(loads), schedulers[0].config
        replicas, per_page = range(len(loads)), config.page_size / _TOKENS_WORTH_A_SEQUENCE
        homes: dict[object, int] = {}  # By bundle.
        for seq in sorted(sequences, key=_ORDER):
            depths = self._depths(names := _names(seq, schedulers[0]), len(loads))
            idlest = min(replicas, key=loads.__getitem__)
            takers = (
                n for n in replicas if loads[n] < fair + (depths[n] - depths[idlest]) * per_page
            )
            chosen = max(takers, key=lambda n: (depths[n], -loads[n]))
            chosen = homes.setdefault(seq.bundle, chosen) if seq.bundle else chosen
            shares[chosen].append(seq)
            loads[chosen] += 1
            self._record(names, chosen, schedulers)
        return shares

    def take(self, taker: int, giver: int, schedulers: Listed[Scheduler[Any]]) -> list[Any]:
        """Takes the last of a replica's waiting sequences out, for one that has none waiting.

        They are neighbours in the job's order, so those with a common prefix mostly stay together.
        One that has run stays, since its newest token may still be on its device. So does one
        that is in a bundle.
        """
        loads, queue = [*map(_load, schedulers)], schedulers[giver].waiting
        fair = -(-sum(loads) // len(loads))
        count = min(max(fair - loads[taker], 1), (loads[giver] - loads[taker]) // 2)
        if count < 1:
            return []

        def is_worth_moving(seq: Any) -> bool:
            own, its = (
                schedulers[n].kv_cache_manager.prefix_cache.find(seq) for n in (giver, taker)
            )
            lost = (own.tokens - its.tokens) / _TOKENS_WORTH_A_SEQUENCE
            return lost < loads[giver] - loads[taker]

        movable = (seq for seq in queue.sequences() if seq.cached_tokens is None and not seq.bundle)
        taken = sorted(movable, key=_ORDER)
        if taken := [seq for seq in taken[-count:] if not loads[taker] or is_worth_moving(seq)]:
            queue.remove(set(taken))
        for seq in taken:
            self._record(_names(seq, schedulers[0]), taker, schedulers)
        return taken

    def _depths(self, names: list[bytes], replicas: int) -> list[int]:
        """Counts the first of these pages that each replica was given."""
        depths, seen = [0] * replicas, 0
        for depth in range(len(names), 0, -1):
            name = names[depth - 1]
            if new := (self._holders.get(name) or self._older.get(name, 0)) & ~seen:
                depths = [depth if new >> n & 1 else its for n, its in enumerate(depths)]
                if (seen := seen | new) == 2**replicas - 1:
                    break
        return depths

    def _record(self, names: list[bytes], replica: int, schedulers: Listed[Scheduler[Any]]) -> None:
        if len(self._holders) > len(schedulers) * schedulers[0].config.total_pages:
            self._holders, self._older = {}, self._holders
        holders, older, bit = self._holders, self._older, 1 << replica
        for name in names:
            holders[name] = (holders.get(name) or older.get(name, 0)) | bit


def _load(scheduler: Scheduler[Any]) -> int:
    return len(scheduler.batch.running) + scheduler.waiting.about_size()


def _names(seq: Sequence, scheduler: Scheduler[Any]) -> list[bytes]:
    """Returns the names of the pages that a replica might have for this sequence."""
    config = scheduler.config
    is_shared = (config.prefix_caching and seq.reads_cache) or seq.is_beam
    return seq.page_names(len(seq) // config.page_size, config.page_size) if is_shared else []
