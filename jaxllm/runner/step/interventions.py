"""Brings a step's prompt embeddings and steering vectors to the device, and applies the latter.

A step that has neither passes nothing, and runs the same program as in an engine that never has.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm._utils import request_limits
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.interventions import SteeringTable
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from pallas_kernels.attention.base import expand
from pallas_kernels.compiling import jit

_ROWS_A_CALL = 32


class SteeringInputs(NamedTuple):
    """The rows of the running sequences' `SteeringTable`s, and which of them each token takes."""

    vectors: jax.Array  # [slots, hidden]
    factors: jax.Array  # [slots, 3]
    slots: jax.Array  # int16 [layers + 1, rounds, tokens]; -1 for none.


class ImageInputs(NamedTuple):
    """The tower's results for a step's tokens."""

    # Each is [tokens, hidden]. The first replaces the embeddings, and the nth after it is added to
    # the residual after n layers, as Qwen3-VL's "deepstack" has it.
    rows: list[jax.Array]
    given: jax.Array  # [tokens]: which tokens stand for a part of a picture.


class ExtraInputs(NamedTuple):
    """What a forward pass may take beside its packed step. Each pattern of None is a program."""

    embeds: tuple[jax.Array, jax.Array] | None = None  # [tokens, hidden], and where they count.
    steering: SteeringInputs | None = None
    images: ImageInputs | None = None


def add_rows(x: jax.Array, rows: jax.Array, given: jax.Array) -> jax.Array:
    """Adds rows [tokens, hidden] to the residual x, for the tokens that given [tokens] marks."""
    return jnp.where(given[:, None], x + rows, x)


def steer(x: jax.Array, steering: SteeringInputs, layer: jax.Array) -> jax.Array:
    """Changes the residual x [tokens, hidden] that follows so many layers []."""
    for slots in steering.slots[layer]:
        vectors, factors = (table.at[slots].get(mode="clip") for table in steering[:2])
        kept, added, removed = factors.T[:, :, None]
        amount = added - jnp.where(removed != 0, removed * (x * vectors).sum(1, keepdims=True), 0)
        x = jnp.where(slots[:, None] >= 0, jnp.where(kept != 0, x, 0) + amount * vectors, x)
    return x


def steering_bytes(limits: SchedulerConfig, depth: int, hidden: int) -> int:
    """Bounds the steering vectors on the device, and what two steps say of their use."""
    rows = limits.steering_slots + 2 * _ROWS_A_CALL
    return (
        4 * rows * (hidden + 3)
        + 4 * (depth + 1) * request_limits.STEERING_A_LAYER * limits.token_buckets[-1]
    )


@functools.partial(jit, donate_argnums=0)
def _write(tables: Any, slots: jax.Array, rows: Any) -> Any:
    return jax.tree.map(lambda table, new: table.at[slots].set(new, mode="drop"), tables, rows)


class Interventions:
    """Makes each step's `ExtraInputs`. Steering vectors stay on the device from their first use."""

    def __init__(
        self, limits: SchedulerConfig, depth: int, hidden: int, where: jax.sharding.Sharding
    ) -> None:
        self._depth, self._hidden, self._where = depth, hidden, where
        self._capacity = limits.steering_slots
        self._free = list(range(self._capacity))
        self._slots: dict[SteeringTable, Ints] = {}
        self.tables: tuple[jax.Array, jax.Array] | None = None

    def for_step(
        self, scheduled: SchedulerOutput[Any], tokens: int, images: ImageInputs | None = None
    ) -> ExtraInputs | None:
        """Returns what a step needs that is padded to so many tokens, if anything."""
        if not (scheduled.intervened or images):
            return None
        embeds, steering = self._embeds(scheduled, tokens), self._steering(scheduled, tokens)
        return ExtraInputs(embeds, steering, images) if embeds or steering or images else None

    def _embeds(self, scheduled: SchedulerOutput[Any], tokens: int) -> Any:
        vectors, given = None, np.zeros(tokens, bool)
        for run, seq in scheduled.intervened.items():
            first, stop, shift = scheduled.span_of(run)
            if seq.embeds and first < len(seq.prompt):
                own, start = slice(first, stop), first + shift
                rows = seq.embeds.vectors[own]
                vectors = np.zeros((tokens, rows.shape[1]), "f4") if vectors is None else vectors
                vectors[start : start + len(rows)] = rows
                given[start : start + len(rows)] = ~seq.embeds.is_token[own]
        return jax.device_put((vectors, given), self._where) if given.any() else None

    def _steering(self, scheduled: SchedulerOutput[Any], tokens: int) -> SteeringInputs | None:
        steered = {run: seq.steering for run, seq in scheduled.intervened.items() if seq.steering}
        if not steered:
            return None
        run = np.repeat([*steered], [len(each.edits) for each in steered.values()])
        layer, round, row, low, high = np.concatenate([each.edits for each in steered.values()]).T
        start = scheduled.run_starts[run]
        first = scheduled.positions[start]
        low = np.maximum(low, first)
        counts = np.maximum(np.minimum(high, first + scheduled.run_lengths[run]) - low, 0)
        if not counts.any():
            return None
        self._load({each.table for each in steered.values()})
        assert self.tables
        own = [self._slots[each.table] for each in steered.values()]
        offsets = np.cumsum([0, *map(len, own)])[np.searchsorted([*steered], run)]
        edit, index = expand(counts)
        slots = np.full((self._depth + 1, 1 << int(round.max()).bit_length(), tokens), -1, np.int16)
        token = (start + low - first)[edit] + index
        slots[layer[edit], round[edit], token] = np.concatenate(own)[offsets + row][edit]
        return SteeringInputs(*self.tables, jax.device_put(slots, self._where))

    def _load(self, needed: set[SteeringTable]) -> None:
        """Gives slots to the tables that have none. The scheduler sees to it that all fit."""
        if not (new := list(needed - self._slots.keys())):
            return
        count = sum(len(table.digests) for table in new)
        for idle in [table for table in self._slots if table not in needed]:
            if len(self._free) < count:
                self._free += self._slots.pop(idle).tolist()
        for table in new:
            self._slots[table] = np.array([self._free.pop() for _ in table.digests], np.int32)
        shapes = (self._capacity, self._hidden), (self._capacity, 3)
        tables = self.tables or jax.device_put(
            tuple(np.zeros(s, "f4") for s in shapes), self._where
        )
        padding = -count % _ROWS_A_CALL
        slots = np.concatenate([*map(self._slots.__getitem__, new), [self._capacity] * padding])
        rows = [
            np.pad(np.concatenate(parts), ((0, padding), (0, 0)))
            for parts in zip(*((table.vectors, table.factors) for table in new), strict=True)
        ]
        for start in range(0, len(slots), _ROWS_A_CALL):
            part = slice(start, start + _ROWS_A_CALL)
            tables = jax.block_until_ready(tables) if start else tables
            tables = _write(
                tables, slots[part].astype(np.int32), tuple(each[part] for each in rows)
            )
        self.tables = tables
