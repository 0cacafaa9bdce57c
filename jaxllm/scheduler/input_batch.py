"""The running sequences: a row each in a few arrays, and the pages that they hold."""

from collections import Counter
from typing import Generic

import numpy as np

from jaxllm.scheduler.adapters import AdapterSlots
from jaxllm.scheduler.output import (
    LAST_SAMPLED,
    LONG,
    PromptSpan,
    S,
    SchedulerConfig,
    SchedulerOutput,
)
from jaxllm.scheduler.pages import PageAllocator
from jaxllm.scheduler.sequence import Ints


class InputBatch(Generic[S]):
    """For every row in use, computed + count <= known <= limit. Free rows are all zero."""

    def __init__(self, config: SchedulerConfig, sampling_words: int) -> None:
        self.config = config
        self.allocator = PageAllocator(config.pages)
        self.adapters = AdapterSlots(config.adapter_slots)
        self._adapter_slot = np.zeros(config.max_seqs, np.int32)
        self.running: dict[int, S] = {}
        self.capture_layers: Counter[int] = (
            Counter()
        )  # How many running sequences tap each inner layer.
        self._free_rows = list(reversed(range(config.max_seqs)))
        self._lengths = np.zeros((6, config.max_seqs), np.int32)
        self.num_computed_tokens: Ints = self._lengths[
            0
        ]  # Tokens in the pool once earlier plans have run.
        self.num_scheduled_tokens: Ints = self._lengths[1]  # Tokens in the plan being made.
        self.num_tokens: Ints = self._lengths[
            2
        ]  # Tokens that exist, one still on the device included.
        self.limit: Ints = self._lengths[3]
        self.held: Ints = self._lengths[4]  # Pages.
        self.decoding: Ints = self._lengths[5]  # 1 once its next token is on the device.
        self.table = np.zeros((config.max_seqs, config.pages_per_seq), np.int32)
        self._sampling = np.zeros((config.max_seqs, sampling_words), np.int32)
        self._admitted: set[int] = set()  # By the plan being made.
        self._copies: dict[int, tuple[int, int]] = {}  # For some of those.

    def admit(self, seq: S) -> bool:
        """Gives it a row and all its pages, if there is room. Its adapter must have room."""
        if not self._free_rows:
            return False
        size, allocator, shared = self.config.page_size, self.allocator, []
        limit, short = seq.limit, self.config.short_context
        if short and not seq.long:
            if len(seq) > short:
                seq.become_long()
            else:
                limit = min(limit, short + 1)
        # The last token is always computed, for its logits.
        reusable, tail = seq.wanted_positions.start if seq.wanted_positions else len(seq) - 1, []
        if self._caches(seq) and seq.reads_cache:
            shared = allocator.lookup(seq.page_hashes(reusable // size, size))
            if seq.branches and len(shared) == reusable // size:
                tail = allocator.lookup([seq.tail_hash(reusable, size)])
        needed = -(-len(seq) // size) - len(shared)
        # A page is kept back for each running sequence, or the newcomer would soon be evicted.
        if needed + len(self.running) > allocator.available - allocator.count_idle(shared):
            return False
        allocator.share(shared)
        pages = shared + [allocator.allocate() for _ in range(needed)]
        seq.row = row = self._free_rows.pop()
        self.running[row] = seq
        self._admitted.add(row)
        self._adapter_slot[row] = self.adapters.acquire(seq.adapter)
        if seq.capture_layers:
            self.capture_layers += Counter(seq.capture_layers)
        if tail:
            self._copies[row] = tail[0], pages[len(shared)]
        num_computed_tokens = reusable if tail else len(shared) * size
        self._lengths[:, row] = num_computed_tokens, 0, len(seq), limit, len(pages), 0
        self.table[row, : len(pages)] = pages
        self._sampling[row] = seq.sampling or 0
        return True

    def _caches(self, seq: S) -> bool:
        return self.config.prefix_caching or seq.branches

    def is_new(self, row: int) -> bool:
        return row in self._admitted

    def release(self, row: int) -> S:
        """Frees a row. The full pages that it generated join the prefix cache."""
        seq = self.running.pop(row)
        size, num_computed_tokens = (
            self.config.page_size,
            min(int(self.num_computed_tokens[row]), len(seq)),
        )
        self._publish(seq, row, len(seq.prompt), num_computed_tokens)
        if seq.branches and num_computed_tokens % size and not self.is_new(row):
            tail = int(self.table[row, num_computed_tokens // size])
            self.allocator.publish([seq.tail_hash(num_computed_tokens, size)], [tail])
        self.allocator.release(self.table[row, : self.held[row]].tolist())
        self.adapters.release(seq.adapter)
        if seq.capture_layers:
            self.capture_layers -= Counter(seq.capture_layers)
        self._lengths[:, row] = 0
        self._free_rows.append(row)
        self._admitted.discard(row)
        self._copies.pop(row, None)
        seq.row = None
        return seq

    def step_back(self, row: int) -> None:
        """Forgets the row's tokens on the device. The host's last is computed again, for logits."""
        num_tokens = len(self.running[row])
        self.num_computed_tokens[row], self.num_tokens[row], self.decoding[row] = (
            num_tokens - 1,
            num_tokens,
            0,
        )
        self._sampling[row] = self.running[row].sampling or 0

    def grow(self, row: int) -> None:
        self.table[row, self.held[row]] = self.allocator.allocate()
        self.held[row] += 1

    def set_chunk(self, row: int, count: int) -> None:
        """Plans `count` of the host's tokens for a row, in place of any larger count.

        Its full pages are published at once. Every layer writes a step's keys before it reads
        any, so a later sequence of the same step can share them.
        """
        size, start = self.config.page_size, int(self.num_computed_tokens[row])
        dropped = self.table[
            row, (start + count) // size : (start + self.num_scheduled_tokens[row]) // size
        ]
        self.allocator.retract(dropped.tolist())
        self.num_scheduled_tokens[row] = count
        self._publish(self.running[row], row, start, start + count)

    def _publish(self, seq: S, row: int, start: int, stop: int) -> None:
        size = self.config.page_size
        first, last = start // size, stop // size
        if first < last and self._caches(seq):
            hashes = seq.page_hashes(last, size)[first:]
            self.allocator.publish(hashes, self.table[row, first:last].tolist())

    def commit(self) -> SchedulerOutput[S] | None:
        """Turns the counts into a plan, and advances the rows as if it had run."""
        run_rows = np.flatnonzero(self.num_scheduled_tokens).astype(np.int32)
        if not len(run_rows):
            return None
        if self.config.adapter_slots:
            run_rows = run_rows[np.argsort(self._adapter_slot[run_rows], kind="stable")]
        loads, self.adapters.loads = self.adapters.loads, {}
        size, lengths = self.config.page_size, self.num_scheduled_tokens[run_rows]
        ends = np.cumsum(lengths, dtype=np.int32)
        starts = ends - lengths
        rows = np.repeat(run_rows, lengths)
        shift = np.repeat(self.num_computed_tokens[run_rows] - starts, lengths)
        positions = np.arange(len(rows), dtype=np.int32) + shift

        token_ids, begun, prompt_spans = np.full(len(rows), LAST_SAMPLED, np.int32), [], []
        for run in np.flatnonzero(self.decoding[run_rows] == 0):
            seq, first = self.running[run_rows[run]], int(positions[starts[run]])
            token_ids[starts[run] : ends[run]] = seq.tokens(first, first + lengths[run])
            if seq.cached_tokens is None:
                seq.cached_tokens = first
                begun.append(seq)
            low, high = max(first, seq.wanted_positions.start), first + int(lengths[run])
            if wanted := range(low, min(high, seq.wanted_positions.stop)):
                prompt_spans.append(PromptSpan(seq, wanted, int(starts[run]) + low - first))

        if self.config.short_context:
            long = np.array([self.running[row].long for row in run_rows.tolist()], np.int32)
            token_ids += LONG * np.repeat(long, lengths)

        shared_pages, copied_pages = self._shared_pages(), list(self._copies.values())
        self.num_computed_tokens += self.num_scheduled_tokens
        self.num_scheduled_tokens[:] = 0
        self._admitted.clear()
        self._copies.clear()
        caught_up = (
            (self.num_computed_tokens == self.num_tokens) & (self.num_tokens < self.limit)
        )[run_rows]
        sampled_rows = run_rows[caught_up]
        self.num_tokens[sampled_rows] += 1
        self.decoding[sampled_rows] = 1
        return SchedulerOutput(
            run_rows=run_rows,
            run_starts=starts,
            run_lengths=lengths,
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            slots=self.table[rows, positions // size] * size + positions % size,
            adapter_slots=self._adapter_slot[rows],
            adapter_loads=loads,
            tables=self.table,
            shared_pages=shared_pages,
            copied_pages=copied_pages,
            begun=begun,
            prompt_spans=prompt_spans,
            capture_layers=tuple(sorted(self.capture_layers)),
            sampled=[self.running[row] for row in sampled_rows.tolist()],
            sampled_tokens=ends[caught_up] - 1,
            sampling=self._sampling[sampled_rows],
        )

    def _shared_pages(self) -> Ints:
        entries = [np.zeros((3, 0), np.int32)]
        for row in self._admitted:
            if pages := self.num_computed_tokens[row] // self.config.page_size:
                entry = np.full(pages, row), np.arange(pages), self.table[row, :pages]
                entries.append(np.array(entry, np.int32))
        return np.concatenate(entries, axis=1)
