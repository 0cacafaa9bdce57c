"""Finds how much of a sequence has been computed already, to the token.

Whole pages are shared, even from the step that writes them. A page that agrees only in its first
tokens is copied before a step, so it must come from an earlier one. So must prompt outputs.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.pages import NameIndex, PageAllocator
from jaxllm.scheduler.prompt_records import PromptRecord, PromptRecords
from jaxllm.scheduler.sequence import Sequence


class Hit(NamedTuple):
    """The prefix that the cache can serve to a sequence."""

    tokens: int = 0
    names: tuple[bytes, ...] = ()  # Those of its whole pages.
    last: bytes = b""  # That of the page to copy, if the prefix ends inside one.
    record: PromptRecord | None = None  # It has the outputs for the wanted positions in the prefix.
    tokens_later: int = 0  # The length that the step being scheduled will make available.


class PrefixCache:
    """Enters pages and prompt outputs under their names, and looks prefixes up."""

    def __init__(self, config: SchedulerConfig, allocator: PageAllocator) -> None:
        self._config, self._allocator = config, allocator
        self._windowed = [group for group, window in enumerate(config.windows) if window]
        self.records = PromptRecords()
        # The pages that the step being scheduled will write, in two forms.
        self._unwritten, self._unwritten_names = NameIndex(), set[bytes]()

    def is_used_by(self, seq: Sequence) -> bool:
        return self._config.prefix_caching or seq.is_beam

    def is_written_by(self, seq: Sequence) -> bool:
        return self.is_used_by(seq) and not seq.known

    def _fewest(self, seq: Sequence) -> int:
        return 1 if seq.is_beam or seq.known else self._config.fewest_shared

    def names(self, seq: Sequence, start: int, stop: int) -> list[bytes]:
        """Names the pages that tokens [start, stop) complete, and the prompt's last if it ends."""
        size = self._config.page_size
        names = seq.page_names(stop // size, size)[start // size :]
        if stop % size >= self._fewest(seq) and start < stop == len(seq.prompt):
            names.append(seq.last_page_name(stop, size))
        return names

    def will_write(self, names: list[bytes]) -> None:
        self._unwritten_names.update(names)
        for name in names:
            self._unwritten.add(name)

    def dispatch(self) -> None:
        """Learns that the scheduled step is final, so that the next may copy its pages."""
        if self._unwritten_names:
            names = self._unwritten_names
            self._unwritten, self._unwritten_names = NameIndex(), set()
            self.has_written(names)

    def has_written(self, names: Iterable[bytes]) -> None:
        for name in names:
            if (0, name) in self._allocator.cached and name not in self._unwritten_names:
                self._allocator.written.add(name)

    def find(self, seq: Sequence) -> Hit:
        """Returns the longest prefix that need not be computed for a sequence."""
        if not (self.is_used_by(seq) and seq.reads_cache):
            return Hit()
        most, record, later = seq.reusable, None, 0
        if seq.wanted_positions and seq.wanted_positions.start < most:
            record, recorded, later = self._find_record(seq)
            later, most = min(later, most), min(recorded, most)
        hit = self._find_pages(seq, most)
        later, paged = max(later, hit.tokens_later), len(hit.names) * self._config.page_size
        if hit.tokens - paged < self._fewest(seq):
            return Hit(paged, hit.names, b"", record, later)
        return Hit(hit.tokens, hit.names, hit.last, record, later)

    def _find_record(self, seq: Sequence) -> tuple[PromptRecord | None, int, int]:
        """Returns a record, the position up to which it serves, and how far one will a step later.

        A position's logprob is that of the next token, so the last common one is not served.
        """
        first, size = seq.wanted_positions.start, self._config.page_size
        if seq.query_kinds is None:
            return None, first, 0
        hit = self._find_pages(seq, len(seq.prompt))
        later = hit.tokens_later
        if hit.names and hit.names[-1] in self._unwritten_names:
            later = max(later, len(hit.names) * size)
        ends = [*zip(range(size, hit.tokens + 1, size), hit.names, strict=True)]
        for common, name in reversed([*ends, (hit.tokens, hit.last)][first // size :]):
            record = self.records.find(seq.query_kinds, name)
            if record and first in record.positions:
                return record, max(min(common - 1, record.positions.stop), first), later - 1
        return None, first, later - 1

    def _find_pages(self, seq: Sequence, most: int) -> Hit:
        """Finds the longest prefix of up to `most` tokens that every group can serve."""
        config, cached, names = self._config, self._allocator.cached, self._whole_pages(seq, most)
        paged = len(names) * config.page_size
        # Recurrent states are saved only at the ends of pages and of beams.
        if paged == most or config.page_size == 1 or (config.state_slots and not seq.is_beam):
            return Hit(paged, names)
        stop = min(most, paged + config.page_size - 1)
        wanted = [seq.last_page_name(stop, config.page_size)]
        # Up to its first steered token, a page is also like those in which nothing is steered.
        if seq.steering and (plain := seq.unsteered_until(paged, stop)) > paged:
            wanted.append(seq.last_page_name(plain, config.page_size, steered=False))
        (now, last), (later, _) = (
            max(map(index.closest, wanted)) for index in (self._allocator.written, self._unwritten)
        )
        if not (now and all((group, last) in cached for group in range(len(config.windows)))):
            now, last = 0, b""
        return Hit(paged + now, names, last, None, later and paged + later)

    def _whole_pages(self, seq: Sequence, most: int) -> tuple[bytes, ...]:
        """Names the whole pages of that prefix. A group with a window needs only the last ones."""
        config, cached = self._config, self._allocator.cached
        names = seq.page_names(most // config.page_size, config.page_size)
        hit = len(names)
        for group, window in enumerate(config.windows):
            if window is None:
                hit = next((n for n in range(hit) if (group, names[n]) not in cached), hit)
        # Walking back from the end, a page that a window lacks cuts the hit short at that page.
        column, reach = hit - 1, {group: config.window_pages[group] for group in self._windowed}
        while reach and column >= max(hit - max(reach.values()), 0):
            needing = (group for group, kept in reach.items() if column >= hit - kept)
            if any((group, names[column]) not in cached for group in needing):
                hit = column
            column -= 1
        return tuple(names[:hit])
