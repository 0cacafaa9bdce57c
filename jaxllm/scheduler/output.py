"""Defines what the scheduler orders for one step, and what it learns back from that step."""

import dataclasses
from collections.abc import Set
from typing import Generic, NamedTuple, TypeVar

from jaxllm.scheduler.prompt_records import PromptRecord
from jaxllm.scheduler.sequence import Adapter, Ints, Sequence
from jaxllm.sites import Site

S = TypeVar("S", bound=Sequence)

# This token id stands for the token last sampled for its row, which the host may not have yet.
LAST_SAMPLED = -1
LONG = 2**30  # This is added to the token ids of sequences beyond `SchedulerConfig.short_context`.


@dataclasses.dataclass(frozen=True, slots=True)
class PromptSpan(Generic[S]):
    """The part of a sequence's `wanted_positions` that one step computes."""

    seq: S
    positions: range
    index: int  # Where its first token lies in the step's token arrays. Twins have the same.
    record: PromptRecord | None = None  # It takes the results, for other sequences to share.
    # The wanted positions before these that the prefix cache served, and who has their results.
    served: tuple[range, PromptRecord] | None = None
    leader: Sequence | None = None  # A twin's span counts only while it still has this leader.


@dataclasses.dataclass(frozen=True, slots=True)
class DraftSpan(Generic[S]):
    """The guessed tokens that follow a sequence's last one in a step.

    The sequence samples once more than it has guesses. A draw counts only if each of the draws
    before it equals the guess in its place, so the output is that of plain decoding.
    """

    seq: S
    tokens: list[int]
    position: int  # That of its first token.
    index: int  # Where its first draw lies in `SchedulerOutput.sampled`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchedulerOutput(Generic[S]):
    """One step: a run of consecutive tokens for each sequence that advances, laid end to end."""

    run_rows: Ints  # [runs]
    run_starts: Ints  # [runs]: indices into the token arrays.
    run_lengths: Ints  # [runs]

    token_ids: Ints  # [tokens]
    positions: Ints  # [tokens]
    rows: Ints  # [tokens]
    slot_mappings: Ints  # [groups, tokens]: where keys and values go, as page * page_size + offset.
    adapter_slots: Ints  # [tokens], ascending; -1 for no adapter.
    # The adapter to load into each slot before the step.
    adapter_loads: dict[int, Adapter] = dataclasses.field(default_factory=dict)

    block_tables: Ints  # [groups, max_seqs, pages_per_seq]: a view, valid until the next step.
    # For each group, the [3, entries] of (row, column, page) that the prefix cache supplied.
    shared_pages: dict[int, Ints] = dataclasses.field(default_factory=dict)
    # Sources and targets, to copy at once before the step.
    copied_pages: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    # For recurrent layers, [n, 4] of (first token, length, source slot or -1, target slot), in the
    # order in which they take effect. None if the model has no such layers.
    state_segments: Ints | None = None
    new_sequences: list[S] = dataclasses.field(default_factory=list)  # They run for the first time.
    prompt_spans: list[PromptSpan[S]] = dataclasses.field(default_factory=list)
    # The sequences with embeddings, steering or a known residual, by their run's index, ascending.
    intervened: dict[int, S] = dataclasses.field(default_factory=dict)
    # Likewise, those that have yet to get past their last picture.
    pictured: dict[int, S] = dataclasses.field(default_factory=dict)
    rope_shifts: Ints | None = None  # [3, tokens], for M-RoPE. None stands for zeros.
    captures: tuple[Site, ...] = ()  # The sites to keep beside the last residual, ascending.
    depth: int | None = None  # If set, no sequence needs more layers than so many.

    # The sequence of each draw. One with a draft has several in a row. None marks one to discard.
    sampled: list[S | None]
    sampled_tokens: Ints  # [sampled]: indices into the token arrays.
    sampling: Ints  # [sampled, words]: each one's `Sequence.sampling`.
    drafts: list[DraftSpan[S]] = dataclasses.field(default_factory=list)

    @property
    def only_decodes(self) -> bool:
        """Whether each sequence runs one token and samples, with nothing else in or out."""
        others = self.new_sequences, self.prompt_spans, self.intervened, self.captures
        is_plain = not (any(others) or self.pictured)
        return len(self.rows) == len(self.run_rows) == len(self.sampled) and is_plain

    def span_of(self, run: int) -> tuple[int, int, int]:
        """Returns a run's positions [start, stop), and what to add to each for its index."""
        first = int(self.positions[index := int(self.run_starts[run])])
        return first, first + int(self.run_lengths[run]), index - first

    def without_sampling(self, sequences: Set[S]) -> "SchedulerOutput[S]":
        """Drops the tokens of sequences that have since stepped back or skipped ahead."""
        if not sequences:
            return self
        sampled = [None if seq in sequences else seq for seq in self.sampled]
        return dataclasses.replace(self, sampled=sampled)


class SequenceUpdates(NamedTuple, Generic[S]):
    """What the scheduler learns from a step's outputs."""

    finished: list[S]  # Each has a `finish_reason`.
    rejected: set[S]  # Their constraints refused the sampled token, so they sample again.
    advanced: Set[S] = frozenset()  # Their constraints added tokens after the sampled one.
