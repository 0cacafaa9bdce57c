"""Allocates the KV cache's pages, which vLLM calls blocks, and finds cached ones by hash."""

from collections import OrderedDict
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

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        """Takes a blank page, or else evicts the least recently used one from the prefix cache."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self.retract([page])
        self.users[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Gives back a sequence's pages. The last is evicted first, as a prefix needs its start."""
        for page in reversed(pages):
            self.users[page] -= 1
            if self.users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def count_idle(self, pages: Iterable[int]) -> int:
        """Returns how much `available` would fall if these cached pages were shared."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Adds a user to each of these cached pages."""
        for page in pages:
            self.users[page] += 1
            self._idle.pop(page, None)

    def publish(self, group: int, hashes: list[bytes], pages: list[int]) -> None:
        """Enters pages in the prefix cache, unless another page has the same content."""
        for digest, page in zip(hashes, pages, strict=True):
            if (key := (group, digest)) not in self.cached:
                self.cached[key], self._key_of[page] = page, key

    def retract(self, pages: list[int]) -> None:
        """Removes pages from the prefix cache. They must not be among the idle ones."""
        for page in pages:
            if page in self._key_of:
                del self.cached[self._key_of.pop(page)]
