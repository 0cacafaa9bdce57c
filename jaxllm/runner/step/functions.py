"""Defines the pure functions that run on the device. `programs.py` jits those of the model.

A step is three programs, so that their buckets add and do not multiply: the forward pass by token
count, then `compute_logits` and `draw` by sampled rows. Any edits of the logits come between those
two. `draws` holds the sampler's input for each row, as `packing.py` lays it out.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.models.layers.ops import Edit, Ops, Probe
from jaxllm.models.parallel.placement import Placement
from jaxllm.runner.kv_cache.arrays import KVCache
from jaxllm.runner.kv_cache.groups import KVCacheLayout, LayerPlace
from jaxllm.runner.step.adapters import Slots
from jaxllm.runner.step.context import PagedContext, StepContext
from jaxllm.runner.step.interventions import ExtraInputs
from jaxllm.runner.step.packing import (
    DRAW_POSITION,
    DRAW_ROW,
    DRAW_TOKEN,
    DRAW_WORDS,
    Backend,
    Packing,
)
from jaxllm.runner.step.routed_experts import RoutedShape
from jaxllm.sampling import logprobs, sampler
from jaxllm.sampling.settings import MODE, Mode, SamplingMetadata
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.output import LAST_SAMPLED, LONG
from jaxllm.sites import Site
from pallas_kernels.attention import PagedAttention
from pallas_kernels.compiling import jit
from pallas_kernels.delta_net import State
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.native.calls import RowKernels

Arrays = list[jax.Array]


class Weights(NamedTuple):
    """A model's arrays as flat lists, since walking its modules would slow every step."""

    stem: Arrays
    layers: list[Arrays]
    norm: Arrays
    head: Arrays
    adapters: list[Slots]  # For each layer; all empty without adapters.


class LayerKind(NamedTuple):
    """What layers must have in common to share a traced program."""

    tree: Any
    backend: int  # An index into `ModelStructure.backends`. A layer without a cache has 0.
    part: int  # These two are `LayerPlace`'s.
    parts: int


@dataclasses.dataclass(frozen=True)
class ModelStructure:
    """The static half of a model: it rebuilds the modules from `Weights` inside a program."""

    stem: Any
    kinds: list[LayerKind]
    layers: list[int]  # Each layer's index in `kinds`.
    places: list[LayerPlace]  # Where each layer has its part of the KV cache.
    norm: Any
    head: Any
    backends: tuple[Backend, ...]  # The distinct ones. Those for attention come first.
    kv_layout: KVCacheLayout
    array_backends: list[Any]  # The backend whose type each of `KVCache.arrays` has.
    state_backends: list[Any]  # Likewise for `KVCache.states`.
    lora_product: GroupedProduct | None
    placement: Placement
    ops: Ops
    skips_padding: bool  # Whether kernels may leave out the last rows of an array of tokens.
    limits: SchedulerConfig
    rope_axes: tuple[int, ...] = ()  # For M-RoPE, the axis of each rotary frequency.
    blank_id: int = 0  # A picture's tokens have this id wherever a layer looks them up.
    fixed_order: bool = False  # The setting `batch_invariant`.
    routed: RoutedShape | None = None  # It is set if steps return the experts that tokens chose.

    def ops_for(
        self, rows: int, count: jax.Array, edits: Mapping[Any, Edit], probe: Probe | None = None
    ) -> Ops:
        """Returns the operations for a batch of `rows`, whose first count [1] are real."""
        padding: Any = {"rows": rows, "num_tokens": count} if self.skips_padding else {}
        return dataclasses.replace(self.ops, edits=edits, probe=probe, **padding)

    def packing(self, tokens: int) -> Packing:
        sizes = len(self.kv_layout.groups), self.limits.max_seqs, self.limits.max_draws
        return Packing(self.backends, self.lora_product, tokens, *sizes, bool(self.rope_axes))

    def kv_cache_types(self, total_pages: int) -> list[jax.ShapeDtypeStruct]:
        """Returns the type of each of `KVCache.arrays`."""
        return [backend.kv_cache_type(total_pages) for backend in self.array_backends]

    def state_types(self, slots: int) -> list[State]:
        """Returns the type of each of `KVCache.states`."""
        return [backend.state_type(slots) for backend in self.state_backends]


class ForwardResult(NamedTuple):
    """What a forward pass returns."""

    kv_cache: KVCache
    residuals: dict[Site, jax.Array]  # [tokens, width] at each captured site, and the last.
    hidden: jax.Array  # [max_draws, hidden]: the final hidden states of the rows that sample.
    draws: jax.Array
    routed_experts: jax.Array | None  # [tokens, layers, top_k], if asked for and every layer ran.


