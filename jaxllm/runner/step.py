"""The pure functions that run on the device.

A step is three programs, so that their buckets add and do not multiply: `forward` by token
count, then `logits` and `draw` by sampled rows. Edits of the logits, if any, come between the two.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm._flax import nnx
from jaxllm.models.base import Model
from jaxllm.models.layers import Module, linears, modules
from jaxllm.models.placement import Placement
from jaxllm.runner.adapters import Slots
from jaxllm.runner.packing import DRAW_POSITION, DRAW_ROW, DRAW_TOKEN, DRAW_WORDS, Packing
from jaxllm.sampling import logprobs, sampler
from jaxllm.sampling.settings import MODE, Mode, SamplingMetadata
from jaxllm.scheduler.output import LAST_SAMPLED, LONG
from pallas_kernels.attention import PagedAttention
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.native.calls import Rows

Arrays = list[jax.Array]


class Weights(NamedTuple):
    """A model's arrays, flat: walking its modules at every step would take milliseconds."""

    stem: Arrays
    layers: list[Arrays]
    norm: Arrays
    head: Arrays
    adapters: list[Slots]  # For each layer; all empty without adapters.


@dataclasses.dataclass(frozen=True)
class ModelStructure:
    """What rebuilds a model's modules from `Weights` inside a program, and how they attend."""

    stem: Any
    kinds: list[tuple[Any, PagedAttention]]  # Of layer.
    layers: list[int]  # Into `kinds`.
    norm: Any
    head: Any
    attentions: tuple[PagedAttention, ...]  # The distinct ones.
    product: GroupedProduct | None
    placement: Placement
    native: bool  # Whether the native CPU kernels multiply.
    skips_padding: bool  # Whether they may leave out the last rows of an array of tokens.

    def module(self, part: Any, arrays: Arrays, rows: int, count: jax.Array) -> Any:
        """Rebuilds a part of the model, for a batch of `rows` whose first count [1] are real."""
        module = jax.tree.unflatten(part, arrays)
        padded = rows if self.skips_padding else None
        for each in modules(module, Module) if self.native else ():
            each.use_native(Rows(padded, count, self.attentions[0].spec.fixed_order))
        return module

    def packing(self, tokens: int) -> Packing:
        return Packing(self.attentions, self.product, tokens)

    def kv_caches(self, pages: int) -> list[jax.ShapeDtypeStruct]:
        return [self.kinds[kind][1].kv_cache_type(pages) for kind in self.layers]


def split_model(
    model: Model,
    attentions: Mapping[int | None, PagedAttention],
    product: GroupedProduct | None,
    placement: Placement,
    *,
    native: bool = False,
) -> tuple[ModelStructure, Weights]:
    """Of one shard's model. `attentions` has one for each of the layers' windows."""
    (stem, stem_def), (norm, norm_def), (head, head_def) = (
        jax.tree.flatten(part) for part in (model.stem, model.norm, model.head)
    )
    kinds, layers, arrays = [], [], []
    for layer in model.layers:
        leaves, layer_def = jax.tree.flatten(layer)
        if (kind := (layer_def, attentions[layer.window])) not in kinds:
            kinds.append(kind)
        layers.append(kinds.index(kind))
        arrays.append(leaves)
    distinct = tuple(dict.fromkeys(attentions.values()))
    # A registered family may sort its tokens or put heads first, so its padding is computed too.
    parts = model.stem, model.head, *(model.layers[layers.index(kind)] for kind in set(layers))
    classes = {type(each) for part in parts for each in modules(part, nnx.Module)}
    built_in = all(each.__module__.startswith("jaxllm.") for each in classes)
    structure = ModelStructure(
        stem_def, kinds, layers, norm_def, head_def, distinct, product, placement, native, built_in
    )
    return structure, Weights(stem, arrays, norm, head, [[] for _ in layers])


class KVCache(NamedTuple):
    """What `forward` updates in place."""

    kv_caches: Arrays  # One for each layer.
    tables: jax.Array  # [max_seqs, pages a sequence]


class ForwardResult(NamedTuple):
    """What `forward` returns."""

    cache: KVCache
    residuals: dict[int, jax.Array]  # [tokens, hidden] after so many layers: the taps, and all.
    hidden: jax.Array  # [max_seqs, hidden]: the final states of the draws.
    draws: jax.Array


