"""Applies adapters to a matrix that is multiplied head by head, as in latent attention."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.lora.base import GroupedProduct


@dataclasses.dataclass(frozen=True)
class HeadwiseUpdate:
    """Holds the slots of one such matrix [heads * outputs, in], and a step's work list."""

    product: GroupedProduct
    work: jax.Array
    a: jax.Array  # [slots, 1, rank, in]
    b: jax.Array  # [slots, heads * outputs, rank]

    def __call__(self, y: jax.Array, x: jax.Array, rows: slice, *, transposed: bool) -> jax.Array:
        """Adds to y [tokens, heads, n] the update of these rows of each head, for x [..., in].

        If `transposed`, x is [tokens, heads, n] and y is [tokens, heads, in]. Padding tiles are
        computed too, so that a card needs no loop.
        """
        (start, length, slot), size = self.product.tiles(self.work), self.product.tile(len(x))
        a, b = (each.at[slot].get(mode="clip") for each in (self.a[:, 0], self.b))
        b = b.reshape(len(slot), x.shape[1], -1, b.shape[2])[:, :, rows]
        tokens = start[:, None] + jnp.arange(size)
        tiled = x.at[tokens].get(mode="clip")
        if transposed:
            updates = _product("nthr,nri->nthi", _product("ntho,nhor->nthr", tiled, b), a)
        else:
            updates = _product("nthr,nhor->ntho", _product("nthi,nri->nthr", tiled, a), b)
        owners = jnp.where(jnp.arange(size) < length[:, None], tokens, len(x))
        return y.at[owners].add(updates.astype(y.dtype), mode="drop")


def _product(axes: str, x: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns a float32 product. The CPU has no batched one for 16-bit operands."""

    def in_type(dtype: DTypeLike) -> jax.Array:
        precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
        operands = x.astype(dtype), factor.astype(dtype)
        return jnp.einsum(axes, *operands, precision=precision, preferred_element_type=jnp.float32)

    y: jax.Array = lax.platform_dependent(
        cpu=lambda: in_type(jnp.float32), default=lambda: in_type(factor.dtype)
    )
    return y
