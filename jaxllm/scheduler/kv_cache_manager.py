"""Decides which pages (vLLM's blocks) of the KV cache each running sequence holds.

Layers are divided into KV cache groups, each with a block table of its own. All groups take their
pages from one allocator, so memory goes to whichever needs it. A group of sliding-window layers
gives back the pages that its window has left behind. Recurrent layers keep states in place of
pages, which `StateManager` handles.
"""

import bisect
import itertools

import numpy as np

from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.pages import PageAllocator, PageKey
from jaxllm.scheduler.prefix_cache import Hit, PrefixCache
from jaxllm.scheduler.sequence import Ints, Sequence
from jaxllm.scheduler.states import StateManager


class KVCacheManager:
    """Allocates in all groups or in none, and serves prefixes from the prefix cache."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config, groups = config, len(config.windows)
        self.allocator = PageAllocator(config.total_pages)
        self.prefix_cache = PrefixCache(config, self.allocator)
        self._caches = self.prefix_cache.is_written_by
        self.states = StateManager(config) if config.state_slots else None
        self.block_tables = np.zeros((groups, config.max_seqs, config.pages_per_seq), np.int32)
        # In each group, a row holds the pages in columns [start, end). Other entries are stale.
        self.start: Ints = np.zeros((groups, config.max_seqs), np.int32)
        self.end: Ints = np.zeros((groups, config.max_seqs), np.int32)
        self._windowed = [group for group, window in enumerate(config.windows) if window]
        # For each row admitted in this step: the length of its prefix hit in pages, and the
        # (source, target) pages that the device must copy.
        self._new_rows: dict[int, tuple[int, list[tuple[int, int]]]] = {}
        self._protected: dict[int, list[PageKey]] = {}  # By row; see `_protect_shared_prefix`.
        self._prompt_pages: dict[int, bytes] = {}  # Each row's, as a key to sort by.
        self._sharers: set[int] = set()  # The rows that the prefix cache served.
        self._ranks: Ints | None = None  # Each row's place in that order, until a row is admitted.

    def admit(self, seq: Sequence, row: int, found: Hit, num_running: int) -> int | None:
        """Gives a sequence its first pages. Returns how many tokens are cached, or None if full.

        A group without a window gets the whole prompt's pages. One with a window gets enough for
        the first chunk, and `allocate` adds the rest.
        """
        config, allocator, states = self._config, self.allocator, self.states
        reusable, names = seq.reusable, found.names
        groups = range(len(config.windows)) if found.last else ()
        last_pages = [allocator.cached[group, found.last] for group in groups]
        cached = paged = found.tokens
        if states and (cached := states.longest_hit(seq, paged)) < paged:
            names, last_pages = names[: cached // config.page_size], []
        if states and not states.has_room(seq, cached):
            return None
        hit, length = len(names), config.pages_of(len(seq))
        starts = [max(hit - kept, 0) for kept in config.window_pages]
        ends = [min(n + peak, length) for n, peak in zip(starts, config.peak_pages, strict=True)]
        shared = [[allocator.cached[g, it] for it in names[n:]] for g, n in enumerate(starts)]
        # A page is kept back for each running sequence, or the newcomer would soon be preempted.
        needed = sum(ends) + len(ends) * (num_running - hit)
        if needed > allocator.available - allocator.count_idle(itertools.chain(*shared)):
            return None
        allocator.share(itertools.chain(*shared))
        if self._windowed and self._caches(seq) and seq.reads_cache:
            self._protect_shared_prefix(seq, row, hit, reusable // config.page_size)
        for group, (start, end) in enumerate(zip(starts, ends, strict=True)):
            fresh = [allocator.allocate() for _ in range(end - hit)]
            self.block_tables[group, row, start:end] = shared[group] + fresh
            self.start[group, row], self.end[group, row] = start, end
        copies = [(page, int(self.block_tables[g, row, hit])) for g, page in enumerate(last_pages)]
        self._new_rows[row] = hit, copies
        self._prompt_pages[row], self._ranks = self.block_tables[0, row, : ends[0]].tobytes(), None
        if hit:
            self._sharers.add(row)
        if states:
            states.admit(seq, row, cached)
            if self._caches(seq):
                # Pages without a state show where an earlier prompt parted from this one.
                states.plan_to_save(seq, row, paged, shared=True)
                states.plan_to_save(seq, row, reusable, shared=False)
        return cached

    def expect(self, seq: Sequence, row: int, other: Sequence) -> None:
        """Has a new row save its state where its tokens part from those of a waiting sequence."""
        if self.states and self._caches(seq) and other.reads_cache:
            size = self._config.page_size
            pages = min(len(seq), other.reusable) // size
            pairs = zip(seq.page_names(pages, size), other.page_names(pages, size), strict=True)
            common = sum(own == its for own, its in pairs)
            self.states.plan_to_save(seq, row, common * size, shared=True)

    def _protect_shared_prefix(self, seq: Sequence, row: int, hit: int, most: int) -> None:
        """Keeps the windows at the end of a shared prefix cached for as long as this row runs.

        Otherwise the pages that long requests free would push them out, and later requests could
        not use the prefix that the other groups still hold. If that has happened already, the
        prefix is longer than `hit` pages, and this row is about to compute those windows again.
        """
        config, cached = self._config, self.allocator.cached
        names = seq.page_names(most, config.page_size)
        while config.windows[0] is None and hit < most and (0, names[hit]) in cached:
            hit += 1
        self._protected[row] = keys = [
            (group, name)
            for group in self._windowed
            for name in names[max(hit - config.window_pages[group], 0) : hit]
        ]
        self.allocator.protect(keys)

    def is_new(self, row: int) -> bool:
        """Returns whether the step being scheduled admitted this row."""
        return row in self._new_rows

    def allocate_decodes(self, lengths: Ints) -> list[int]:
        """Extends the pages of all rows to reach lengths [max_seqs], at most one page further.

        If that needs more pages than are free, it takes none, and returns the rows that lack one.
        """
        rows, groups = (lengths > self.end * self._config.page_size).T.nonzero()
        if len(rows) > self.allocator.available:
            return np.unique(rows).tolist()  # type: ignore[no-any-return]
        if len(rows):
            pages = [self.allocator.allocate() for _ in range(len(rows))]
            self.block_tables[groups, rows, self.end[groups, rows]] = pages
            self.end[groups, rows] += 1
        return []

    def fit(self, lengths: Ints) -> bool:
        """Says whether there are pages for all rows to reach lengths [max_seqs]."""
        lacking = np.maximum(-(-lengths // self._config.page_size) - self.end, 0)
        return bool(lacking.sum() <= self.allocator.available)

    def allocate_all(self, lengths: Ints) -> None:
        """Extends the pages of all rows to reach lengths [max_seqs], which must `fit`."""
        while (lengths > self.end * self._config.page_size).any():
            lacking = self.allocate_decodes(lengths)
            assert not lacking

    def allocate(self, row: int, length: int) -> bool:
        """Extends a row's pages to reach `length` tokens. Returns False if too few are free."""
        if len(missing := self._missing(row, length)) > self._room():
            return False
        for group, column in missing:
            self.block_tables[group, row, column] = self.allocator.allocate()
            self.end[group, row] = column + 1
        return True

    def tokens_that_fit(self, row: int, computed: int, wanted: int) -> int:
        """Returns for how many of `wanted` tokens after `computed` there are pages."""
        return bisect.bisect_right(
            range(computed + 1, computed + wanted + 1),
            self._room(),
            key=lambda length: len(self._missing(row, length)),
        )

    def allocate_draft(self, row: int, length: int, wanted: int) -> int:
        """Makes room for up to `wanted` tokens after a row's `length`. Returns how many fit."""
        if (count := self.tokens_that_fit(row, length, wanted)) and self.states:
            count = self.states.allocate_draft(row, length, count)
        self.allocate(row, length + count)
        return count

    def shorten_draft(self, row: int, length: int, count: int) -> None:
        """Keeps room for only `count` of the tokens that `allocate_draft` allowed."""
        self._free_after(row, length + count)
        if self.states:
            self.states.shorten_draft(row, count)

    def roll_back(self, row: int, computed: int) -> None:
        """Returns a row to its first `computed` tokens, after a step with a draft.

        No page that holds a draft is in the prefix cache: generated pages enter it in `free`.
        """
        self._free_after(row, computed + 1)
        if self.states:
            self.states.roll_back(row, computed)

    def _free_after(self, row: int, length: int) -> None:
        columns = self._config.pages_of(length)
        for group, end in enumerate(self.end[:, row].tolist()):
            if end > columns:
                self.allocator.release(self.block_tables[group, row, columns:end].tolist())
                self.end[group, row] = columns

    def _room(self) -> int:
        """Counts the pages that a row may take. One that runs alone may evict protected ones."""
        if self._protected and np.count_nonzero(self.end[0]) == 1:
            return self.allocator.reclaimable
        return self.allocator.available

    def _missing(self, row: int, length: int) -> list[tuple[int, int]]:
        """Lists the (group, column) of each page that a row lacks to reach `length` tokens."""
        columns, ends = self._config.pages_of(length), self.end[:, row].tolist()
        return [(group, column) for group, end in enumerate(ends) for column in range(end, columns)]

    def free_behind_windows(self, num_computed_tokens: Ints) -> None:
        """Frees the pages that no later token of their row can see. The argument is [max_seqs].

        A window of W positions keeps W, one more than the next token needs, because a rejected
        token makes the one before it run again. Freed pages of a prompt stay in the prefix cache.
        """
        for group in self._windowed:
            starts = (
                num_computed_tokens // self._config.page_size - self._config.window_pages[group]
            )
            for row in np.flatnonzero(starts > self.start[group]).tolist():
                behind = self.block_tables[group, row, self.start[group, row] : starts[row]]
                self.allocator.release(behind.tolist())
                self.start[group, row] = starts[row]

    def publish(self, seq: Sequence, row: int, start: int, stop: int) -> list[bytes]:
        """Enters the pages of tokens [start, stop) in the prefix cache. Returns their names."""
        if not (self._caches(seq) and (names := self.prefix_cache.names(seq, start, stop))):
            return []
        first = start // self._config.page_size
        for group, held_from in enumerate(self.start[:, row].tolist()):
            gone = max(held_from - first, 0)
            pages = self.block_tables[group, row, first + gone : first + len(names)].tolist()
            self.allocator.publish(group, names[gone:], pages)
        return names

    def retract(self, row: int, start: int, stop: int) -> None:
        """Undoes `publish` for tokens that will not be computed after all."""
        config = self._config
        pages = self.block_tables[:, row, start // config.page_size : config.pages_of(stop)]
        self.allocator.retract(pages.ravel().tolist() if start < stop else [])

    def free(self, seq: Sequence, row: int, computed: int) -> None:
        """Frees a row's pages. The full ones that it generated join the prefix cache."""
        self.prefix_cache.has_written(self.publish(seq, row, len(seq.prompt), computed))
        if self.states:
            self.states.free(seq, row, computed)
        # The pages go back in the order of their positions, so that all groups lose a prefix's end
        # before any loses its start.
        held: list[tuple[int, int]] = []
        for group, start in enumerate(self.start[:, row].tolist()):
            pages = self.block_tables[group, row, start : self.end[group, row]]
            held += enumerate(pages.tolist(), start)
        self.allocator.release([page for _, page in sorted(held)])
        if row in self._protected:
            self.allocator.unprotect(self._protected.pop(row))
        self.start[:, row] = self.end[:, row] = 0
        self._new_rows.pop(row, None)
        self._sharers.discard(row)
        del self._prompt_pages[row]

    def by_prefix(self, rows: Ints) -> Ints:
        """Orders rows so that those with the same first pages are neighbours in a step."""
        if not self._sharers:
            return rows
        if self._ranks is None:
            self._ranks = np.zeros(self._config.max_seqs, np.int32)
            ordered = sorted(self._prompt_pages, key=self._prompt_pages.__getitem__)
            self._ranks[ordered] = np.arange(len(ordered))
        return rows[np.argsort(self._ranks[rows])]

    def slot_mappings(self, rows: Ints, positions: Ints) -> Ints:
        """Maps rows and positions [tokens] to their slots in the KV cache: [groups, tokens]."""
        size, (groups, _, columns) = self._config.page_size, self.block_tables.shape
        pages = self.block_tables.reshape(groups, -1).take(rows * columns + positions // size, 1)
        return pages * size + positions % size

    def take_prefix_hits(self) -> tuple[dict[int, Ints], list[tuple[int, int]]]:
        """Returns a step's `shared_pages` and `copied_pages`, and forgets which rows are new."""
        entries: dict[int, list[Ints]] = {}
        for row, (hit, _) in self._new_rows.items():
            for group, start in enumerate(self.start[:, row].tolist() if hit else ()):
                columns = np.arange(start, hit)
                pages = self.block_tables[group, row, start:hit]
                entry = np.array([np.full(len(columns), row), columns, pages], np.int32)
                entries.setdefault(group, []).append(entry)
        copies = [copy for _, its_copies in self._new_rows.values() for copy in its_copies]
        self._new_rows.clear()
        self.prefix_cache.dispatch()
        return {group: np.concatenate(parts, axis=1) for group, parts in entries.items()}, copies