def embed_inputs(
    structure: ModelStructure,
    tokens: int,
    stem: Arrays,
    tables: jax.Array,
    last_sampled: jax.Array,
    buffer: jax.Array,
) -> tuple[Any, ...]:
    """Unpacks the buffer, records its tokens' pages in the tables, and embeds the tokens."""
    fields = structure.packing(tokens).unpack(buffer)
    ids, positions, rows, slots, count, draws, work, tiles = fields
    page_size = structure.attentions[0].spec.page_size
    tables = tables.at[rows, positions // page_size].set(slots // page_size, mode="drop")
    module, long = structure.module(structure.stem, stem, tokens, count), ids >= LONG + LAST_SAMPLED
    if module.short_context:
        ids = ids - LONG * long
    ids = jnp.where(ids == LAST_SAMPLED, last_sampled.at[rows].get(mode="clip"), ids)
    x, shared = module.by_length(ids, positions, long)
    return tables, x, shared, count, slots, work, tiles if structure.product else None, draws


def run_layer(
    structure: ModelStructure,
    layer: Any,
    attention: PagedAttention,
    arrays: Arrays,
    x: jax.Array,
    kv_cache: jax.Array,
    shared: Any,
    count: jax.Array,
    slots: jax.Array,
    tables: jax.Array,
    work: jax.Array,
    factors: Slots,
    tiles: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        nonlocal kv_cache
        kv_cache = attention.update(kv_cache, k, v, slots)
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[2])
        grouped = grouped if structure.native else grouped.astype(attention.spec.dtype)
        return attention.attend(grouped, kv_cache, tables, work).reshape(q.shape)

    module = structure.module(layer, arrays, len(x), count)
    if product := structure.product:
        for linear, (a, b) in zip(linears(module), factors, strict=True):
            linear.adapt = functools.partial(
                product.add, a=a, b=b, widths=linear.widths, work=tiles
            )
    x = module(x, shared, attend)
    return x, kv_cache


def sampled_hidden_states(
    structure: ModelStructure, norm: Arrays, x: jax.Array, draws: jax.Array
) -> jax.Array:
    """x [tokens, hidden] to the final hidden states of the draws, [max_seqs, hidden]."""
    return final_hidden_states(structure, norm, x, draws[:, DRAW_TOKEN])


def _normed(structure: ModelStructure, norm: Arrays, x: jax.Array) -> jax.Array:
    module = jax.tree.unflatten(structure.norm, norm)
    return x if module is None else module(x)  # type: ignore[no-any-return]


def final_hidden_states(
    structure: ModelStructure, norm: Arrays, x: jax.Array, indices: jax.Array
) -> jax.Array:
    """The final hidden states [rows, hidden] at indices [rows] of x [tokens, hidden]."""
    return _normed(structure, norm, x[indices])


def summed_hidden_states(
    structure: ModelStructure, norm: Arrays, x: jax.Array, ranges: jax.Array
) -> jax.Array:
    """The final hidden states, summed over ranges [rows, 2] of the tokens: [rows, hidden].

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
    logits: jax.Array = structure.module(structure.head, head, rows, count)(hidden[:rows])
    return logits


@functools.partial(jax.jit, static_argnums=(0, 4), donate_argnums=3)
def draw(
    mode: Mode,
    logits: jax.Array,
    draws: jax.Array,
    last_sampled: jax.Array,
    cutoff: sampler.Cutoff,
    floors: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns what `sample` does, then last_sampled [max_seqs] with the new tokens.

    Given the floors [rows] of other modes' draws, it changes only the rows of its own mode.
    """
    draws = draws[: len(logits)]
    settings, rows = SamplingMetadata.from_words(draws[:, DRAW_WORDS:]), draws[:, DRAW_ROW]
    tokens, floor = sampler.sample(logits, settings, draws[:, DRAW_POSITION], mode, cutoff)
    if floors is not None:
        own = draws[:, DRAW_WORDS + MODE] == mode
        tokens = jnp.where(own, tokens, last_sampled.at[rows].get(mode="clip"))
        floor = jnp.where(own, floor, floors)
    return tokens, floor, last_sampled.at[rows].set(tokens, mode="drop")


@functools.partial(jax.jit, donate_argnums=2)
def draw_natively(
    logits: jax.Array, draws: jax.Array, last_sampled: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Does what `draw` does, for every mode at once, with the native kernel."""
    draws = draws[: len(logits)]
    rows = draws[:, DRAW_ROW]
    real = Rows(len(logits), (rows < len(last_sampled)).sum(keepdims=True, dtype=jnp.int32))
    tokens, floor = real.sample(logits, draws[:, DRAW_POSITION : DRAW_WORDS + MODE])
    return tokens, floor, last_sampled.at[rows].set(tokens, mode="drop")


@functools.partial(jax.jit, donate_argnums=0)
def as_sampled(logits: jax.Array, draws: jax.Array, floor: jax.Array) -> jax.Array:
    return sampler.as_sampled(
        logits, SamplingMetadata.from_words(draws[: len(logits), DRAW_WORDS:]), floor
    )


@jax.jit
def rows_at(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x[indices]


_report, _normalisers = jax.jit(logprobs.report, static_argnums=0), jax.jit(logprobs.normalisers)


def report(top: int, logits: jax.Array, actual: Any, named: Any) -> logprobs.Report:
    """Two programs, so that a row's sum is rounded alike whatever its neighbours ask for."""
    return logprobs.Report(*_report(top, logits, actual, named), *_normalisers(logits))


# A copy of pages is two programs: one that read and wrote the pool would copy all of it.
def read_pages(pages: int, kv_caches: Arrays, sources: jax.Array) -> Arrays:
    """Reads pages sources [n] of each pool as [n, page]. Every backend lays out page after page."""
    return [kv_cache.reshape(pages, -1).at[sources].get(mode="clip") for kv_cache in kv_caches]


def write_pages(kv_caches: Arrays, targets: jax.Array, contents: Arrays) -> Arrays:
    return [
        kv_cache.reshape(-1, new.shape[1]).at[targets].set(new, mode="drop").reshape(kv_cache.shape)
        for kv_cache, new in zip(kv_caches, contents, strict=True)
    ]


@functools.partial(jax.jit, donate_argnums=0)
def share_pages(tables: jax.Array, entries: jax.Array) -> jax.Array:
    """Records entries [3, n] of (row, column, page) in the tables."""
    rows, columns, pages = entries
    return tables.at[rows, columns].set(pages, mode="drop")
