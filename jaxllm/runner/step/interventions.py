"""Brings a step's embeddings, known residuals and steering to the device, and applies them.

A step without them passes nothing, and runs the same program as in an engine that never has any.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm._utils import request_limits
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.interventions import FACTORS, PART, SteeringTable
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints
from jaxllm.sites import HEADS, PARTS, RESIDUAL, Site, Sites
from pallas_kernels.attention.base import expand
from pallas_kernels.compiling import jit

_ROWS_A_CALL = 32


class SteeringInputs(NamedTuple):
    """The rows of the running sequences' `SteeringTable`s, and which of them each token takes."""

    vectors: jax.Array  # [slots, widest site]
    factors: jax.Array  # [slots, FACTORS]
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
    # Residuals [tokens, hidden], and the layer [tokens] at which each token takes its own, or -1.
    known: tuple[jax.Array, jax.Array] | None = None


class Route(NamedTuple):
    """Says which layers a forward pass runs, and at which sites it has more to do."""

    captures: tuple[Site, ...] = ()
    steered: frozenset[Site] = frozenset()
    entries: frozenset[int] = frozenset()  # The layers at which tokens take a known residual.
    first: int = 0  # No token needs the layers before this one,
    depth: int | None = None  # nor any after so many.

    def parts_of(self, layer: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the parts inside a layer that are read, and those that are steered."""
        read, steered = (
            tuple(sorted(part for n, part in sites if n == layer and part != RESIDUAL))
            for sites in (self.captures, self.steered)
        )
        return read, steered

    @property
    def is_usual(self) -> bool:
        """Whether it runs every layer as it is, which one program of the whole pass can do."""
        inside = any(site.part != RESIDUAL for site in (*self.captures, *self.steered))
        return not (inside or self.entries) and self.depth is None


def take_known(x: jax.Array, known: tuple[jax.Array, jax.Array], layer: jax.Array) -> jax.Array:
    """Replaces the residual x [tokens, hidden] of the tokens whose own is known at layer []."""
    return jnp.where(known[1][:, None] == layer, known[0], x)


def add_rows(x: jax.Array, rows: jax.Array, given: jax.Array) -> jax.Array:
    """Adds rows [tokens, hidden] to the residual x, for the tokens that given [tokens] marks."""
    return jnp.where(given[:, None], x + rows, x)


def steer(
    x: jax.Array, steering: SteeringInputs, layer: jax.Array, part: str = RESIDUAL
) -> jax.Array:
    """Changes the float32 activations x [tokens, width] of one part of a layer []."""
    columns = jnp.arange(x.shape[1])
    # This is a gather like those below. In a step of one token they all become slices, and XLA's
    # CPU compiler may give one of them the same name as a slice that JAX wrote, and then fail.
    for slots in jnp.take(steering.slots, layer, axis=0, mode="clip"):
        vectors, factors = (table.at[slots].get(mode="clip") for table in steering[:2])
        vectors = vectors[:, : x.shape[1]]
        kept, added, removed, its_part, start, stop = factors.T[:, :, None]
        changed = (slots[:, None] >= 0) & (its_part == PARTS.index(part))
        if part == HEADS:
            changed &= (columns >= start) & (columns < stop)
        amount = added - jnp.where(removed != 0, removed * (x * vectors).sum(1, keepdims=True), 0)
        x = jnp.where(changed, jnp.where(kept != 0, x, 0) + amount * vectors, x)
    return x


def steering_bytes(limits: SchedulerConfig, sites: Sites) -> int:
    """Bounds the steering vectors on the device, and what two steps say of their use."""
    rows = limits.steering_slots + 2 * _ROWS_A_CALL
    uses = (sites.depth + 1) * request_limits.STEERING_A_LAYER * limits.token_buckets[-1]
    return 4 * rows * (sites.widest + FACTORS) + 4 * uses


@functools.partial(jit, donate_argnums=0)
def _write(tables: Any, slots: jax.Array, rows: Any) -> Any:
    return jax.tree.map(lambda table, new: table.at[slots].set(new, mode="drop"), tables, rows)


class Interventions:
    """Makes each step's `ExtraInputs`. Steering vectors stay on the device from their first use."""

    def __init__(self, limits: SchedulerConfig, sites: Sites, where: jax.sharding.Sharding) -> None:
        self._sites, self._where = sites, where
        self._capacity = limits.steering_slots
        self._free = list(range(self._capacity))
        self._slots: dict[SteeringTable, Ints] = {}
        self._parts = np.zeros(self._capacity, np.int8)  # Each slot's index in `PARTS`.
        self.tables: tuple[jax.Array, jax.Array] | None = None

    def for_step(
        self, scheduled: SchedulerOutput[Any], tokens: int, images: ImageInputs | None = None
    ) -> tuple[Route, ExtraInputs | None]:
        """Returns the route of a step that is padded to so many tokens, and any extra inputs."""
        route = Route(scheduled.captures, depth=scheduled.depth)
        if not (scheduled.intervened or images):
            return route, None
        steering, steered = self._steering(scheduled, tokens)
        known, entries = self._known(scheduled, tokens)
        first = min(entries) if len(entries) == len(scheduled.run_rows) else 0
        route = route._replace(steered=steered, entries=frozenset(entries), first=first)
        extras = ExtraInputs(self._embeds(scheduled, tokens), steering, images, known)
        return route, extras if any(extras) else None

    def _known(self, scheduled: SchedulerOutput[Any], tokens: int) -> tuple[Any, list[int]]:
        """Returns `ExtraInputs.known`, and the layer of each run that has a known residual."""
        runs = {run: seq.known for run, seq in scheduled.intervened.items() if seq.known}
        if not runs:
            return None, []
        rows, layers = np.zeros((tokens, self._sites.hidden), "f4"), np.full(tokens, -1, np.int32)
        for run, known in runs.items():
            first, stop, shift = scheduled.span_of(run)
            own = slice(first + shift, stop + shift)
            rows[own], layers[own] = known.states[first:stop], known.layer
        return jax.device_put((rows, layers), self._where), [each.layer for each in runs.values()]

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

    def _steering(
        self, scheduled: SchedulerOutput[Any], tokens: int
    ) -> tuple[SteeringInputs | None, frozenset[Site]]:
        """Returns `ExtraInputs.steering`, and the sites at which it changes any token."""
        steered = {run: seq.steering for run, seq in scheduled.intervened.items() if seq.steering}
        if not steered:
            return None, frozenset()
        run = np.repeat([*steered], [len(each.edits) for each in steered.values()])
        layer, round, row, low, high = np.concatenate([each.edits for each in steered.values()]).T
        start = scheduled.run_starts[run]
        first = scheduled.positions[start]
        low = np.maximum(low, first)
        counts = np.maximum(np.minimum(high, first + scheduled.run_lengths[run]) - low, 0)
        if not counts.any():
            return None, frozenset()
        self._load({each.table for each in steered.values()})
        assert self.tables
        own = [self._slots[each.table] for each in steered.values()]
        offsets = np.cumsum([0, *map(len, own)])[np.searchsorted([*steered], run)]
        edit, index = expand(counts)
        shape = self._sites.depth + 1, 1 << int(round.max()).bit_length(), tokens
        slots, used = np.full(shape, -1, np.int16), np.concatenate(own)[offsets + row]
        token = (start + low - first)[edit] + index
        slots[layer[edit], round[edit], token] = used[edit]
        pairs = {*zip(layer[counts > 0].tolist(), self._parts[used[counts > 0]], strict=True)}
        sites = frozenset(Site(n, PARTS[part]) for n, part in pairs)
        return SteeringInputs(*self.tables, jax.device_put(slots, self._where)), sites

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
            self._parts[self._slots[table]] = table.factors[:, PART]
        shapes = (self._capacity, self._sites.widest), (self._capacity, FACTORS)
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
