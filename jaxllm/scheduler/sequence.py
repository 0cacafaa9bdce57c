"""What the scheduler knows about one sample of a request."""

import dataclasses
import hashlib
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


class Adapter(Protocol):
    """Those with equal digests are equal."""

    @property
    def digest(self) -> bytes: ...


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """Its tokens live here, on the host, so its pages can be dropped at any time."""

    prompt: Ints  # [prompt length]
    limit: int  # The length, prompt included, at which it ends. At the prompt's, nothing is drawn.
    urgency: tuple[int, float, int]  # Priority, arrival and a unique number; the lowest goes first.
    sampling: tuple[int, ...] = ()  # 32-bit words for the sampler, passed on unread.
    cache_salt: str | None = None
    adapter: Adapter | None = None
    reads_cache: bool = True
    branches: bool = False  # Others go on from its last token, so its last page is cached too.
    wanted_positions: range = range(0)  # Positions whose hidden states are still wanted.
    prompt_queries: tuple[Any, ...] = ()  # What is wanted of them, passed on unread.
    hidden_state_layers: tuple[
        int, ...
    ] = ()  # Layers whose hidden states each draw reports, likewise.
    capture_layers: tuple[int, ...] = ()  # Layers whose residuals its steps must keep, for either.
    output: list[int] = dataclasses.field(default_factory=list)

    row: int | None = None  # Its row of the block table, while it runs.
    removed: bool = False
    cached_tokens: int | None = None  # Served by the prefix cache when it first ran.
    preemptions: int = 0
    long: bool = False  # Its pages are those of a sequence beyond `Limits.short_context`.
    _hashes: list[bytes] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def become_long(self) -> None:
        self.long, self._hashes = True, []

    def tokens(self, start: int, stop: int) -> Ints:
        edge = len(self.prompt)
        if stop <= edge:
            return self.prompt[start:stop]
        generated = np.array(self.output[max(start - edge, 0) : stop - edge], np.int32)
        return np.concatenate([self.prompt[start:], generated])

    def page_hashes(self, pages: int, page_size: int) -> list[bytes]:
        """Names each of the first `pages` full pages by salt, adapter and tokens up to its end."""
        hashes = self._hashes
        if len(hashes) < pages:
            parent = hashes[-1] if hashes else self._root()
            data = self.tokens(len(hashes) * page_size, pages * page_size).tobytes()
            for start in range(0, len(data), 4 * page_size):
                parent = _digest(parent + data[start : start + 4 * page_size])
                hashes.append(parent)
        return hashes[:pages]

    def tail_hash(self, length: int, page_size: int) -> bytes:
        """Names the partly filled page in which its first `length` tokens end."""
        pages = length // page_size
        parent = self.page_hashes(pages, page_size)[-1] if pages else self._root()
        return _digest(parent + self.tokens(pages * page_size, length).tobytes())

    def _root(self) -> bytes:
        origin = self.cache_salt, self.adapter and self.adapter.digest, self.long
        return _digest(ascii(origin).encode())


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
