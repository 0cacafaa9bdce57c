"""Keeps the running sequences as rows of a few arrays, and lays a step's tokens out from them."""

from collections import Counter
from typing import Any, Generic

import numpy as np

from jaxllm.scheduler.adapters import AdapterSlots
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.interventions import SteeringTable
from jaxllm.scheduler.kv_cache_manager import KVCacheManager
from jaxllm.scheduler.output import LAST_SAMPLED, LONG, DraftSpan, PromptSpan, S, SchedulerOutput
from jaxllm.scheduler.prefix_cache import PrefixCache
from jaxllm.scheduler.prompt_records import PromptRecord
from jaxllm.scheduler.sequence import Ints
from jaxllm.sites import Site

# The values of `InputBatch.decoding`. The last two say where a decoding row's next input is.
PREFILLING, ON_DEVICE, ON_HOST = range(3)


class InputBatch(Generic[S]):
    """Holds the lengths of each running sequence. Free rows are all zero.

    Every row keeps num_computed_tokens + num_scheduled_tokens <= num_tokens <= limit.
    """

    def __init__(self, config: SchedulerConfig, sampling_words: int) -> None:
        self._config = config
        self.running: dict[int, S] = {}  # By row.
        self.free_rows = list(reversed(range(config.max_seqs)))
        self.adapters = AdapterSlots(config.adapter_slots)
        self._captures: Counter[tuple[Site, int]] = Counter()  # How many rows need each.
        self.captured_size = 0  # That of all those sites, in residuals.
        self._steering_tables: Counter[SteeringTable] = Counter()  # How many rows have each.
        self._intervened: set[int] = set()  # The rows that `SchedulerOutput.intervened` lists.
        self._pictured = False  # Whether any sequence has had pictures.
        # By row: where its last picture ends, and M-RoPE's shift from there on.
        self._pictures_end, self._rope_shift = np.zeros((2, config.max_seqs), np.int32)
        self._lengths = np.zeros((5, config.max_seqs), np.int32)
        # The tokens that are in the KV cache once the steps scheduled earlier have run.
        self.num_computed_tokens: Ints = self._lengths[0]
        self.num_scheduled_tokens: Ints = self._lengths[1]  # In the step being scheduled.
        # This includes a draft, and a token that is still on the device.
        self.num_tokens: Ints = self._lengths[2]
        self.limit: Ints = self._lengths[3]
        self.decoding: Ints = self._lengths[4]
        self._drafts: dict[int, list[int]] = {}  # By row, for the step being scheduled.
        # By row: the record of its prompt outputs, and that which serves those before its start.
        self._records: dict[int, PromptRecord] = {}
        self._sources: dict[int, PromptRecord] = {}
        self._adapter_slot = np.zeros(config.max_seqs, np.int32)
        self._sampling = np.zeros((config.max_seqs, sampling_words), np.int32)

    def has_room_for(self, seq: S) -> bool:
        """Says whether there is a row for a sequence, and room for its steering and its sites."""
        if not self.free_rows:
            return False
        if self._captures or seq.captures:  # Each running sequence needs a token in every step.
            size = sum(size for _, size in {*self._captures, *seq.captures})
            if size > self._config.most_captured(len(self.running) + 1):
                return False
        if seq.steering is None:
            return True
        rows = sum(len(table.digests) for table in {*self._steering_tables, seq.steering.table})
        return rows <= self._config.steering_slots

    def admit(
        self, seq: S, num_computed_tokens: int, limit: int, source: PromptRecord | None = None
    ) -> None:
        """Gives a sequence the last of `free_rows`. There must be a slot for its adapter."""
        seq.row = row = self.free_rows.pop()
        self.running[row] = seq
        if source and num_computed_tokens > seq.wanted_positions.start:
            self._sources[row] = source
        self._adapter_slot[row] = self.adapters.acquire(seq.adapter)
        if seq.captures:
            self._set_captures(self._captures + Counter(seq.captures))
        if seq.steering:
            self._steering_tables[seq.steering.table] += 1
        if seq.steering or seq.embeds or seq.known:
            self._intervened.add(row)
        if images := seq.images:
            self._pictured, self._pictures_end[row] = True, images.stop
            self._rope_shift[row] = images.last_rope_shift
        self._lengths[:, row] = num_computed_tokens, 0, len(seq), limit, PREFILLING
        self._sampling[row] = seq.sampling or 0

    def _set_captures(self, captures: Counter[tuple[Site, int]]) -> None:
        self._captures, self.captured_size = captures, sum(size for _, size in captures)

    def _depth(self, run_rows: Ints) -> int | None:
        """Returns the most layers that these rows need, or None if any needs them all."""
        depths: list[Any] = [self.running[row].depth for row in run_rows.tolist()]
        return None if None in depths else max(depths)

    def release(self, row: int) -> None:
        seq = self.running.pop(row)
        self.adapters.release(seq.adapter)
        if seq.captures:
            self._set_captures(self._captures - Counter(seq.captures))
        if seq.steering:
            self._steering_tables -= Counter([seq.steering.table])
        self._intervened.discard(row)
        self._records.pop(row, None)
        self._sources.pop(row, None)
        self._lengths[:, row] = self._pictures_end[row] = self._rope_shift[row] = 0
        self.free_rows.append(row)
        seq.row = None

    def resume(self, row: int, unchanged: int = LONG) -> None:
        """Goes on from the host's tokens, of which so many first ones are those that the row had.

        Any sampled token is discarded. The host's last token runs in any case, for its logits.
        """
        seq = self.running[row]
        self.num_computed_tokens[row] = min(self.num_computed_tokens[row], unchanged, len(seq) - 1)
        self.num_tokens[row], self.decoding[row] = len(seq), PREFILLING
        self._sampling[row] = seq.sampling or 0

    def add_draft(self, row: int, tokens: list[int]) -> None:
        """Adds guessed tokens to the step of a row that catches up with the host's tokens."""
        self._drafts[row], self.decoding[row] = tokens, ON_HOST
        self.num_scheduled_tokens[row] += len(tokens)
        self.num_tokens[row] += len(tokens)

    def drop_draft(self, row: int, unchanged: int) -> None:
        """Forgets what a row computed beyond the tokens that its sequence has accepted."""
        self.resume(row, unchanged)
        if self.num_computed_tokens[row] == self.num_tokens[row] - 1:
            self.decoding[row] = ON_HOST

    def _prompt_spans(
        self, seq: S, chunk: range, index: int, cache: PrefixCache
    ) -> list[PromptSpan[Any]]:
        """Returns the spans of a sequence and its twins, for a chunk that starts at `index`."""
        assert seq.row is not None
        wanted = seq.wanted_positions
        if not (own := range(max(chunk.start, wanted.start), min(chunk.stop, wanted.stop))):
            return []
        source, record = self._sources.pop(seq.row, None), self._records.get(seq.row)
        served = (range(wanted.start, own.start), source) if source else None
        if not record and seq.query_kinds and wanted[1:] and cache.is_used_by(seq):
            record = self._records[seq.row] = PromptRecord(cache.records, wanted)
        if record:
            record.positions = range(record.positions.start, own.stop)
            cache.records.enter(record, seq.query_kinds, cache.names(seq, own.start, chunk.stop))
        index += own.start - chunk.start
        twins = (PromptSpan(twin, own, index, None, served, seq) for twin in seq.twins or ())
        return [PromptSpan(seq, own, index, record, served), *twins]

    def _pictures(self, run_rows: Ints, starts: Ints, lengths: Ints) -> dict[str, Any]:
        """Returns the fields of `SchedulerOutput` that concern pictures, for these runs [runs]."""
        firsts = self.num_computed_tokens[run_rows]
        runs = np.flatnonzero(firsts < self._pictures_end[run_rows]).tolist()
        pictured = {run: self.running[run_rows[run]] for run in runs}
        if not self._config.mrope:
            return {"pictured": pictured}
        shifts = np.tile(np.repeat(self._rope_shift[run_rows], lengths), (3, 1))
        for run, seq in pictured.items():
            assert seq.images
            own = seq.images.rope_shifts(firsts[run], firsts[run] + lengths[run])
            shifts[:, starts[run] : starts[run] + lengths[run]] = own
        return {"pictured": pictured, "rope_shifts": shifts}

    def commit(self, kv_cache_manager: KVCacheManager) -> SchedulerOutput[S] | None:
        """Turns `num_scheduled_tokens` into a step, and advances the rows as if it had run."""
        run_rows = np.flatnonzero(self.num_scheduled_tokens).astype(np.int32)
        if not len(run_rows):
            return None
        run_rows = kv_cache_manager.by_prefix(run_rows)
        if self._config.adapter_slots:
            run_rows = run_rows[np.argsort(self._adapter_slot[run_rows], kind="stable")]
        loads, self.adapters.loads = self.adapters.loads, {}
        lengths = self.num_scheduled_tokens[run_rows]
        ends = np.cumsum(lengths, dtype=np.int32)
        starts = ends - lengths
        rows = np.repeat(run_rows, lengths)
        shift = np.repeat(self.num_computed_tokens[run_rows] - starts, lengths)
        positions = np.arange(len(rows), dtype=np.int32) + shift

        token_ids, begun, prompt_spans = np.full(len(rows), LAST_SAMPLED, np.int32), list[Any](), []
        drafts, self._drafts = self._drafts, {}
        for run in np.flatnonzero(self.decoding[run_rows] != ON_DEVICE):
            seq, first = self.running[run_rows[run]], int(positions[starts[run]])
            known = seq.tokens(first, first + lengths[run])
            draft = drafts.get(run_rows[run])
            token_ids[starts[run] : ends[run]] = [*known, *draft] if draft else known
            if seq.cached_tokens is None:
                seq.cached_tokens = first
                for twin in seq.twins or ():
                    twin.cached_tokens = len(twin.prompt)
                begun += seq, *(seq.twins or ())
            if seq.wanted_positions:
                chunk, cache = range(first, first + lengths[run]), kv_cache_manager.prefix_cache
                prompt_spans += self._prompt_spans(seq, chunk, int(starts[run]), cache)

        if self._config.short_context:
            long = np.array(
                [self.running[row].uses_long_rope for row in run_rows.tolist()], np.int32
            )
            token_ids += LONG * np.repeat(long, lengths)

        shared_pages, copied_pages = kv_cache_manager.take_prefix_hits()
        pictures = self._pictures(run_rows, starts, lengths) if self._pictured else {}
        segments = None
        if states := kv_cache_manager.states:
            segments = states.take_segments(run_rows, starts, lengths, positions[starts])
        self.num_computed_tokens += self.num_scheduled_tokens
        self.num_scheduled_tokens[:] = 0
        caught_up = self.num_computed_tokens == self.num_tokens
        samples = (caught_up & (self.num_tokens < self.limit))[run_rows]
        sampled_rows = run_rows[samples]
        self.num_tokens[sampled_rows] += 1
        self.decoding[sampled_rows] = ON_DEVICE
        sampled_tokens, spans = ends[samples] - 1, []
        if drafts:
            # A draft's tokens are sampled from, and so is the token before them.
            begins = np.full(len(self.limit), LONG)
            begins[[*drafts]] = [len(self.running[row]) for row in drafts]
            draws = positions >= begins[rows] - 1
            draws[sampled_tokens] = True
            sampled_tokens = np.flatnonzero(draws).astype(np.int32)
            sampled_rows = rows[sampled_tokens]
            first_draw = sampled_rows.tolist().index
            spans = [
                DraftSpan(self.running[row], its, len(self.running[row]), first_draw(row))
                for row, its in drafts.items()
            ]
        runs = enumerate(run_rows.tolist()) if self._intervened else ()
        return SchedulerOutput(
            run_rows=run_rows,
            run_starts=starts,
            run_lengths=lengths,
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            slot_mappings=kv_cache_manager.slot_mappings(rows, positions),
            adapter_slots=self._adapter_slot[rows],
            adapter_loads=loads,
            block_tables=kv_cache_manager.block_tables,
            shared_pages=shared_pages,
            copied_pages=copied_pages,
            state_segments=segments,
            new_sequences=begun,
            prompt_spans=prompt_spans,
            intervened={run: self.running[row] for run, row in runs if row in self._intervened},
            captures=tuple(sorted({site for site, _ in self._captures})),
            depth=self._depth(run_rows) if self._captures else None,
            sampled=list(map(self.running.__getitem__, sampled_rows.tolist())),
            sampled_tokens=sampled_tokens,
            sampling=self._sampling[sampled_rows],
            drafts=spans,
            **pictures,
        )

    def commit_ahead(
        self, first: SchedulerOutput[S], count: int, kv_cache_manager: KVCacheManager
    ) -> list[SchedulerOutput[S]]:
        """Lays out `count` steps after one that only decodes, and advances the rows past them.

        They are what `commit` would give, at less cost. A row leaves them at its limit.
        """
        rows, states = first.run_rows, kv_cache_manager.states
        left = np.minimum(self.limit[rows] - self.num_tokens[rows], count)
        self.num_computed_tokens[rows] += left
        self.num_tokens[rows] += left
        positions = first.positions + np.arange(1, count + 1, dtype=np.int32)[:, None]
        slots = kv_cache_manager.slot_mappings(rows, np.minimum(positions, first.positions + left))
        is_long = first.token_ids >= LONG + LAST_SAMPLED
        token_ids = np.where(is_long, LONG + LAST_SAMPLED, LAST_SAMPLED).astype(np.int32)
        steps, ends, sampled = [], set(left.tolist()), first.sampled
        kept: Any = slice(None)
        for n in range(count):
            if n in ends:
                kept = np.flatnonzero(left > n)
                sampled = [first.sampled[run] for run in kept.tolist()]
            own, at = rows[kept], positions[n, kept]
            starts, ones = first.run_starts[: len(own)], first.run_lengths[: len(own)]
            step = SchedulerOutput(
                run_rows=own,
                run_starts=starts,
                run_lengths=ones,
                token_ids=token_ids[kept],
                positions=at,
                rows=own,
                slot_mappings=slots[:, n, kept],
                adapter_slots=first.adapter_slots[kept],
                block_tables=first.block_tables,
                state_segments=states.take_segments(own, starts, ones, at) if states else None,
                rope_shifts=None if first.rope_shifts is None else first.rope_shifts[:, kept],
                sampled=sampled,
                sampled_tokens=starts,
                sampling=first.sampling[kept],
            )
            steps.append(step)
        return steps
