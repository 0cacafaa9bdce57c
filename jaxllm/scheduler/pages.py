"""Allocates the KV cache's pages, which vLLM calls blocks, and finds cached ones by name."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Iterable

from jaxllm.scheduler.sequence import STEM_BYTES, common_bytes

PageKey = tuple[int, bytes]  # A KV cache group, and the page's name.


class NameIndex:
    """Finds the page that shares the most tokens with another, among those after one prefix."""

    def __init__(self) -> None:
        self._by_stem: dict[bytes, list[bytes]] = {}  # Each list is sorted.

    def add(self, name: bytes) -> None:
        names = self._by_stem.setdefault(name[:STEM_BYTES], [])
        at = bisect.bisect_left(names, name)
        if names[at : at + 1] != [name]:
            names.insert(at, name)

    def discard(self, name: bytes) -> None:
        names = self._by_stem.get(stem := name[:STEM_BYTES], [])
        at = bisect.bisect_left(names, name)
        if names[at : at + 1] == [name]:
            del names[at]
            if not names:
                del self._by_stem[stem]

    def closest(self, name: bytes) -> tuple[int, bytes]:
        """Returns how many first tokens the closest page shares with this one, and its name."""
        if not (names := self._by_stem.get(name[:STEM_BYTES])):
            return 0, b""
        at = bisect.bisect_left(names, name)
        same, best = max((common_bytes(name, n), n) for n in names[max(at - 1, 0) : at + 1])
        return (same - STEM_BYTES) // 4, best


class PageAllocator:
    """Counts the users of each page. A page that nobody uses stays cached until it is needed."""

    def __init__(self, pages: int) -> None:
        self.users = [0] * pages
        self.cached: dict[PageKey, int] = {}  # The prefix cache.
        # The names whose cached pages all hold their tokens once the dispatched steps have run.
        self.written = NameIndex()
        self._key_of: dict[int, PageKey] = {}
        self._blank = list(reversed(range(pages)))
        # The cached pages that nobody uses, the least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        # Unused pages with a protected key wait here, and are evicted only as a last resort.
        self._idle_protected: OrderedDict[int, None] = OrderedDict()
        self._protected: Counter[PageKey] = Counter()

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def reclaimable(self) -> int:
        """The pages that nobody uses: those that are `available`, and the protected ones."""
        return self.available + len(self._idle_protected)

    def allocate(self) -> int:
        """Takes a blank page, or else evicts the least recently used one from the prefix cache."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = (self._idle or self._idle_protected).popitem(last=False)
            self.retract([page])
        self.users[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Gives back a sequence's pages. The last is evicted first, as a prefix needs its start."""
        for page in reversed(pages):
            self.users[page] -= 1
            if self.users[page]:
                continue
            if (key := self._key_of.get(page)) is None:
                self._blank.append(page)
            elif key in self._protected:
                self._idle_protected[page] = None
            else:
                self._idle[page] = None

    def protect(self, keys: list[PageKey]) -> None:
        """Keeps the pages with these keys out of `available` once they are released."""
        self._protected.update(keys)

    def unprotect(self, keys: list[PageKey]) -> None:
        """Undoes one call of `protect`. The pages then count as just used."""
        for key in keys:
            self._protected[key] -= 1
            if not self._protected[key]:
                del self._protected[key]
                if (page := self.cached.get(key, -1)) in self._idle_protected:
                    self._idle[page] = self._idle_protected.pop(page)

    def count_idle(self, pages: Iterable[int]) -> int:
        """Returns how much `available` would fall if these cached pages were shared."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Adds a user to each of these cached pages."""
        for page in pages:
            self.users[page] += 1
            self._leave_idle(page)

    def _leave_idle(self, page: int) -> None:
        self._idle.pop(page, None)
        self._idle_protected.pop(page, None)

    def publish(self, group: int, names: list[bytes], pages: list[int]) -> None:
        """Enters pages in the prefix cache, unless a page with the same content is in use.

        An unused one gives way, since it could be evicted while this copy is still held.
        """
        for name, page in zip(names, pages, strict=True):
            if (other := self.cached.get(key := (group, name))) is not None:
                if self.users[other]:
                    continue
                self._leave_idle(other)
                self.retract([other])
                self._blank.append(other)
            if page in self._key_of:  # It has grown since.
                self.retract([page])
            self.cached[key], self._key_of[page] = page, key
            self.written.discard(name)  # The other groups may hold older pages of this name.

    def retract(self, pages: list[int]) -> None:
        """Removes pages from the prefix cache. They must not be among the idle ones."""
        for page in pages:
            if page in self._key_of:
                del self.cached[key := self._key_of.pop(page)]
                if not key[0]:
                    self.written.discard(key[1])
