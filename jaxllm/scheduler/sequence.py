"""Defines the sequence that the scheduler runs, and the hashes of the prefix cache."""

import dataclasses
import enum
import hashlib
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxllm.scheduler.interventions import PromptEmbeds, Steering

Ints = NDArray[np.int32]


class Adapter(Protocol):
    """A LoRA adapter, as the scheduler sees it. Adapters with equal digests are equal."""

    @property
    def digest(self) -> bytes: ...


class SequenceStatus(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclasses.dataclass(eq=False, slots=True, kw_only=True)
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
    reads_cache: bool = True  # Whether the prefix cache may serve it.
    is_beam: bool = False  # Other beams go on from its end, so its last page is cached too.
    wanted_positions: range = range(0)  # The prompt positions whose outputs have yet to arrive.
    prompt_queries: tuple[Any, ...] = ()  # What the model runner computes for those positions.
    hidden_state_layers: tuple[int, ...] = ()  # The layers to report with each sampled token.
    capture_layers: tuple[int, ...] = ()  # The inner layers whose residuals its steps must keep.
    output: list[int] = dataclasses.field(default_factory=list)

    finish_reason: str | None = None  # It is set while a step's outputs are processed.
    row: int | None = None  # The scheduler sets this to its row of the batch while it runs.
    cached_tokens: int | None = None  # The tokens that the prefix cache served when it first ran.
    preemptions: int = 0
    steps_back: bool = False  # It has rejected a token, so recurrent layers keep older states.
    must_rewind: bool = False  # It rejected its last token, and takes earlier ones back too.
    rewinds: int = 0
    uses_long_rope: bool = False  # It is longer than `SchedulerConfig.short_context`.
    _hashes: list[bytes] = dataclasses.field(default_factory=list)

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
        self._hashes, self.rewinds = [], self.rewinds + 1

    def switch_to_long_rope(self) -> None:
        """Switches to LongRoPE's long factors, which gives every page another hash."""
        self.uses_long_rope, self._hashes = True, []

    def tokens(self, start: int, stop: int) -> Ints:
        """Returns the token ids at positions [start, stop), from the prompt and the output."""
        edge = len(self.prompt)
        if stop <= edge:
            return self.prompt[start:stop]
        generated = np.array(self.output[max(start - edge, 0) : stop - edge], np.int32)
        return np.concatenate([self.prompt[start:], generated])

    def page_hashes(self, pages: int, page_size: int) -> list[bytes]:
        """Returns the hash (vLLM's block hash) of each of the first `pages` pages, all full.

        A page's hash covers its tokens, any embeddings and steering, and the hash of the page
        before, so equal hashes mean equal prefixes. The chain starts from everything else that
        changes keys and values: see `_root`.
        """
        hashes = self._hashes
        if len(hashes) < pages:
            parent = hashes[-1] if hashes else self._root()
            data = self.tokens(len(hashes) * page_size, pages * page_size).tobytes()
            for start in range(0, len(data), 4 * page_size):
                more = self._intervention_key(first := len(hashes) * page_size, first + page_size)
                parent = _digest(parent + data[start : start + 4 * page_size] + more)
                hashes.append(parent)
        return hashes[:pages]

    @property
    def reusable(self) -> int:
        """The most tokens that the prefix cache may serve.

        The last token is always computed, for its logits, and so are the wanted positions. One that
        `steps_back` needs the state before its last token in a slot of its own.
        """
        last = max(len(self) - 1 - self.steps_back, 0)
        return min(self.wanted_positions.start, last) if self.wanted_positions else last

    def tail_hash(self, length: int, page_size: int) -> bytes:
        """Returns the hash of the partly filled page in which the first `length` tokens end."""
        pages = length // page_size
        parent = self.page_hashes(pages, page_size)[-1] if pages else self._root()
        tail = pages * page_size, length
        return _digest(parent + self.tokens(*tail).tobytes() + self._intervention_key(*tail))

    def _intervention_key(self, start: int, stop: int) -> bytes:
        if not (self.embeds or self.steering):
            return b""
        keys = (each.key(start, stop) if each else b"" for each in (self.embeds, self.steering))
        return b"".join(
            name + _digest(key) for name, key in zip((b"e", b"s"), keys, strict=True) if key
        )

    def _root(self) -> bytes:
        """Hashes what keeps equal tokens apart: the salt, the adapter and LongRoPE's factors."""
        origin = self.cache_salt, self.adapter and self.adapter.digest, self.uses_long_rope
        return _digest(ascii(origin).encode())


def common_length(one: list[int], other: list[int]) -> int:
    """Counts the first tokens that two lists share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (own, its) in pairs if own != its), min(len(one), len(other)))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
