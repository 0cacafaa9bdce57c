"""Decides which sequences run in a step, which wait and which are preempted."""

import bisect
import operator
from typing import Generic

import numpy as np

from jaxllm.scheduler import twins
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.input_batch import PREFILLING, InputBatch
from jaxllm.scheduler.kv_cache_manager import KVCacheManager
from jaxllm.scheduler.output import DraftSpan, S, SchedulerOutput, SequenceUpdates
from jaxllm.scheduler.queue import WaitingQueue
from jaxllm.scheduler.sequence import Ints, common_length


class Scheduler(Generic[S]):
    """Batches continuously under one token budget: decodes first, then chunks of prompts.

    The caller appends each step's sampled tokens to their sequences, and tells `update_from_output`
    which finished or rejected their token. It may schedule one more step or burst before that, but
    not two.
    """

    def __init__(self, config: SchedulerConfig, sampling_words: int = 0) -> None:
        """`sampling_words` is the length of each `Sequence.sampling`."""
        self.config, self._sampling_words = config, sampling_words
        self.batch: InputBatch[S] = InputBatch(config, sampling_words)
        self.kv_cache_manager = KVCacheManager(config)
        self.waiting: WaitingQueue[S] = WaitingQueue(by_adapter=config.adapter_slots > 0)
        self.preemptions = 0
        self._just_preempted: set[S] = set()
        self._postponed: list[S] = []
        self._ahead = 0  # The steps after the first, in the burst that was scheduled last.
        # For each adapter slot, how often its users have jumped the queue since it was loaded.
        self._overtakes = [0] * config.adapter_slots

    def emptied(self) -> "Scheduler[S]":
        """Returns a scheduler with no sequences and no cached pages, to take this one's place."""
        fresh: Scheduler[S] = Scheduler(self.config, self._sampling_words)
        fresh.preemptions = self.preemptions
        fresh.batch.adapters.pinned = self.batch.adapters.pinned
        return fresh

    def add(self, seq: S) -> None:
        """Queues a sequence. One that has finished is never scheduled."""
        seq.row, seq.is_postponed = None, False
        self.waiting.add(seq)

    def schedule(self) -> SchedulerOutput[S] | None:
        """Returns the next step, or None if nothing can advance."""
        self.plan()
        return self.commit()

    def plan(self) -> None:
        """Decides how many tokens each sequence runs in the next step, and finds their pages."""
        self._just_preempted.clear()
        if self.config.short_context:
            self._requeue_outgrown(self.config.short_context)
        # A sequence may have stopped early in that burst, and the prefix cache wants its window.
        self.kv_cache_manager.free_behind_windows(self.batch.num_computed_tokens - self._ahead)
        self._ahead = 0
        self._schedule_decodes()
        chunk_rows = self._schedule_prefills()
        while self._postponed:
            self.add(self._postponed.pop())
        if not self.config.whole_prompts:
            self._trim_to_bucket(chunk_rows)

    def commit(self) -> SchedulerOutput[S] | None:
        """Lays out the step that was planned."""
        return self.batch.commit(self.kv_cache_manager)

    # After a step that only decodes, the next two make it the first of a burst. Its later steps are
    # those that `schedule` would give if no sequence stopped before its limit, and none came.

    def room_for_steps(self, first: SchedulerOutput[S], most: int) -> int:
        """Returns how many steps the burst may have, up to `most`.

        They all have one bucket. They preempt nothing, and keep no sequence waiting for longer.
        """
        batch, buckets = self.batch, self.config.token_buckets
        left = np.sort((batch.limit - batch.num_tokens)[first.run_rows])
        others = len(batch.running) > len(left)
        if self._just_preempted or (others and self._has_unscheduled_prompt()):
            return 1
        if self.waiting.first():
            later = 0 if others else left[0]  # A sequence that ends makes room.
        else:
            later = left[-1 - (0, *buckets)[bisect.bisect_left(buckets, len(left))]]
        later = min(int(later), most - 1)
        return 1 + (later if later and self.kv_cache_manager.fit(self._lengths_after(later)) else 0)

    def schedule_ahead(self, first: SchedulerOutput[S], count: int) -> list[SchedulerOutput[S]]:
        """Returns so many more steps, for which `room_for_steps` has found room."""
        if not count:
            return []
        self._ahead = count
        self.kv_cache_manager.allocate_all(self._lengths_after(count))
        return self.batch.commit_ahead(first, count, self.kv_cache_manager)

    def _has_unscheduled_prompt(self) -> bool:
        return bool((self.batch.decoding[[*self.batch.running]] == PREFILLING).any())

    def _lengths_after(self, steps: int) -> Ints:
        """Returns the tokens [max_seqs] that rows have computed after so many more decode steps."""
        batch = self.batch
        later: Ints = np.minimum(batch.limit - batch.num_tokens, steps)
        return batch.num_computed_tokens + later

    # Between `plan` and `commit`, the next three add drafts, which never preempt anything. Such a
    # step overlaps with no other, and `drop_drafts` comes before its `update_from_output`.

    def room_for_drafts(self) -> tuple[list[S], int, int]:
        """Returns the sequences that decode, the step's tokens, and how many more would fit."""
        batch, counts = self.batch, self.batch.num_scheduled_tokens
        # Recurrent layers take a draft only after a single token.
        ready = batch.decoding != PREFILLING
        if not self.config.state_slots:
            ready |= batch.num_computed_tokens + counts == batch.num_tokens
        sequences = map(batch.running.__getitem__, np.flatnonzero(ready & (counts > 0)).tolist())
        room = min(self._budget_left(), self.config.max_draws - int(np.count_nonzero(counts)))
        return [seq for seq in sequences if seq.output], int(counts.sum()), room

    def reserve_drafts(self, wanted: dict[S, int]) -> dict[S, int]:
        """Finds pages for drafts of up to these lengths, and returns the lengths that fit."""
        lengths = {}
        for seq, most in wanted.items():
            assert seq.row is not None
            most = min(most, int(self.batch.limit[seq.row]) - len(seq) - 1)
            if count := self.kv_cache_manager.allocate_draft(seq.row, len(seq), most):
                lengths[seq] = count
        return lengths

    def add_drafts(self, drafts: dict[S, list[int]]) -> None:
        """Takes a draft for each reservation. It may be shorter, or empty."""
        for seq, draft in drafts.items():
            assert seq.row is not None
            self.kv_cache_manager.shorten_draft(seq.row, len(seq), len(draft))
            if draft:
                self.batch.add_draft(seq.row, draft)

    def drop_drafts(self, drafts: list[DraftSpan[S]]) -> None:
        """Frees what a step computed for draft tokens that their sequences did not accept."""
        for span in drafts:
            seq, row = span.seq, span.seq.row
            assert row is not None
            right = common_length(span.tokens, seq.output[span.position - len(seq.prompt) :])
            self.batch.drop_draft(row, span.position + right)
            self.kv_cache_manager.roll_back(row, int(self.batch.num_computed_tokens[row]))

    def update_from_output(self, updates: SequenceUpdates[S]) -> None:
        """Frees the finished sequences, and steps back those that rejected their token.

        A step in flight may still write to the freed pages, but it does so before any reuse.
        """
        for seq in twins.parted(updates):
            self.add(seq)
        for seq in updates.rejected:
            if seq.must_rewind:
                if seq.row is not None:
                    self.add(self._release(seq.row))
                seq.rewind()
                continue
            if seq.row is None:
                continue
            moved_on = self.batch.num_computed_tokens[seq.row] >= len(seq)
            if self.config.state_slots and moved_on and not seq.steps_back:
                # Its recurrent state has moved on. It starts again, and then keeps older ones.
                seq.steps_back = True
                self.add(self._release(seq.row))
            else:
                self.batch.resume(seq.row)
        for seq in updates.advanced:  # These come second, since resuming hides `moved_on`.
            if seq.row is not None and len(seq) > self.batch.limit[seq.row]:
                self.add(self._release(seq.row))  # It has outgrown LongRoPE's short context.
            elif seq.row is not None:
                self.batch.resume(seq.row)
        for seq in updates.finished:
            if seq.row is not None:
                self._release(seq.row)
            # This drops finished entries from the queue, which would keep their adapter alive.
            self.waiting.first_with(seq.adapter)

    def _requeue_outgrown(self, short_context: int) -> None:
        """Restarts the LongRoPE sequences that have halted one token past the short context."""
        for row in np.flatnonzero(self.batch.num_tokens == short_context + 1).tolist():
            if not (seq := self.batch.running[row]).uses_long_rope and len(seq) > short_context:
                self.add(self._release(row))

    def _schedule_decodes(self) -> None:
        """Gives each decoding sequence one token, and preempts others if it needs a page."""
        batch = self.batch
        # A sequence whose last token is already being sampled has nothing left to compute.
        batch.num_scheduled_tokens[:] = (batch.decoding != PREFILLING) & (
            batch.num_tokens < batch.limit
        )
        lengths = batch.num_computed_tokens + batch.num_scheduled_tokens
        for row in self.kv_cache_manager.allocate_decodes(lengths):
            while row in batch.running and not self.kv_cache_manager.allocate(
                row, int(lengths[row])
            ):
                self._preempt(self._least_urgent())

    def _schedule_prefills(self) -> list[int]:
        """Spends the rest of the budget on prompts, most urgent first. Returns their rows."""
        batch, rows = self.batch, []
        behind = (batch.num_tokens > batch.num_computed_tokens) & (batch.decoding == PREFILLING)
        prefilling = [batch.running[row] for row in np.flatnonzero(behind).tolist()]
        prefilling.sort(key=lambda seq: seq.queue_order, reverse=True)
        admitting = True
        while (left := self._budget_left()) > 0:
            if self._postponed and len(self._postponed) >= len(batch.free_rows):
                admitting = False  # The rows that are left are kept for those.
            head = self._next_waiting() if admitting else None
            if head and self.config.whole_prompts and not self._fits_whole(head, left):
                break
            if head and not (prefilling and prefilling[-1].queue_order < head.queue_order):
                seq, admitting = head, self._admit(head)
            elif prefilling:
                seq = prefilling.pop()
            else:
                break
            if seq.row is not None and (count := self._allocate_chunk(seq, seq.row, left)):
                self._set_chunk(seq.row, count)
                rows.append(seq.row)
            elif seq.images and seq.row is not None:
                admitting = False  # Its picture needs more room, which later ones would take.
                if self.kv_cache_manager.is_new(seq.row):
                    self.add(self._release(seq.row))  # It may share pages that a chunk gives up.
        if admitting and not rows and (head := self._next_waiting()):
            self._preempt_for(head)  # Decodes took the whole budget, so it runs in the next step.
        return rows

    def _fits_whole(self, seq: S, left: int) -> bool:
        used = int(self.batch.num_scheduled_tokens.sum())
        return len(seq) <= (min(left, self.config.usual_tokens - used) if used else left)

    def _budget_left(self) -> int:
        budget = self.config.token_budget(self.batch.captured_size)
        return budget - int(self.batch.num_scheduled_tokens.sum())

    def _allocate_chunk(self, seq: S, row: int, most: int) -> int:
        """Finds pages for up to `most` more tokens of a prompt, and returns how many fit.

        Pages can fall short in a group with a sliding window, and for text that a constraint added.
        Then less urgent sequences are preempted until at least one token fits.
        """
        manager, computed = self.kv_cache_manager, int(self.batch.num_computed_tokens[row])
        count = wanted = self._chunk(row, min(most, len(seq) - computed))
        while not manager.allocate(row, computed + count):
            while not (count := self._chunk(row, manager.tokens_that_fit(row, computed, wanted))):
                if (victim := self._least_urgent()) is seq:
                    return 0
                self._preempt(victim)
        return count

    def _chunk(self, row: int, count: int) -> int:
        """Shortens a row's chunk, if it would end inside a picture whose tokens see each other."""
        images, start = self.batch.running[row].images, int(self.batch.num_computed_tokens[row])
        return images.chunk(start, count) if images else count

    def _set_chunk(self, row: int, count: int) -> None:
        """Schedules `count` of a row's prompt tokens, in place of any larger count.

        Their full pages enter the prefix cache at once. Every layer writes a step's keys before it
        reads any, so a later sequence of the same step can share them.
        """
        batch, start = self.batch, int(self.batch.num_computed_tokens[row])
        if earlier := int(batch.num_scheduled_tokens[row]):
            self.kv_cache_manager.retract(row, start + count, start + earlier)
        batch.num_scheduled_tokens[row] = count
        names = self.kv_cache_manager.publish(batch.running[row], row, start, start + count)
        self.kv_cache_manager.prefix_cache.will_write(names)
        if states := self.kv_cache_manager.states:
            states.set_chunk(batch.running[row], row, start, start + count)

    def _next_waiting(self) -> S | None:
        """Returns the most urgent waiting sequence, unless its adapter must wait for a slot.

        Sequences of its priority whose adapters have a slot may then overtake it, but only a
        batch's worth for each slot. So some slot falls idle in the end, and none starves.
        """
        first, slots = self.waiting.first(), self.batch.adapters
        if first is None or slots.has_room(first.adapter) or self._free_adapter_slot_for(first):
            return first
        may_overtake = (
            a for a, n in slots.slot_of.items() if self._overtakes[n] < self.config.max_seqs
        )
        others = filter(None, map(self.waiting.first_with, (None, *may_overtake)))
        equals = (seq for seq in others if seq.priority == first.priority)
        return min(equals, key=lambda seq: seq.queue_order, default=None)

    def _free_adapter_slot_for(self, seq: S) -> bool:
        """Preempts all the users of one adapter, if all of them have a less urgent priority."""
        running = self.batch.running.values()
        needed = {None, *(other.adapter for other in running if other.priority <= seq.priority)}
        if victims := [other for other in running if other.adapter not in needed]:
            adapter = max(victims, key=lambda other: other.queue_order).adapter
            for victim in victims:
                if victim.adapter == adapter:
                    self._preempt(victim)
        return bool(victims)

    def _admit(self, seq: S) -> bool:
        """Starts a waiting sequence, preempting less urgent priorities if that makes room."""
        if seq in self._just_preempted:
            return False  # Its newest token may still be on the device.
        slot_of = self.batch.adapters.slot_of
        overtakes, loads = seq is not self.waiting.first(), seq.adapter not in slot_of
        while not self._try_to_start(seq):
            if not self._preempt_for(seq):
                return False
        if seq.adapter is not None and seq.row is not None:
            slot = slot_of[seq.adapter]
            self._overtakes[slot] = 0 if loads else self._overtakes[slot] + overtakes
        return True

    def _try_to_start(self, seq: S) -> bool:
        """Gives a sequence a row and its first pages, or postpones it. False means no room."""
        batch, limit, short = self.batch, seq.limit, self.config.short_context
        if not batch.has_room_for(seq):
            return False
        if short and not seq.uses_long_rope:
            if len(seq) > short:
                seq.switch_to_long_rope()
            else:
                limit = min(limit, short + 1)
        row, hit = batch.free_rows[-1], self.kv_cache_manager.prefix_cache.find(seq)
        gain = hit.tokens_later - hit.tokens
        if gain >= self.config.fewest_shared and seq.postponements_left:
            seq.is_postponed, seq.postponements_left = True, seq.postponements_left - 1
            self._postponed.append(seq)
            return True
        if (cached := self.kv_cache_manager.admit(seq, row, hit, len(batch.running))) is None:
            return False
        batch.admit(seq, cached, limit, hit.record)
        if self.config.state_slots and (other := self.waiting.first()):
            self.kv_cache_manager.expect(seq, row, other)
        return True

    def _release(self, row: int) -> S:
        """Frees a row and its pages, and returns its sequence."""
        seq = self.batch.running[row]
        # A surplus token may have been computed, which the host never accepted.
        computed = min(int(self.batch.num_computed_tokens[row]), len(seq))
        self.kv_cache_manager.free(seq, row, computed)
        self.batch.release(row)
        return seq

    def _least_urgent(self) -> S:
        return max(self.batch.running.values(), key=operator.attrgetter("queue_order"))

    def _preempt_for(self, seq: S) -> bool:
        """Preempts one sequence of a less urgent priority than `seq`, if one is running."""
        victim = self._least_urgent()
        if found := victim.priority > seq.priority:
            self._preempt(victim)
        return found

    def _preempt(self, seq: S) -> None:
        """Frees a running sequence's pages and queues it again.

        It keeps its tokens, and later recomputes those that the prefix cache has lost.
        """
        assert seq.row is not None
        self.add(self._release(seq.row))
        self._just_preempted.add(seq)
        self.preemptions += 1
        seq.preemptions += 1

    def _trim_to_bucket(self, chunk_rows: list[int]) -> None:
        """Ends the step on the edge of the bucket below, if the one above means much padding."""
        batch, buckets = self.batch, self.config.token_buckets
        # The last to be admitted may have lowered the budget, by capturing more layers.
        self._shorten_chunks(chunk_rows, -self._budget_left())
        total = int(batch.num_scheduled_tokens.sum())
        above = bisect.bisect_left(buckets, total)
        if not above or buckets[above] - total <= self.config.cheap_padding:
            return
        if any((images := batch.running[row].images) and images.two_way for row in chunk_rows):
            return  # Nothing might be left of the step.
        if (excess := total - buckets[above - 1]) < batch.num_scheduled_tokens[chunk_rows].sum():
            self._shorten_chunks(chunk_rows, excess)

    def _shorten_chunks(self, chunk_rows: list[int], excess: int) -> None:
        """Takes `excess` tokens off the last chunks. A row left with none leaves the list."""
        counts = self.batch.num_scheduled_tokens
        while excess > 0:
            row = chunk_rows.pop()
            cut = int(counts[row]) - self._chunk(row, max(int(counts[row]) - excess, 0))
            self._set_chunk(row, int(counts[row]) - cut)
            excess -= cut
            if counts[row]:
                chunk_rows.append(row)
            elif self.kv_cache_manager.is_new(row):
                # It may share pages that an earlier chunk is about to give up.
                self.add(self._release(row))
