"""The page allocator and the prefix cache."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable


class PageAllocator:
    """Counts the users of each page. A page that nobody uses stays cached until it is needed."""

    def __init__(self, pages: int) -> None:
        self.users = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached; the least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self.retract([page])
        self.users[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        """Takes a sequence's pages in order. Its tail is evicted first: a prefix needs its head."""
        for page in reversed(pages):
            self.users[page] -= 1
            if self.users[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages of the longest cached prefix."""
        return [self._page_of[h] for h in itertools.takewhile(self._page_of.__contains__, hashes)]

    def count_idle(self, pages: list[int]) -> int:
        """How many of `available` it would take to share these pages."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self.users[page] += 1
            self._idle.pop(page, None)

    def publish(self, hashes: list[bytes], pages: list[int]) -> None:
        """Offers full pages to later lookups, unless another page has the same content."""
        for digest, page in zip(hashes, pages, strict=True):
            if digest not in self._page_of:
                self._page_of[digest], self._hash_of[page] = page, digest

    def retract(self, pages: list[int]) -> None:
        """Withdraws pages in use from the cache."""
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
