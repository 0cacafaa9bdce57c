"""A plan as the one int32 buffer that goes to the device each step."""

import dataclasses
import functools
import itertools
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxllm.sampling import settings
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention import PagedAttention, Queries
from pallas_kernels.lora import GroupedProduct

A = TypeVar("A", Ints, jax.Array)

# A draw is its token's index in the step, the row that takes the result, the position of the
# new token, then the sampler's words.
DRAW_TOKEN, DRAW_ROW, DRAW_POSITION, DRAW_WORDS = range(4)


class Fields(NamedTuple, Generic[A]):
    """Padding has row `max_seqs` and slot -1, so that whatever it would write is dropped."""

    token_ids: A  # [tokens]
    positions: A  # [tokens]
    rows: A  # [tokens]
    slots: A  # [tokens]
    num_tokens: A  # [1]: how many tokens are real.
    draws: A  # [max_seqs, DRAW_WORDS + words]
    work: list[A]  # A list for each attention.
    tiles: A  # The grouped product's; empty without adapters.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The buffer's layout for one token bucket."""

    attentions: tuple[PagedAttention, ...]
    product: GroupedProduct | None
    tokens: int

    @property
    def _max_seqs(self) -> int:
        return self.attentions[0].spec.max_seqs

    @functools.cached_property
    def _edges(self) -> list[int]:
        sizes = [self.tokens] * 4 + [1, self._max_seqs * (DRAW_WORDS + settings.WORDS)]
        sizes += [attention.work_size(self.tokens) for attention in self.attentions]
        sizes.append(self.product.work_size(self.tokens) if self.product else 0)
        return list(itertools.accumulate(sizes, initial=0))

    @property
    def size(self) -> int:
        return self._edges[-1]

    def unpack(self, buffer: A) -> Fields[A]:
        """Views buffer [size], on the host or on the device."""
        parts: Any = (buffer[start:stop] for start, stop in itertools.pairwise(self._edges))
        ids, positions, rows, slots, count, draws, *work, tiles = parts
        draws = draws.reshape(self._max_seqs, -1)
        return Fields(ids, positions, rows, slots, count, draws, work, tiles)

    def blank(self) -> Ints:
        """A step of padding alone. Always a new array: the last may still be in transfer."""
        buffer = np.zeros(self.size, np.int32)
        fields = self.unpack(buffer)
        fields.rows[:] = fields.draws[:, DRAW_ROW] = self._max_seqs
        fields.slots[:] = -1
        return buffer

    def for_step(self, scheduled: SchedulerOutput[Any]) -> "Packing":
        """Returns the layout with the forms of attention that suit this step."""
        forms = tuple(each.form_for(_queries(scheduled), self.tokens) for each in self.attentions)
        return self if forms == self.attentions else Packing(forms, self.product, self.tokens)

    def pack(self, scheduled: SchedulerOutput[Any]) -> Ints:
        buffer = self.blank()
        fields, count = self.unpack(buffer), len(scheduled.token_ids)
        fields.num_tokens[0] = count
        fields.token_ids[:count] = scheduled.token_ids
        fields.positions[:count] = scheduled.positions
        fields.rows[:count] = scheduled.rows
        fields.slots[:count] = scheduled.slots
        draws = fields.draws[: len(scheduled.sampled)]
        draws[:, DRAW_TOKEN] = scheduled.sampled_tokens
        draws[:, DRAW_ROW] = scheduled.rows[scheduled.sampled_tokens]
        draws[:, DRAW_POSITION] = scheduled.positions[scheduled.sampled_tokens] + 1
        draws[:, DRAW_WORDS:] = scheduled.sampling
        for work, attention in zip(fields.work, self.attentions, strict=True):
            work[:] = attention.list_work(_queries(scheduled), self.tokens, scheduled.tables)
        if self.product:
            fields.tiles[:] = self.product.list_work(scheduled.adapter_slots, self.tokens)
        return buffer


def _queries(scheduled: SchedulerOutput[Any]) -> Queries:
    return Queries(
        scheduled.run_starts,
        scheduled.run_lengths,
        scheduled.positions[scheduled.run_starts],
        scheduled.run_rows,
    )
