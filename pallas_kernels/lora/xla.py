"""The grouped product in plain XLA."""

import dataclasses
import functools
import itertools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.lora.base import LENGTH, GroupedProduct

# Up to this rank, multiplying term by term makes one loop that reads b and updates y in place.
# That takes the CPU a third less time than a product, which copies both.
_UNROLLED_RANK = 32


@dataclasses.dataclass(frozen=True)
class XlaProduct(GroupedProduct):
    """Applies LoRA adapters in XLA: tile by tile on the CPU, and all tiles at once on a card."""

    on_gpu: bool = False
    tallest: int = dataclasses.field(default=128, kw_only=True)  # The most rows of a card's tile.

    def for_experts(self, experts: int, choices: int) -> Self:
        slots = self.slots * experts  # Each may have a tile that is mostly padding.
        return dataclasses.replace(self, slots=slots, tallest=64 if choices >= 32 * slots else 16)

    def tile(self, tokens: int) -> int:
        if self.on_gpu:
            return min(max(tokens // 8, 16), self.tallest, tokens)
        return min(tokens, 8) if tokens <= 64 else 16 if tokens <= 128 else 32

    def add(
        self,
        y: jax.Array,
        x: jax.Array,
        a: jax.Array,
        b: jax.Array,
        widths: tuple[int, ...],
        work: jax.Array,
    ) -> jax.Array:
        parts = list(itertools.pairwise(itertools.accumulate(widths, initial=0)))
        add = _all_at_once if self.on_gpu else _tile_by_tile
        return add(y, x, a, b, parts, work.reshape(3, -1), self.tile(len(x)))


def _tile_by_tile(
    y: jax.Array,
    x: jax.Array,
    a: jax.Array,
    b: jax.Array,
    parts: list[tuple[int, int]],
    tiles: jax.Array,
    size: int,
) -> jax.Array:
    """Adds the updates in a loop over the real tiles.

    It works on columns, with the weights as the left operands, as the CPU's linear layers do.
    """
    columns, rank = x.T, b.shape[2]

    def add_tile(index: jax.Array, sums: jax.Array) -> jax.Array:
        start, length, slot = tiles[:, index]
        first = jnp.minimum(start, len(x) - size)
        offsets = first - start + jnp.arange(size)
        inputs = lax.dynamic_slice_in_dim(columns, first, size, axis=1).astype(jnp.float32)
        low = a[slot].reshape(-1, len(columns)).astype(jnp.float32) @ inputs
        low = lax.optimization_barrier(jnp.where((offsets >= 0) & (offsets < length), low, 0))
        for part, (i, j) in enumerate(parts):
            block = lax.dynamic_slice(sums, (i, first), (j - i, size))
            if rank > _UNROLLED_RANK:
                block += b[slot, i:j].astype(jnp.float32) @ low[part * rank : (part + 1) * rank]
            for r in range(rank if rank <= _UNROLLED_RANK else 0):
                column = lax.dynamic_slice(b, (slot, i, r), (1, j - i, 1))[0]
                block += column.astype(jnp.float32) * low[part * rank + r]
            sums = lax.dynamic_update_slice(sums, block, (i, first))
        return sums

    sums = lax.fori_loop(0, (tiles[LENGTH] > 0).sum(), add_tile, y.T.astype(jnp.float32))
    return jnp.transpose(sums).astype(y.dtype)


def _all_at_once(
    y: jax.Array,
    x: jax.Array,
    a: jax.Array,
    b: jax.Array,
    parts: list[tuple[int, int]],
    tiles: jax.Array,
    size: int,
) -> jax.Array:
    """Adds the updates of all tiles in batched products.

    Padding tiles are computed too, because a card would go back to the host for each turn of a
    loop.
    """
    start, length, slot = tiles
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    tokens = start[:, None] + jnp.arange(size)
    low = product("nti,npri->pntr", x.at[tokens].get(mode="clip").astype(a.dtype), a[slot])
    updates = jnp.concatenate(
        [
            product("ntr,nor->nto", low[part].astype(b.dtype), b[slot, i:j])
            for part, (i, j) in enumerate(parts)
        ],
        axis=2,
    )
    owners = jnp.where(jnp.arange(size) < length[:, None], tokens, len(x)).reshape(-1)
    places = jnp.full(len(x), tokens.size).at[owners].set(jnp.arange(tokens.size), mode="drop")
    update = updates.reshape(tokens.size, -1).at[places].get(mode="fill", fill_value=0)
    return jnp.add(y, update).astype(y.dtype)
