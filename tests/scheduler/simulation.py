"""Drives a scheduler against a pretend device that checks every step. No JAX."""

import collections
import itertools
import zlib

import numpy as np

from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.output import LAST_SAMPLED, SequenceUpdates
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import Sequence


def continued(prompt, length):
    """The pretend model. Two token ids make it likely that sequences share what they generate."""
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(zlib.adler32(bytes(tokens)) % 7 % 2)
    return tuple(tokens)


def limits(**changes):
    ample = {"max_seqs": 4, "max_model_len": 64, "pages_per_group": 64, "page_size": 4}
    return SchedulerConfig(**ample | {"token_buckets": (64,)} | changes)


class Simulation:
    def __init__(self, limits, *, overlapped=False):
        self.limits, self.overlapped = limits, overlapped
        self.scheduler = Scheduler(limits, sampling_words=1)
        self.live, self.finished, self.steps = [], [], 0
        self.rejects = lambda: False  # Whether a constraint refuses the next token.
        self.drafter = None  # A step that has one waits for the step before.
        self._truth, self._ends_at, self._wanted = {}, {}, {}
        self._numbers = itertools.count()
        self._in_flight = []
        # The device's state, which only steps change.
        self._kv_cache = {}  # By slot: the group, salt and tokens that its keys were computed from.
        self._states = {}  # By slot: the salt and tokens that a recurrent state has seen.
        self._table = {}
        self._seen = {}  # Each sequence's tokens as the last step had them, with any draft.
        self._last_sampled = {}
        self._adapters = {-1: None}
        self._spans = []  # Those of the step whose results have yet to be read.
        self.prompt_outputs = collections.defaultdict(dict)  # By sequence and position.

    def add(self, prompt, new=1, *, priority=0, stops_after=None, **fields):
        number, limit = next(self._numbers), len(prompt) + new
        seq = Sequence(
            prompt=np.array(prompt, np.int32),
            limit=limit,
            queue_order=(priority, 0.0, number),
            sampling=(number,),
            **fields,
        )
        self._truth[seq] = continued(prompt, limit)
        self._ends_at[seq] = len(prompt) + min(new, stops_after or new)
        self._wanted[seq] = seq.wanted_positions
        self.live.append(seq)
        self.scheduler.add(seq)
        return seq

    def abort(self, seq):
        self.live.remove(seq)
        seq.finish_reason = "stop"
        self.scheduler.update_from_output(SequenceUpdates([seq], set()))
        self._check_pages()

    def step(self):
        if self.drafter:
            results, self._in_flight = self._in_flight, []
            self._read_spans()
            self._finish(results)
        scheduler = self.scheduler
        scheduler.plan()
        if self.drafter:
            wanted = self.drafter.draft_lengths(*scheduler.room_for_drafts())
            lengths = scheduler.reserve_drafts(wanted)
            drafts = self.drafter.draft(lengths, scheduler)
            scheduler.add_drafts({seq: drafts.get(seq, []) for seq in lengths})
        scheduled = scheduler.commit()
        self._check_pages()
        results = self._run(scheduled) if scheduled else []
        self.steps += 1
        if scheduled and scheduled.only_decodes:
            count = scheduler.room_for_steps(scheduled, self.limits.max_burst)
            for later in scheduler.schedule_ahead(scheduled, count - 1):
                results += self._run(later)
                self.steps += 1
            self._check_pages()
        self._read_spans()
        self._spans = scheduled.prompt_spans if scheduled else []
        if not self.overlapped or (scheduled and scheduled.drafts):
            self._read_spans()
        if scheduled and scheduled.drafts:
            self._finish_drafts(scheduled.drafts, results)
        elif self.overlapped:
            results, self._in_flight = self._in_flight, results
            self._finish(results)
        else:
            self._finish(results)
        return scheduled

    def _read_spans(self):
        """A position's output is all that decides its logprob: the tokens up to its target."""
        while self._spans:
            span = self._spans.pop(0)
            seq, outputs = span.seq, {}
            if span.served:
                recorded = {p: it for _, chunk in span.served[1].chunks for p, it in chunk.items()}
                outputs = {p: recorded[p] for p in span.served[0]}
            outputs |= {p: self.output_at(seq, p) for p in span.positions}
            if span.record:
                span.record.add(span.positions, outputs, 0)
            self.prompt_outputs[seq] |= outputs
            seq.wanted_positions = range(span.positions.stop, seq.wanted_positions.stop)

    def output_at(self, seq, position):
        return seq.query_kinds, seq.cache_salt, seq.adapter, *seq.prompt[: position + 2]

    def truth(self, seq):
        return self._truth[seq]

    def _finish_drafts(self, drafts, results):
        rejected, ended = set(), []
        for span in drafts:
            draws = results[span.index : span.index + len(span.tokens) + 1]
            for (seq, token), guess in zip(draws, [*span.tokens, None], strict=True):
                assert seq is span.seq
                if self.rejects():
                    rejected.add(seq)
                    break
                seq.output.append(token)
                if len(seq) == self._ends_at[seq]:
                    ended.append(seq)
                if token != guess or seq in ended:
                    break
        self.scheduler.drop_drafts(drafts)
        self.scheduler.update_from_output(SequenceUpdates([], rejected))
        for seq in ended:
            self._end(seq)
        self._finish([each for each in results if all(each[0] is not d.seq for d in drafts)])

    def _end(self, seq):
        assert (*seq.prompt, *seq.output) == self._truth[seq][: len(seq)]
        assert self.prompt_outputs[seq] == {p: self.output_at(seq, p) for p in self._wanted[seq]}
        self.finished.append(seq)
        self.abort(seq)

    def _finish(self, results):
        for seq, token in results:
            if not (seq.finish_reason or seq.is_beam) and self.rejects():
                self.scheduler.update_from_output(SequenceUpdates([], {seq}))
                self._in_flight = [each for each in self._in_flight if each[0] is not seq]
            elif not seq.finish_reason:
                seq.output.append(token)
                if len(seq) == self._ends_at[seq]:
                    self._end(seq)

    def drain(self):
        self.rejects = lambda: False
        # Enough for each sequence to run alone, a token a step, and be recomputed for each other.
        for _ in range(2 * sum(seq.limit for seq in self.live) * len(self.live)):
            if not self.live:
                break
            self.step()
        assert not self.live
        assert self.scheduler.schedule() is None
        assert not self.scheduler.kv_cache_manager.allocator._protected
        assert self.scheduler.kv_cache_manager.allocator.available == self.limits.total_pages
        if states := self.scheduler.kv_cache_manager.states:
            assert states.allocator.reclaimable == self.limits.state_slots

    def _run(self, scheduled):
        size, running = self.limits.page_size, self.scheduler.batch.running
        assert 0 < len(scheduled.rows) <= self.limits.token_buckets[-1]
        slots = scheduled.slot_mappings
        assert len(np.unique(slots)) == slots.size
        assert 0 <= slots.min() <= slots.max() < self.limits.total_pages * size
        assert (
            scheduled.rows.tolist() == np.repeat(scheduled.run_rows, scheduled.run_lengths).tolist()
        )
        assert scheduled.run_rows.max() < self.limits.max_seqs
        for group, entries in scheduled.shared_pages.items():
            for row, column, page in entries.T.tolist():
                self._table[group, row, column] = page
        assert len(scheduled.sampled) <= self.limits.max_draws
        self._seen = self._truth | {
            span.seq: (*self._truth[span.seq][: len(span.seq)], *span.tokens)
            for span in scheduled.drafts
        }
        self._kv_cache |= {
            target * size + offset: self._kv_cache.get(source * size + offset)
            for source, target in scheduled.copied_pages
            for offset in range(size)
        }
        if self.limits.state_slots:
            self._run_segments(scheduled)

        if self.limits.adapter_slots:
            self._adapters |= scheduled.adapter_loads
            slots = scheduled.adapter_slots.tolist()
            assert slots == sorted(slots) and slots[-1] < self.limits.adapter_slots
            assert [self._adapters[s] for s in slots] == [
                running[r].adapter for r in scheduled.rows
            ]

        tokens = np.stack([scheduled.token_ids, scheduled.positions, scheduled.rows], 1).tolist()
        for (token, position, row), slots in zip(
            tokens, scheduled.slot_mappings.T.tolist(), strict=True
        ):
            seq = running[row]
            prefix = self._seen[seq][: position + 1]
            assert position < seq.limit - 1
            assert (self._last_sampled[row] if token == LAST_SAMPLED else token) == prefix[-1]
            for group, slot in enumerate(slots):
                self._table[group, row, position // size] = slot // size
                self._kv_cache[slot] = group, seq.cache_salt, seq.adapter, prefix
        for start, length in zip(scheduled.run_starts, scheduled.run_lengths, strict=True):
            _, first, row = tokens[start]
            seq = running[row]
            for group, window in enumerate(self.limits.windows):
                for position in range(max(first + 1 - window, 0) if window else 0, first + length):
                    slot = self._table[group, row, position // size] * size + position % size
                    prefix = self._seen[seq][: position + 1]
                    assert self._kv_cache[slot] == (group, seq.cache_salt, seq.adapter, prefix)

        results = []
        for seq, index, words in zip(
            scheduled.sampled, scheduled.sampled_tokens, scheduled.sampling, strict=True
        ):
            _, position, row = tokens[index]
            assert running[row] is seq and tuple(words) == seq.sampling
            self._last_sampled[row] = continued(self._seen[seq][: position + 1], position + 2)[-1]
            results.append((seq, self._last_sampled[row]))
        return results

    def _run_segments(self, scheduled):
        covered = []
        assert len(scheduled.state_segments) <= len(scheduled.rows)
        for start, length, source, target in scheduled.state_segments.tolist():
            seq = self.scheduler.batch.running[scheduled.rows[start]]
            first, origin = scheduled.positions[start], (seq.cache_salt, seq.adapter)
            assert length > 0 and scheduled.rows[start + length - 1] == seq.row
            before = (*origin, ()) if source < 0 else self._states[source]
            assert before == (*origin, self._seen[seq][:first])
            assert 0 <= target < self.limits.state_slots
            self._states[target] = (*origin, self._seen[seq][: first + length])
            covered += range(start, start + length)
        assert sorted(covered) == list(range(len(scheduled.rows)))

    def _check_pages(self):
        running, manager = self.scheduler.batch.running, self.scheduler.kv_cache_manager
        assert set(running.values()) <= set(self.live)
        holders, pages = collections.Counter(), self.limits.total_pages
        for row, (group, table) in itertools.product(running, enumerate(manager.block_tables)):
            held = table[row, manager.start[group, row] : manager.end[group, row]].tolist()
            # A window may also keep what it has passed in the burst before.
            passed = self.limits.pages_of(self.limits.max_burst - 1)
            assert len(held) <= self.limits.peak_pages[group] + passed
            holders.update(held)
        assert manager.allocator.users == [holders[page] for page in range(pages)]
        assert manager.allocator.reclaimable == pages - len(holders)
