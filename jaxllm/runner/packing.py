"""A plan as the one int32 buffer that goes to the device each step."""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxllm.sampling import settings
from jaxllm.scheduler.plan import Plan
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention import PagedAttention, Queries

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
    draws: A  # [max_seqs, DRAW_WORDS + words]
    work: A  # Attention's.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The buffer's layout for one token bucket."""

    attention: PagedAttention
    tokens: int

    @property
    def _work_start(self) -> int:
        return 4 * self.tokens + self.attention.spec.max_seqs * (DRAW_WORDS + settings.WORDS)

    @property
    def size(self) -> int:
        return self._work_start + self.attention.work_size(self.tokens)

    def unpack(self, buffer: A) -> Fields[A]:
        """Views buffer [size], on the host or on the device."""
        n, edge = self.tokens, self._work_start
        ids, positions, rows, slots = (buffer[i * n : (i + 1) * n] for i in range(4))
        draws = buffer[4 * n : edge].reshape(self.attention.spec.max_seqs, -1)
        return Fields(ids, positions, rows, slots, draws, buffer[edge:])

    def blank(self) -> Ints:
        """A step of padding alone. Always a new array: the last may still be in transfer."""
        buffer = np.zeros(self.size, np.int32)
        fields = self.unpack(buffer)
        fields.rows[:] = fields.draws[:, DRAW_ROW] = self.attention.spec.max_seqs
        fields.slots[:] = -1
        return buffer

    def pack(self, plan: Plan[Any]) -> Ints:
        buffer = self.blank()
        fields, count = self.unpack(buffer), len(plan.token_ids)
        fields.token_ids[:count] = plan.token_ids
        fields.positions[:count] = plan.positions
        fields.rows[:count] = plan.rows
        fields.slots[:count] = plan.slots
        draws = fields.draws[: len(plan.sampled)]
        draws[:, DRAW_TOKEN] = plan.sampled_tokens
        draws[:, DRAW_ROW] = plan.rows[plan.sampled_tokens]
        draws[:, DRAW_POSITION] = plan.positions[plan.sampled_tokens] + 1
        draws[:, DRAW_WORDS:] = plan.sampling
        first = plan.positions[plan.run_starts]
        queries = Queries(plan.run_starts, plan.run_lengths, first, plan.run_rows)
        fields.work[:] = self.attention.list_work(queries, self.tokens, plan.tables)
        return buffer
