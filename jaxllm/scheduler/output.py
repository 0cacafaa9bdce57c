"""The scheduler's limits, and its order for one step."""

import bisect
import dataclasses
from typing import Generic, NamedTuple, TypeVar

from jaxllm.scheduler.sequence import Adapter, Ints, Sequence

S = TypeVar("S", bound=Sequence)

# In place of a token id: the token last sampled for this row, which the host may not have yet.
LAST_SAMPLED = -1
LONG = 2**30  # It is added to the token ids of sequences beyond `SchedulerConfig.short_context`.


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    max_seqs: int  # At most the largest bucket, so that every running sequence can advance.
    max_model_len: int  # A sequence of this length must fit the pool.
    pages: int
    page_size: int
    token_buckets: tuple[int, ...]  # Ascending. The last is a step's token budget.
    cheap_padding: int = 0  # Padding up to this many tokens costs less than one more step.
    prefix_caching: bool = True
    whole_prompts: bool = False  # An encoder cannot take a prompt in chunks.
    adapter_slots: int = 0
    max_captured_rows: int = 2**62  # The most that a step's bucket times its inner taps may be.
    # LongRoPE rotates all the keys of a longer sequence differently, so one that grows past this
    # length is computed again.
    short_context: int | None = None

    def budget(self, capture_layers: int) -> int:
        """A step's tokens. It is never below `max_seqs`, however many layers are tapped."""
        fitting = bisect.bisect_right(
            self.token_buckets, self.max_captured_rows // max(capture_layers, 1)
        )
        return self.token_buckets[fitting - 1]

    @property
    def capacity(self) -> int:
        """The pool's tokens."""
        return self.pages * self.page_size

    @property
    def pages_per_seq(self) -> int:
        return -(-self.max_model_len // self.page_size)


def bucket_for(buckets: tuple[int, ...], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


@dataclasses.dataclass(frozen=True, slots=True)
class PromptSpan(Generic[S]):
    """The part of a sequence's `wanted_positions` that a step computes."""

    seq: S
    positions: range
    index: int  # Of the first, into the token arrays.


@dataclasses.dataclass(frozen=True)
class SchedulerOutput(Generic[S]):
    """Runs of consecutive tokens, one for each sequence that advances, laid end to end."""

    run_rows: Ints  # [runs]
    run_starts: Ints  # [runs], into the token arrays.
    run_lengths: Ints  # [runs]

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    rows: Ints  # [tokens]
    slots: Ints  # [tokens]: page * page_size + offset.
    adapter_slots: Ints  # [tokens], ascending; -1 for no adapter.
    adapter_loads: dict[int, Adapter]  # By slot, before the step.

    tables: Ints  # [max_seqs, pages a sequence]: a view, valid until the next plan is made.
    shared_pages: Ints  # [3, entries]: the (row, column, page) that the prefix cache supplied.
    copied_pages: list[tuple[int, int]]  # From and to, all at once and before the step.
    begun: list[S]  # The sequences that run for the first time.
    prompt_spans: list[PromptSpan[S]]
    capture_layers: tuple[int, ...]  # The running sequences' inner ones, ascending.

    # The sequences that catch up and get a token. None stands for one whose token is not wanted.
    sampled: list[S | None]
    sampled_tokens: Ints  # [sampled], into the token arrays.
    sampling: Ints  # [sampled, words]

    def without_sampling(self, sequences: set[S]) -> "SchedulerOutput[S]":
        """Drops the tokens of sequences that have since rejected the token before."""
        if not sequences:
            return self
        sampled = [None if seq in sequences else seq for seq in self.sampled]
        return dataclasses.replace(self, sampled=sampled)


class SequenceUpdates(NamedTuple, Generic[S]):
    """What the scheduler learns from a step's outputs."""

    finished: list[S]  # Each has a `finish_reason`.
    rejected: set[S]  # Their constraints refused the sampled token, so they sample again.
