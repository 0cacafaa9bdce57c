"""Steps an engine's replicas, each of which is a `Loop` on devices of its own."""

import time
from collections.abc import Iterator
from typing import Any

from jaxllm.engine.loop import Loop
from jaxllm.runner.weight_copy import WeightCopy
from jaxllm.scheduler.dealer import Dealer
from jaxllm.scheduler.output import SequenceUpdates
from jaxllm.scheduler.scheduler import Scheduler

_POLL_SECONDS = 5e-5
_ENDED = object()


class OneReplica:
    """What an engine asks of its replicas, in the plain form for a single one."""

    def __init__(self, loops: list[Loop]) -> None:
        self.loops = loops
        self.max_seqs = sum(loop.runner.limits.max_seqs for loop in loops)

    @property
    def schedulers(self) -> list[Scheduler[Any]]:
        return [loop.scheduler for loop in self.loops]

    def add(self, sequences: list[Any]) -> None:
        _give(self.loops[0], sequences)

    def step(self) -> None:
        self.loops[0].step()

    def settle(self, *, only_drafts: bool = False) -> None:
        """Brings the replicas to the end of a step, or those whose step checks drafts."""

    def free(self, aborted: list[Any]) -> None:
        """Frees sequences that were aborted while no step checked drafts."""
        self.loops[0].update(SequenceUpdates(aborted, set()))

    def copy_weights(self) -> None:
        """Gives the later replicas any weights of the first that have changed."""

    def reset(self) -> None:
        """Forgets every sequence, and every page of the KV caches."""
        for loop in self.loops:
            loop.reset()


class Replicas(OneReplica):
    """Serves several replicas from one thread, which never waits for one while another is ready.

    So a replica is usually left within a step, with its next forward pass on the device.
    """

    def __init__(self, loops: list[Loop]) -> None:
        super().__init__(loops)
        self._dealer = Dealer()
        self._unfinished: dict[int, Iterator[None]] = {}  # The rest of each replica's step.

    def add(self, sequences: list[Any]) -> None:
        shares = self._dealer.deal(sequences, self.schedulers)
        for loop, share in zip(self.loops, shares, strict=True):
            _give(loop, share)

    def step(self) -> None:
        """Advances every replica that is ready, after waiting until one is."""
        self.copy_weights()
        while not [n for n in range(len(self.loops)) if self._advance(n)] and self._unfinished:
            time.sleep(_POLL_SECONDS)

    def _advance(self, number: int) -> bool:
        """Takes a replica to its next wait for the device. Returns whether it could move."""
        loop, rest = self.loops[number], self._unfinished.get(number)
        if rest:
            if not loop.is_ready:
                return False
            if next(rest, _ENDED) is not _ENDED:
                return True
            del self._unfinished[number]
        if not (loop.has_pending or loop.scheduler.batch.running or loop.scheduler.waiting.first()):
            return bool(rest)
        if next(rest := loop.stages(), _ENDED) is not _ENDED:
            self._unfinished[number] = rest
        if loop.scheduler.waiting.first():  # Its step had no room for those.
            self._offer_waiting(number)
        return True

    def _offer_waiting(self, giver: int) -> None:
        schedulers = self.schedulers
        for taker, its in enumerate(schedulers):
            if its.batch.free_rows and not its.waiting.first():
                _give(self.loops[taker], self._dealer.take(taker, giver, schedulers))

    def settle(self, *, only_drafts: bool = False) -> None:
        for number, loop in enumerate(self.loops):
            if loop.checks_drafts or not only_drafts:
                for _ in self._unfinished.pop(number, ()):
                    pass

    def free(self, aborted: list[Any]) -> None:
        def may_have(loop: Loop, seq: Any) -> bool:
            return seq.row is None or loop.scheduler.batch.running.get(seq.row) is seq

        shares = [[seq for seq in aborted if may_have(loop, seq)] for loop in self.loops]
        for loop, share in zip(self.loops, shares, strict=True):
            loop.update(SequenceUpdates(share, set()))

    def copy_weights(self) -> None:
        for loop in self.loops[1:]:
            if isinstance(store := loop.runner.store, WeightCopy) and store.is_stale:
                loop.runner.forget_weights()
                store.follow()

    def reset(self) -> None:
        self._unfinished, self._dealer = {}, Dealer()
        super().reset()


def _give(loop: Loop, sequences: list[Any]) -> None:
    for seq in sequences:
        loop.scheduler.add(seq)
    if images := loop.runner.images:
        images.look_ahead.expect(sequences)
