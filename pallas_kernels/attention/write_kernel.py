"""The Mosaic GPU kernel that normalises and rotates heads, and writes the KV cache.

A program takes 32 heads of neighbouring tokens: either queries, or keys with their values. Four
threads share a head. They hold it in pieces, so that a thread has both numbers of a rotated pair.
"""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.attention import float8
from pallas_kernels.attention.base import AttentionSpec, HeadNorms, Projection, Written, marked
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.rows import Rows, kernel

_HEADS = 32
_WIDEST = 256  # The registers hold no wider key beside its value.


def write_projection(
    spec: AttentionSpec,
    target: Target,
    kv_cache: jax.Array,
    projection: Projection,
    slots: jax.Array,
) -> Written | None:
    """Implements `PagedAttention.write_projection` for the default layout of the KV cache."""
    heads, turns, norms, scales = projection
    tokens, dim, pairs = len(heads), spec.head_dim, turns.shape[-1]
    if heads.dtype != spec.dtype or turns.dtype != jnp.float32 or pairs % 8 or dim > _WIDEST:
        return None
    run = math.gcd(8, pairs // 4, dim // 4)  # The numbers that a thread reads at once.
    tiling = plgpu.Tiling(((_HEADS, 4 * run), (8, 4 * run), (run,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    rows, cache = Rows(_HEADS, layout, target), jax.new_ref(kv_cache.reshape(-1, dim))
    for_queries, for_keys = (pl.cdiv(tokens * n, _HEADS) for n in (spec.heads, spec.kv_heads))

    def body(program: jax.Array, *refs: Ref) -> None:
        heads, turns, weights, scales, slots, q, zeros = refs
        its_norms = norms and norms._replace(q_weight=weights[0], k_weight=weights[1])
        source = _Source(spec, rows, heads, turns, its_norms, scales)
        lax.cond(
            program < for_queries,
            lambda: _write_queries(source, program, q, zeros),
            lambda: _write_keys_and_values(source, program - for_queries, slots, cache),
        )

    q, zeros = kernel(
        target,
        body,
        programs=for_queries + for_keys,
        out_type=(
            jax.ShapeDtypeStruct((tokens * spec.heads, dim), spec.dtype),
            jax.ShapeDtypeStruct((tokens * spec.heads,), jnp.int32),
        ),
        kernel_name="write_for_attention",
    )(heads.reshape(-1, dim), turns, [*norms[:2]] if norms else [], scales, slots)
    q = q.reshape(tokens, spec.kv_heads, spec.group, dim)
    return Written(q, jax.freeze(cache).reshape(kv_cache.shape), zeros)


@dataclasses.dataclass(frozen=True)
class _Source:
    """Reads a `Projection`. The arguments `token` and `head` have a number for each row."""

    spec: AttentionSpec
    rows: Rows
    heads: Ref  # [tokens * (heads + 2 * kv_heads), head_dim]
    turns: Ref  # [2, tokens, pairs]
    norms: HeadNorms | None
    scales: Ref | None

    @property
    def pieces(self) -> list[slice]:
        """Cuts a head into the two halves that are rotated, and any rest."""
        pairs = self.turns.shape[2]
        edges = sorted({0, pairs, 2 * pairs, self.spec.head_dim})
        return list(itertools.starmap(slice, itertools.pairwise(edges)))

    def places(self, program: jax.Array, heads: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each row's token, its head among `heads`, and whether there is such a token."""
        token, head = div_rem(program * _HEADS + self.rows.iota(), heads)
        tokens = self.turns.shape[1]
        return jnp.minimum(token, tokens - 1), head, token < tokens

    def read(self, token: jax.Array, head: jax.Array) -> list[jax.Array]:
        """Returns the pieces of some heads, as float32."""
        row = token * (self.spec.heads + 2 * self.spec.kv_heads) + head
        pieces = (self.rows.gather(self.heads.at[:, each], row) for each in self.pieces)
        return [each.astype(jnp.float32) for each in pieces]

    def rotated(self, token: jax.Array, head: jax.Array, weight: Ref | None) -> list[jax.Array]:
        """Reads heads, normalises and rotates them, and rounds them as the model's dtype does."""
        rows, pieces = self.rows, self.read(token, head)
        if self.norms and weight is not None:
            squares = functools.reduce(jnp.add, ((x * x).sum(axis=1) for x in pieces))
            scale = lax.rsqrt(squares * (1 / self.spec.head_dim) + self.norms.eps)
            for n, (x, columns) in enumerate(zip(pieces, self.pieces, strict=True)):
                gain = mosaic.load(weight.at[columns], rows.layout.reduce(0)) + self.norms.offset
                unit = x * rows.spread(scale, x.shape[1])
                pieces[n] = unit * mosaic.spread(gain, x.shape, 1, rows.layout)
        cos, sin = (rows.gather(self.turns.at[n], token) for n in range(2))
        first, second, *rest = pieces
        pieces = [first * cos - second * sin, second * cos + first * sin, *rest]
        return [x.astype(self.spec.dtype).astype(jnp.float32) for x in pieces]


def _write_queries(source: _Source, program: jax.Array, q: Ref, zeros: Ref) -> None:
    spec, rows = source.spec, source.rows
    token, head, exists = source.places(program, spec.heads)
    own = jnp.where(exists, token * spec.heads + head, -1)
    pieces = source.rotated(token, head, source.norms.q_weight if source.norms else None)
    for x, columns in zip(pieces, source.pieces, strict=True):
        if source.scales is not None:
            x = float8.within(spec.dtype, x * source.scales[0], x)
        rows.scatter(q.at[:, columns], own, x.astype(spec.dtype))
    rows.scatter(zeros, own, jnp.zeros_like(own))


def _write_keys_and_values(source: _Source, program: jax.Array, slots: Ref, cache: Ref) -> None:
    """Writes to cache [pages * 2 * kv_heads * page_size, head_dim]."""
    spec, rows = source.spec, source.rows
    token, head, exists = source.places(program, spec.kv_heads)
    slot, plane = rows.gather(slots, token), spec.kv_heads * spec.page_size
    page, offset = div_rem(slot, spec.page_size)
    is_kept = exists & (slot >= 0) & (page < len(cache) // (2 * plane))
    own = page * 2 * plane + head * spec.page_size + offset
    keys = source.rotated(token, spec.heads + head, source.norms.k_weight if source.norms else None)
    values = source.read(token, spec.heads + spec.kv_heads + head)
    for *kv, columns in zip(keys, values, source.pieces, strict=True):
        if source.scales is not None:
            kv = [float8.within(jnp.float32, x / source.scales[n], x) for n, x in enumerate(kv)]
        for n, x in enumerate(marked(*kv)):
            index = jnp.where(is_kept, own + n * plane, -1)
            rows.scatter(cache.at[:, columns], index, spec.stored(x))
