"""Applies adapters to a matrix that is multiplied head by head, as in latent attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.lora.base import GroupedProduct


@dataclasses.dataclass(frozen=True)
class HeadwiseUpdate:
    """Holds the slots of one such matrix [heads * outputs, in], and a step's work list."""

    product: GroupedProduct
    work: jax.Array
    a: jax.Array  # [slots, 1, rank, in]
    b: jax.Array  # [slots, heads * outputs, rank]

    def __call__(
        self, y: jax.Array, x: jax.Array, rows: slice = slice(None), *, transposed: bool = False
    ) -> jax.Array:
        """Adds to y [tokens, heads, n] the update of these rows of each head, for x [..., in].

        If `transposed`, x is [tokens, heads, n] and y is [tokens, heads, in]. Padding tiles are
        computed too, so that a card needs no loop.
        """
        (start, length, slot), size = self.product.tiles(self.work), self.product.tile(len(x))
        a, b = (each.at[slot].get(mode="clip") for each in (self.a[:, 0], self.b))
        b = b.reshape(len(slot), x.shape[1], -1, b.shape[2])[:, :, rows]
        precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
        product = functools.partial(
            jnp.einsum, precision=precision, preferred_element_type=jnp.float32
        )
        tokens = start[:, None] + jnp.arange(size)
        tiled = x.at[tokens].get(mode="clip").astype(a.dtype)
        if transposed:
            low = product("ntho,nhor->nthr", tiled, b).astype(a.dtype)
            updates = product("nthr,nri->nthi", low, a)
        else:
            low = product("nthi,nri->nthr", tiled, a).astype(a.dtype)
            updates = product("nthr,nhor->ntho", low, b)
        owners = jnp.where(jnp.arange(size) < length[:, None], tokens, len(x))
        return y.at[owners].add(updates.astype(y.dtype), mode="drop")
