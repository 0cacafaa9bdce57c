"""The policy: who runs, who waits and who is evicted."""

import bisect
from typing import Generic

import numpy as np

from jaxllm.scheduler.input_batch import InputBatch
from jaxllm.scheduler.output import S, SchedulerConfig, SchedulerOutput, SequenceUpdates
from jaxllm.scheduler.queue import WaitingQueue


class Scheduler(Generic[S]):
    """Continuous batching under one token budget.

    The caller appends each plan's sampled tokens to its sequences, takes its readings off their
    `wanted_positions`, and removes those that end. It may make one more plan first, but not two.
    """

    def __init__(self, config: SchedulerConfig, sampling_words: int = 0) -> None:
        self.config, self._sampling_words = config, sampling_words
        self.batch: InputBatch[S] = InputBatch(config, sampling_words)
        self.preemptions = 0
        self.waiting: WaitingQueue[S] = WaitingQueue(by_adapter=config.adapter_slots > 0)
        self._just_preempted: set[S] = set()
        self._overtakes = [0] * config.adapter_slots  # Since each slot was loaded.

    def emptied(self) -> "Scheduler[S]":
        """Returns a scheduler with no sequences and no cached pages, to take this one's place."""
        fresh: Scheduler[S] = Scheduler(self.config, self._sampling_words)
        fresh.preemptions, fresh.batch.adapters.pinned = (
            self.preemptions,
            self.batch.adapters.pinned,
        )
        return fresh

    def add(self, seq: S) -> None:
        """Queues a sequence. One that has finished is never scheduled."""
        seq.row = None
        self.waiting.add(seq)

    def update_from_output(self, updates: SequenceUpdates[S]) -> None:
        """Frees the finished sequences, and steps back those that rejected their token.

        A step in flight may still write to the freed pages, but it does so before any reuse.
        """
        for seq in updates.rejected:
            if seq.row is not None:
                self.batch.step_back(seq.row)
        for seq in updates.finished:
            if seq.row is not None:
                self.batch.release(seq.row)
            self.waiting.first_with(seq.adapter)  # This prunes, so that no adapter is kept alive.

    def schedule(self) -> SchedulerOutput[S] | None:
        """Returns the next step, or None if nothing can advance."""
        self._just_preempted.clear()
        if self.config.short_context:
            self._requeue_outgrown(self.config.short_context)
        self._plan_decodes()
        chunk_rows = self._plan_chunks()
        if not self.config.whole_prompts:
            self._trim(chunk_rows)
        return self.batch.commit()

    def _requeue_outgrown(self, short_context: int) -> None:
        """A short sequence halts one token past that length. Once the host has it, it restarts."""
        for row in np.flatnonzero(self.batch.num_tokens == short_context + 1).tolist():
            if not (seq := self.batch.running[row]).long and len(seq) > short_context:
                self.add(self.batch.release(row))

    def _plan_decodes(self) -> None:
        batch = self.batch
        # A sequence whose last token is already being sampled has nothing left to compute.
        batch.num_scheduled_tokens[:] = batch.decoding & (batch.num_tokens < batch.limit)
        needs_page = (
            batch.num_computed_tokens + batch.num_scheduled_tokens
            > batch.held * self.config.page_size
        )
        for row in np.flatnonzero(needs_page).tolist():
            while row in batch.running and not batch.allocator.available:
                self._preempt(self._least_urgent())
            if row in batch.running:
                batch.grow(row)

    def _plan_chunks(self) -> list[int]:
        """Spends the rest of the budget on prompts, most urgent first. Returns their rows."""
        batch, rows = self.batch, []
        prefilling = np.flatnonzero(
            (batch.num_tokens > batch.num_computed_tokens) & (batch.decoding == 0)
        )
        begun = [batch.running[row] for row in prefilling.tolist()]
        begun.sort(key=lambda seq: seq.urgency, reverse=True)
        admitting = True
        while (
            left := self.config.budget(len(batch.capture_layers))
            - int(batch.num_scheduled_tokens.sum())
        ) > 0:
            head = self._head() if admitting else None
            if head and self.config.whole_prompts and len(head) > left:
                break
            if head and not (begun and begun[-1].urgency < head.urgency):
                seq, admitting = head, self._admit(head)
            elif begun:
                seq = begun.pop()
            else:
                break
            if seq.row is not None:
                batch.set_chunk(
                    seq.row, min(left, len(seq) - int(batch.num_computed_tokens[seq.row]))
                )
                rows.append(seq.row)
        if admitting and not rows and (head := self._head()):
            self._displace_for(head)  # Decodes took the whole budget; it runs in the next step.
        return rows

    def _head(self) -> S | None:
        """The most urgent sequence, unless its adapter must wait for a slot.

        Its equals whose adapters have one may then overtake it, but only a batch's worth for each
        slot. So some slot falls idle in the end, and none starves.
        """
        first, slots = self.waiting.first(), self.batch.adapters
        if first is None or slots.has_room(first.adapter) or self._free_slot_for(first):
            return first
        lenient = (a for a, n in slots.slot_of.items() if self._overtakes[n] < self.config.max_seqs)
        others = filter(None, map(self.waiting.first_with, (None, *lenient)))
        equals = (seq for seq in others if seq.urgency[0] == first.urgency[0])
        return min(equals, key=lambda seq: seq.urgency, default=None)

    def _free_slot_for(self, seq: S) -> bool:
        """Evicts all the users of one adapter, if all are of a less urgent priority."""
        running = self.batch.running.values()
        needed = {None, *(other.adapter for other in running if other.urgency[0] <= seq.urgency[0])}
        if victims := [other for other in running if other.adapter not in needed]:
            adapter = max(victims, key=lambda other: other.urgency).adapter
            for victim in victims:
                if victim.adapter == adapter:
                    self._preempt(victim)
        return bool(victims)

    def _admit(self, head: S) -> bool:
        if head in self._just_preempted:
            return False  # Its newest token may still be on the device.
        slot_of = self.batch.adapters.slot_of
        overtakes, loads = head is not self.waiting.first(), head.adapter not in slot_of
        while not self.batch.admit(head):
            if not self._displace_for(head):
                return False
        if head.adapter is not None:
            slot = slot_of[head.adapter]
            self._overtakes[slot] = 0 if loads else self._overtakes[slot] + overtakes
        return True

    def _displace_for(self, seq: S) -> bool:
        """Evicts one sequence of a less urgent priority, if one runs."""
        victim = self._least_urgent()
        if displaced := victim.urgency[0] > seq.urgency[0]:
            self._preempt(victim)
        return displaced

    def _least_urgent(self) -> S:
        return max(self.batch.running.values(), key=lambda seq: seq.urgency)

    def _preempt(self, seq: S) -> None:
        assert seq.row is not None
        self.add(self.batch.release(seq.row))
        self._just_preempted.add(seq)
        self.preemptions += 1
        seq.preemptions += 1

    def _trim(self, chunk_rows: list[int]) -> None:
        """Ends the step on the bucket edge below, if the one above means much padding."""
        batch, buckets = self.batch, self.config.token_buckets
        # The last to be admitted may have lowered the budget.
        self._cut(
            chunk_rows,
            int(batch.num_scheduled_tokens.sum()) - self.config.budget(len(batch.capture_layers)),
        )
        total = int(batch.num_scheduled_tokens.sum())
        above = bisect.bisect_left(buckets, total)
        if not above or buckets[above] - total <= self.config.cheap_padding:
            return
        if (excess := total - buckets[above - 1]) < batch.num_scheduled_tokens[chunk_rows].sum():
            self._cut(chunk_rows, excess)

    def _cut(self, chunk_rows: list[int], excess: int) -> None:
        """Takes tokens off the last chunks. Rows that are left with none leave the list."""
        batch = self.batch
        while excess > 0:
            row = chunk_rows.pop()
            cut = min(excess, int(batch.num_scheduled_tokens[row]))
            batch.set_chunk(row, int(batch.num_scheduled_tokens[row]) - cut)
            excess -= cut
            if batch.num_scheduled_tokens[row]:
                chunk_rows.append(row)
            elif batch.is_new(row):
                # It may share pages that an earlier chunk is about to give up.
                self.add(batch.release(row))
