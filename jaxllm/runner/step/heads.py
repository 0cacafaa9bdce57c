"""Defines the two programs of a head that drafts: following a step, and making a whole draft."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.runner.kv_cache.arrays import KVCache
from jaxllm.runner.step import functions
from jaxllm.runner.step.functions import ModelStructure, Weights
from jaxllm.runner.step.interventions import ExtraInputs
from jaxllm.runner.step.packing import DRAW_ROW, DRAW_TOKEN
from jaxllm.sampling import sampler
from jaxllm.sampling.settings import Mode


class HeadStructure(NamedTuple):
    """The static half of a head. The flags are as `DraftHead` explains them."""

    model: ModelStructure
    drafts_blocks: bool
    feeds_normed: bool
    native: bool
    cutoff: sampler.Cutoff


def follow(
    head: HeadStructure,
    tokens: int,
    weights: Weights,
    cache: KVCache,
    last_sampled: jax.Array,
    buffer: jax.Array,
    target_states: list[jax.Array],
) -> tuple[KVCache, jax.Array | None]:
    """Stores the keys and values for a step of the target's, given states [tokens, its hidden].

    A head that drafts chains also returns its residual for each draw: [max_draws, hidden].
    """
    model = head.model
    step = model.packing(tokens).unpack(buffer)
    stem = jax.tree.unflatten(model.stem, weights.stem)
    states = model.ops_for(tokens, step.num_tokens, {}).run(stem.read, target_states)
    cache, x = _run(model, tokens, weights, cache, last_sampled, buffer, states)
    return cache, None if head.drafts_blocks else x[step.draws[:, DRAW_TOKEN]]


def draft(
    head: HeadStructure,
    tokens: int,
    mode: Mode,
    weights: Weights,
    cache: KVCache,
    buffers: jax.Array,
    followed: jax.Array | None,
) -> tuple[KVCache, jax.Array]:
    """Runs buffers [passes, size] in turn, and returns the tokens that each draws: [passes, rows].

    A block is one pass. A chain's first pass has already run, so it only draws from the residuals
    that `follow` returned. Each later one takes in the draws of the pass before, row for row.
    """
    model, drawn = head.model, []
    rows = min(tokens, model.limits.max_draws)
    last_sampled = jnp.zeros(model.limits.max_seqs, jnp.int32)
    x, states = followed, None
    for depth, buffer in enumerate(buffers):
        if depth or x is None:
            cache, x = _run(model, tokens, weights, cache, last_sampled, buffer, states)
        draws = model.packing(tokens).unpack(buffer).draws[:rows]
        x, count = x[draws[:, DRAW_TOKEN]], (draws[:, DRAW_ROW] < len(last_sampled)).sum()
        hidden = functions.final_hidden_states(model, weights.norm, x, jnp.arange(rows))
        logits = functions.compute_logits(model, rows, weights.head, hidden, count[None])
        new, last_sampled = _draw(head, mode, logits, draws, last_sampled)
        drawn.append(new)
        states = jnp.pad(hidden if head.feeds_normed else x, ((0, tokens - rows), (0, 0)))
    return cache, jnp.stack(drawn)


def _draw(
    head: HeadStructure, mode: Mode, logits: jax.Array, draws: jax.Array, last_sampled: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Samples as the target does, and so with its noise. Returns the tokens and `last_sampled`."""
    own = None if head.native else mode
    tokens, _, last_sampled = functions.draw_within(own, logits, draws, last_sampled, head.cutoff)
    return tokens, last_sampled


def _run(
    model: ModelStructure,
    tokens: int,
    weights: Weights,
    cache: KVCache,
    last_sampled: jax.Array,
    buffer: jax.Array,
    states: jax.Array | None,
) -> tuple[KVCache, jax.Array]:
    """Runs a packed step through the layers, and returns the residual [tokens, hidden]."""
    inputs = weights.stem, cache.block_tables, last_sampled, buffer, ExtraInputs()
    x, context, _ = functions.embed_inputs(model, tokens, *inputs)
    if states is not None:
        stem, ops = (
            jax.tree.unflatten(model.stem, weights.stem),
            model.ops_for(tokens, context.num_tokens, {}),
        )
        x, shared = ops.run(stem.join, x, context.shared, states)
        context = dataclasses.replace(context, shared=shared)
    arrays = list(cache.arrays)
    for n, (kind, place) in enumerate(zip(model.layers, model.places, strict=True)):
        own = context.for_layer(n, place.group, model.kinds[kind].backend, [])
        x, arrays[place.array], _ = functions.run_layer(
            model, kind, weights.layers[n], x, arrays[place.array], own
        )
    return KVCache(arrays, context.block_tables, []), x
