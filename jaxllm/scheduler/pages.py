"""Allocates the KV cache's pages, which vLLM calls blocks, and finds cached ones by hash."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

PageKey = tuple[int, bytes]  # A KV cache group, and the hash of a prefix that ends in the page.


class PageAllocator:
    """Counts the users of each page. A page that nobody uses stays cached until it is needed."""

    def __init__(self, pages: int) -> None:
        self.users = [0] * pages
        self.cached: dict[PageKey, int] = {}  # The prefix cache.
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

    def publish(self, group: int, hashes: list[bytes], pages: list[int]) -> None:
        """Enters pages in the prefix cache, unless a page with the same content is in use.

        An unused one gives way, since it could be evicted while this copy is still held.
        """
        for digest, page in zip(hashes, pages, strict=True):
            if (other := self.cached.get(key := (group, digest))) is not None:
                if self.users[other]:
                    continue
                self._leave_idle(other)
                self.retract([other])
                self._blank.append(other)
            self.cached[key], self._key_of[page] = page, key

    def retract(self, pages: list[int]) -> None:
        """Removes pages from the prefix cache. They must not be among the idle ones."""
        for page in pages:
            if page in self._key_of:
                del self.cached[self._key_of.pop(page)]
