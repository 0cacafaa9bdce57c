"""Defines the sequence that the scheduler runs, and the names of its pages in the prefix cache."""

import dataclasses
import enum
import hashlib
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxllm.scheduler.images import PromptImages
from jaxllm.scheduler.interventions import KnownResidual, PromptEmbeds, Steering
from jaxllm.sites import Site

Ints = NDArray[np.int32]
STEM_BYTES = 16  # A page's name is a hash of this size, and then four bytes for each token.


class Adapter(Protocol):
    """A LoRA adapter, as the scheduler sees it. Adapters with equal digests are equal."""

    @property
    def digest(self) -> bytes: ...


class SequenceStatus(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclasses.dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class Sequence:
    """One stream of tokens. They all live here on the host, so its pages can go at any time."""

    prompt: Ints  # [prompt length]
    limit: int  # The length at which it ends. If that is the prompt's, nothing is sampled.
    # Its priority, arrival time and a unique number. The lowest is the most urgent.
    queue_order: tuple[int, float, int]
    sampling: tuple[int, ...] = ()  # The sampler's settings, which the scheduler only passes on.
    cache_salt: str | None = None
    adapter: Adapter | None = None
    embeds: PromptEmbeds | None = None
    steering: Steering | None = None
    images: PromptImages | None = None
    known: KnownResidual | None = None
    depth: int | None = None  # If set, nothing after so many layers is read, so they need not run.
    reads_cache: bool = True  # Whether the prefix cache may serve it.
    is_beam: bool = False  # Other beams go on from its end, even without the prefix cache.
    wanted_positions: range = range(0)  # The prompt positions whose outputs have yet to arrive.
    prompt_queries: tuple[Any, ...] = ()  # What the model runner computes for those positions.
    # Sequences with equal kinds share those outputs over a common prefix. None shares nothing.
    query_kinds: Hashable = None
    sampled_sites: tuple[Site, ...] = ()  # The sites to report with each sampled token.
    # The sites that its steps must keep, each with its size in residuals.
    captures: tuple[tuple[Site, int], ...] = ()
    bundle: object = None  # Sequences that have the same one must run on the same replica.
    output: list[int] = dataclasses.field(default_factory=list)

    finish_reason: str | None = None  # It is set while a step's outputs are processed.
    row: int | None = None  # The scheduler sets this to its row of the batch while it runs.
    cached_tokens: int | None = None  # The tokens that the prefix cache served when it first ran.
    preemptions: int = 0
    steps_back: bool = False  # It has rejected a token, so recurrent layers keep older states.
    must_rewind: bool = False  # It rejected its last token, and takes earlier ones back too.
    rewinds: int = 0
    uses_long_rope: bool = False  # It is longer than `SchedulerConfig.short_context`.
    is_postponed: bool = False  # It sits out this step, which computes a prefix that it needs.
    # Without a limit, prompts that each go on from the one before would run singly.
    postponements_left: int = 3
    # Twins would compute just what their leader does. They stay outside the scheduler, and get the
    # leader's results.
    twins: "list[Sequence] | None" = None
    leader: "Sequence | None" = None
    _names: list[bytes] = dataclasses.field(default_factory=list)

    @property
    def priority(self) -> int:
        """As in vLLM, a lower number runs sooner."""
        return self.queue_order[0]

    @property
    def status(self) -> SequenceStatus:
        if self.finish_reason:
            return SequenceStatus.FINISHED
        return SequenceStatus.WAITING if self.row is None else SequenceStatus.RUNNING

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def rewind(self) -> None:
        """Takes back the end of the output. The scheduler calls this once the pages are free."""
        raise NotImplementedError

    def forget_output(self) -> None:
        """Marks all that was derived from the output's tokens as stale."""
        self._names, self.rewinds = [], self.rewinds + 1

    def switch_to_long_rope(self) -> None:
        """Switches to LongRoPE's long factors, which gives every page another name."""
        self.uses_long_rope, self._names = True, []

    def tokens(self, start: int, stop: int) -> Ints:
        """Returns the token ids at positions [start, stop), from the prompt and the output."""
        edge = len(self.prompt)
        if stop <= edge:
            return self.prompt[start:stop]
        generated = np.array(self.output[max(start - edge, 0) : stop - edge], np.int32)
        return np.concatenate([self.prompt[start:], generated])

    def page_names(self, pages: int, page_size: int) -> list[bytes]:
        """Returns the name (vLLM's block hash) of each of the first `pages` pages, all full.

        A name is a hash of everything before the page, and then the page's own tokens. So equal
        names mean equal prefixes, and names that begin alike share a part of their page.
        """
        names = self._names
        if len(names) < pages:
            data = self.tokens(len(names) * page_size, pages * page_size).tobytes()
            for start in range(0, len(data), 4 * page_size):
                own = data[start : start + 4 * page_size]
                names.append(self._stem(len(names), page_size) + own)
        return names[:pages]

    def last_page_name(self, length: int, page_size: int, *, steered: bool = True) -> bytes:
        """Returns the name of the page, full or not, in which the first `length` tokens end.

        Without `steered`, it is the name that the page would have if nothing in it were steered.
        """
        page = (length - 1) // page_size
        if len(self._names) < page:
            self.page_names(page, page_size)
        stem = self._stem(page, page_size, steered)
        return stem + self.tokens(page * page_size, length).tobytes()

    def _stem(self, page: int, page_size: int, steered: bool = True) -> bytes:
        """Hashes the name of the page before, and this page's embeddings, steering and pictures."""
        before = self._names[page - 1] if page else self.root()
        start = page * page_size
        return _digest(before + self._intervention_key(start, start + page_size, steered))

    @property
    def reusable(self) -> int:
        """The most tokens that the prefix cache may serve.

        The last token is always computed, for its logits, and so is the last wanted position. One
        that `steps_back` needs the state before its last token in a slot of its own.
        """
        last = max(len(self) - 1 - self.steps_back, 0)
        return min(self.wanted_positions[-1], last) if self.wanted_positions else last

    def _seen_until(self, stop: int) -> int:
        """Returns where the tokens end that those before `stop` see. A picture's may see ahead."""
        return self.images.uncut(stop).stop if self.images else stop

    def unsteered_until(self, start: int, stop: int) -> int:
        """Returns the first position up to `stop` that any steering from `start` on can change."""
        first = (
            self.steering.first_position(start, self._seen_until(stop)) if self.steering else stop
        )
        return min(self.images.uncut(first).start if self.images else first, stop)

    def _intervention_key(self, start: int, stop: int, steered: bool) -> bytes:
        if not (self.embeds or self.steering or self.images):
            return b""
        parts = {b"e": self.embeds, b"i": self.images}
        keys = {name: each.key(start, stop) for name, each in parts.items() if each}
        if self.steering and steered:
            keys[b"s"] = self.steering.key(start, self._seen_until(stop))
        return b"".join(name + _digest(key) for name, key in keys.items() if key)

    @property
    def picture_digests(self) -> tuple[bytes, ...]:
        return tuple(each.digest for each in self.images.pictures) if self.images else ()

    def root(self) -> bytes:
        """Hashes what keeps equal tokens apart: salt, adapter, LongRoPE's factors and depth."""
        origin = self.cache_salt, self.adapter and self.adapter.digest, self.uses_long_rope
        return _digest(ascii((origin, self.depth)).encode())


def common_length(one: list[int], other: list[int]) -> int:
    """Counts the first tokens that two lists share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (own, its) in pairs if own != its), min(len(one), len(other)))


def common_bytes(one: bytes, other: bytes) -> int:
    """Counts the first bytes that two strings share."""
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (difference.bit_length() + 7) // 8


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=STEM_BYTES).digest()