def embed_inputs(
    structure: ModelStructure,
    tokens: int,
    stem: Arrays,
    block_tables: Arrays,
    last_sampled: jax.Array,
    buffer: jax.Array,
    extras: ExtraInputs,
) -> tuple[jax.Array, StepContext, jax.Array]:
    """Unpacks a step, records its tokens' pages in the block tables, and embeds the tokens.

    Returns the residual [tokens, hidden], the layers' context, and the sampler's inputs.
    """
    step = structure.packing(tokens).unpack(buffer)
    page_size = structure.limits.page_size
    block_tables = [
        table.at[step.rows, step.positions // page_size].set(slots // page_size, mode="drop")
        for table, slots in zip(block_tables, step.slot_mappings, strict=True)
    ]
    module = jax.tree.unflatten(structure.stem, stem)
    ids, long = step.token_ids, step.token_ids >= LONG + LAST_SAMPLED
    if module.short_context:
        ids = ids - LONG * long
    ids = jnp.where(ids == LAST_SAMPLED, last_sampled.at[step.rows].get(mode="clip"), ids)
    replaced, positions = [extras.embeds] if extras.embeds else [], step.positions
    if extras.images:
        ids = jnp.where(extras.images.given, structure.blank_id, ids)
        replaced.append((extras.images.rows[0].astype(jnp.float32), extras.images.given))

    def replace(rows: jax.Array, _: jax.Array) -> jax.Array:
        for own, given in replaced:
            rows = jnp.where(given[:, None], module.as_rows(own), rows)
        return rows

    if structure.rope_axes:
        axes, (time, row, column) = np.array(structure.rope_axes), step.rope_shifts[:, :, None]
        positions = positions[:, None] + jnp.where(axes, jnp.where(axes == 1, row, column), time)
    ops = structure.ops_for(tokens, step.num_tokens, {module.embedding: replace})
    x, shared = ops.run(module.by_length, ids, positions, long)
    context = StepContext(
        positions=step.positions,
        shared=shared,
        num_tokens=step.num_tokens,
        slot_mappings=step.slot_mappings,
        block_tables=block_tables,
        work_lists=step.work_lists,
        lora_tiles=step.lora_tiles if structure.lora_product else None,
    )
    return x, context, step.draws


def run_layer(
    structure: ModelStructure,
    kind: int,
    arrays: Arrays,
    x: jax.Array,
    kv_cache: Any,
    context: PagedContext,
    probe: Probe | None = None,
) -> tuple[jax.Array, Any, Arrays]:
    """Runs one layer. Returns the residual x [tokens, hidden], and its KV cache or states.

    The last result lists its experts' ids [tokens, top_k], if it has any and the step returns them.
    """
    tree, backend, part, parts = structure.kinds[kind]
    layer = jax.tree.unflatten(tree, arrays)
    context = dataclasses.replace(
        context,
        kv_cache=kv_cache,
        backend=structure.backends[backend],
        kv_scales=None if layer.kv_scales is None else layer.kv_scales(),
    )
    if is_paged := parts and isinstance(context.backend, PagedAttention):
        context.use_part(part, parts)
    edits = context.adapters(layer, structure.lora_product) if structure.lora_product else {}
    if structure.fixed_order:
        probe = functools.partial(_apart, probe)
    ops = structure.ops_for(len(x), context.num_tokens, edits, probe)
    choices: Arrays = []
    ops = dataclasses.replace(ops, choices=choices) if structure.routed else ops
    x = ops.run(layer, x, context.shared, context)
    routed = [each.astype(structure.routed.dtype) for each in choices] if structure.routed else []
    return x, context.kv_cache.reshape(kv_cache.shape) if is_paged else context.kv_cache, routed


def _apart(probe: Probe | None, part: str, x: jax.Array) -> jax.Array:
    """Keeps the compiler from fusing across a site, so that a probe changes no other's rounding."""
    x = jax.lax.optimization_barrier(x)
    return jax.lax.optimization_barrier(probe(part, x)) if probe else x  # type: ignore[no-any-return]


def store_layer(
    structure: ModelStructure,
    arrays: Arrays,
    x: jax.Array,
    kv_cache: jax.Array,
    context: PagedContext,
) -> jax.Array:
    """Writes the last layer's keys and values. The compiler drops all its other work."""
    return run_layer(structure, structure.layers[-1], arrays, x, kv_cache, context)[1]  # type: ignore[no-any-return]


def sampled_hidden_states(
    structure: ModelStructure, norm: Arrays, x: jax.Array, draws: jax.Array
) -> jax.Array:
    """Maps x [tokens, hidden] to the final states of the rows that sample: [max_draws, hidden]."""
    return final_hidden_states(structure, norm, x, draws[:, DRAW_TOKEN])


def _normed(structure: ModelStructure, norm: Arrays, x: jax.Array) -> jax.Array:
    module = jax.tree.unflatten(structure.norm, norm)
    return x if module is None else module(x)  # type: ignore[no-any-return]


def final_hidden_states(
    structure: ModelStructure, norm: Arrays, x: jax.Array, indices: jax.Array
) -> jax.Array:
    """Returns the final hidden states [rows, hidden] at indices [rows] of x [tokens, hidden]."""
    return _normed(structure, norm, x[indices])


def summed_hidden_states(
    structure: ModelStructure, norm: Arrays, x: jax.Array, ranges: jax.Array
) -> jax.Array:
    """Sums the final hidden states over ranges [rows, 2] of the tokens: [rows, hidden].

    A product adds in a fixed order, which a scatter on a card does not.
    """
    hidden, index = _normed(structure, norm, x), jnp.arange(len(x))
    inside = (index >= ranges[:, :1]) & (index < ranges[:, 1:])
    finite = jnp.isfinite(hidden).all(axis=1)  # Padding need not be.
    sums = jnp.dot(inside, jnp.where(finite[:, None], hidden, 0), precision="highest")
    return jnp.where((inside & ~finite).any(axis=1, keepdims=True), jnp.nan, sums)


def compute_logits(
    structure: ModelStructure, rows: int, head: Arrays, hidden: jax.Array, count: Any = None
) -> jax.Array:
    """Maps the first rows of hidden [any, hidden] to float32 [rows, vocabulary].

    The native kernels compute only the first count [1] of those.
    """
    module = jax.tree.unflatten(structure.head, head)
    logits: jax.Array = structure.ops_for(rows, count, {}).run(module, hidden[:rows])
    return logits


@functools.partial(jit, static_argnums=(0, 4), donate_argnums=3)
def draw(
    mode: Mode,
    logits: jax.Array,
    draws: jax.Array,
    last_sampled: jax.Array,
    cutoff: sampler.Cutoff,
    earlier: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples from logits [rows, vocabulary], and records the tokens in last_sampled [max_seqs].

    Returns the tokens [rows], the lowest logit that each row's filters kept (its floor), and
    the new last_sampled. Given other modes' tokens and floors, it changes only its own mode's rows.
    A sequence with a draft has several rows, so the host supplies its next input.
    """
    draws = draws[: len(logits)]
    settings, rows = SamplingMetadata.from_words(draws[:, DRAW_WORDS:]), draws[:, DRAW_ROW]
    tokens, floor = sampler.sample(logits, settings, draws[:, DRAW_POSITION], mode, cutoff)
    if earlier is not None:
        own = draws[:, DRAW_WORDS + MODE] == mode
        tokens = jnp.where(own, tokens, earlier[0])
        floor = jnp.where(own, floor, earlier[1])
    return tokens, floor, last_sampled.at[rows].set(tokens, mode="drop")


@functools.partial(jit, donate_argnums=2)
def draw_natively(
    logits: jax.Array, draws: jax.Array, last_sampled: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Does what `draw` does, for every mode at once, with the native kernel."""
    draws = draws[: len(logits)]
    rows = draws[:, DRAW_ROW]
    real = RowKernels(len(logits), (rows < len(last_sampled)).sum(keepdims=True, dtype=jnp.int32))
    tokens, floor = real.sample(logits, draws[:, DRAW_POSITION : DRAW_WORDS + MODE])
    return tokens, floor, last_sampled.at[rows].set(tokens, mode="drop")


def draw_within(
    mode: Mode | None,
    logits: jax.Array,
    draws: jax.Array,
    last_sampled: jax.Array,
    cutoff: sampler.Cutoff,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Does `draw` inside another program, or without a mode `draw_natively`."""
    # A program cannot call one that has compiler options, so these are the functions inside.
    if mode is None:
        return draw_natively.__wrapped__(logits, draws, last_sampled)  # type: ignore[no-any-return]
    return draw.__wrapped__(mode, logits, draws, last_sampled, cutoff)  # type: ignore[no-any-return]


@functools.partial(jit, donate_argnums=0)
def as_sampled(logits: jax.Array, draws: jax.Array, floor: jax.Array) -> jax.Array:
    """Returns the logits as the sampler saw them, for the processed modes of `logprobs_mode`."""
    return sampler.as_sampled(
        logits, SamplingMetadata.from_words(draws[: len(logits), DRAW_WORDS:]), floor
    )


@jit
def candidates(logits: jax.Array, floor: jax.Array) -> jax.Array:
    """Returns a bit for each token that could have been drawn: uint8 [rows, vocabulary / 8]."""
    return jnp.packbits((logits >= floor[:, None]) & (logits > -jnp.inf), axis=1)


log_softmax = jit(jax.nn.log_softmax, donate_argnums=0)


@jit
def rows_at(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x[indices]


@functools.partial(jit, donate_argnums=0)
def with_rows(x: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """Replaces the rows of x [tokens, hidden] at indices [n]. Those out of range are dropped."""
    return x.at[indices].set(rows, mode="drop")


_report, _normalisers = jit(logprobs.report, static_argnums=(0, 4)), jit(logprobs.normalisers)
_entropies = jit(logprobs.entropies)


def report(
    top: int,
    logits: jax.Array,
    actual: Any,
    named: Any,
    *,
    entropy: bool = False,
    ranked: bool = True,
) -> logprobs.Report:
    """Gathers logprobs in separate programs, so that no sum depends on what others ask for."""
    normalisers = _normalisers(logits)
    entropies = [_entropies(logits, *normalisers)] if entropy else []
    return logprobs.Report(*_report(top, logits, actual, named, ranked), *normalisers, *entropies)
