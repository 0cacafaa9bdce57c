"""The pure functions that run on the device.

A step is three programs, so that their buckets add and do not multiply: `forward` by token
count, then `logits` and `draw` by sampled rows. Masks and biases, if any, come between the two.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.models.decoder import Decoder
from jaxllm.runner.packing import DRAW_POSITION, DRAW_ROW, DRAW_TOKEN, DRAW_WORDS, Packing
from jaxllm.sampling import edits
from jaxllm.sampling.sampler import Cutoff, sample
from jaxllm.sampling.settings import Mode, Settings
from jaxllm.scheduler.plan import LAST_SAMPLED
from pallas_kernels.attention import PagedAttention

Arrays = list[jax.Array]

# XLA's own matrix kernels need tuning for each shape, which would take most of the start-up.
GPU_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


class Weights(NamedTuple):
    """A model's arrays, flat: walking its modules at every step would take milliseconds."""

    stem: Arrays
    layers: list[Arrays]
    norm: Arrays
    head: Arrays


@dataclasses.dataclass(frozen=True)
class Structure:
    """What rebuilds a model's modules from `Weights` inside a program."""

    stem: Any
    layer: Any
    norm: Any
    head: Any


def split_model(model: Decoder) -> tuple[Structure, Weights]:
    (stem, stem_def), (norm, norm_def), (head, head_def) = (
        jax.tree.flatten(part) for part in (model.stem, model.norm, model.head)
    )
    layers = [jax.tree.leaves(layer) for layer in model.layers]
    structure = Structure(stem_def, jax.tree.structure(model.layers[0]), norm_def, head_def)
    return structure, Weights(stem, layers, norm, head)


class Cache(NamedTuple):
    """What `forward` updates in place."""

    pools: Arrays  # One for each layer.
    tables: jax.Array  # [max_seqs, pages a sequence]


Forward = Callable[..., tuple[Cache, jax.Array, jax.Array]]


class Programs:
    """The jitted functions of one model and attention backend. Each compiles once a bucket."""

    def __init__(self, structure: Structure, attention: PagedAttention, *, on_gpu: bool) -> None:
        jit = functools.partial(jax.jit, compiler_options=GPU_COMPILER_OPTIONS if on_gpu else None)
        self.forward = forward_function(structure, attention)
        # A card gets the whole pass as one program, and so as one CUDA graph. The CPU calls one
        # layer's program again and again, which runs as fast and compiles many times sooner.
        if on_gpu:
            self.forward = jit(self.forward, static_argnums=0, donate_argnums=2)
        self.logits = jit(functools.partial(_logits, structure), static_argnums=0)


def forward_function(structure: Structure, attention: PagedAttention) -> Forward:
    """`_forward` over jitted parts, so that a layer is traced once however many there are."""
    return functools.partial(
        _forward,
        jax.jit(
            functools.partial(_enter, structure, attention), static_argnums=0, donate_argnums=2
        ),
        jax.jit(functools.partial(_layer, structure, attention), donate_argnums=(1, 2)),
        jax.jit(functools.partial(_leave, structure)),
    )


def _forward(
    enter: Callable[..., Any],
    layer: Callable[..., Any],
    leave: Callable[..., Any],
    tokens: int,
    weights: Weights,
    cache: Cache,
    last_sampled: jax.Array,
    buffer: jax.Array,
) -> tuple[Cache, jax.Array, jax.Array]:
    """Runs a packed step. Returns the cache, the draws' hidden states and the draws."""
    tables, x, shared, slots, work, draws = enter(
        tokens, weights.stem, cache.tables, last_sampled, buffer
    )
    pools = []
    for arrays, pool in zip(weights.layers, cache.pools, strict=True):
        x, pool = layer(arrays, x, pool, shared, slots, tables, work)
        pools.append(pool)
    return Cache(pools, tables), leave(weights.norm, x, draws), draws


def _enter(
    structure: Structure,
    attention: PagedAttention,
    tokens: int,
    stem: Arrays,
    tables: jax.Array,
    last_sampled: jax.Array,
    buffer: jax.Array,
) -> tuple[Any, ...]:
    """Unpacks the buffer, records its tokens' pages in the tables, and embeds the tokens."""
    ids, positions, rows, slots, draws, work = Packing(attention, tokens).unpack(buffer)
    page_size = attention.spec.page_size
    tables = tables.at[rows, positions // page_size].set(slots // page_size, mode="drop")
    ids = jnp.where(ids == LAST_SAMPLED, last_sampled.at[rows].get(mode="clip"), ids)
    x, shared = jax.tree.unflatten(structure.stem, stem)(ids, positions)
    return tables, x, shared, slots, work, draws


def _layer(
    structure: Structure,
    attention: PagedAttention,
    arrays: Arrays,
    x: jax.Array,
    pool: jax.Array,
    shared: Any,
    slots: jax.Array,
    tables: jax.Array,
    work: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        nonlocal pool
        pool = attention.write(pool, jnp.stack([k, v], axis=1), slots)
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[2])
        return attention.attend(grouped, pool, tables, work).reshape(q.shape)

    x = jax.tree.unflatten(structure.layer, arrays)(x, shared, attend)
    return x, pool


def _leave(structure: Structure, norm: Arrays, x: jax.Array, draws: jax.Array) -> jax.Array:
    """x [tokens, hidden] to the final hidden states of the draws, [max_seqs, hidden]."""
    hidden: jax.Array = jax.tree.unflatten(structure.norm, norm)(x[draws[:, DRAW_TOKEN]])
    return hidden


def _logits(structure: Structure, rows: int, head: Arrays, hidden: jax.Array) -> jax.Array:
    """hidden [max_seqs, hidden] to float32 [rows, vocabulary]."""
    logits: jax.Array = jax.tree.unflatten(structure.head, head).scores(hidden[:rows])
    return logits


apply_masks = jax.jit(edits.apply_masks, donate_argnums=0)
add_biases = jax.jit(edits.add_biases, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 4), donate_argnums=3)
def draw(
    mode: Mode, logits: jax.Array, draws: jax.Array, last_sampled: jax.Array, cutoff: Cutoff
) -> tuple[jax.Array, jax.Array]:
    """Samples tokens [rows], and keeps them in last_sampled [max_seqs] for the next step."""
    draws = draws[: len(logits)]
    settings = Settings.from_words(draws[:, DRAW_WORDS:])
    tokens = sample(logits, settings, draws[:, DRAW_POSITION], mode, cutoff)
    return tokens, last_sampled.at[draws[:, DRAW_ROW]].set(tokens, mode="drop")


@functools.partial(jax.jit, donate_argnums=0)
def share_pages(tables: jax.Array, entries: jax.Array) -> jax.Array:
    """Records entries [3, n] of (row, column, page) in the tables."""
    rows, columns, pages = entries
    return tables.at[rows, columns].set(pages, mode="drop")
