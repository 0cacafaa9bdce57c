"""Applies adapters to the grouped product of a mixture of experts.

A step's tokens are ordered by slot, and an expert's rows by token. So the rows that have one
expert and one slot lie together, and the usual product for adapters serves them, with a slot of its
own for each such pair. Only the device knows the routes, so it makes that product's work list.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.experts import Routes
from pallas_kernels.lora.base import GroupedProduct


@dataclasses.dataclass(frozen=True)
class ExpertUpdate:
    """Holds the slots of one matrix of all a layer's experts, and a step's work list."""

    product: GroupedProduct
    work: jax.Array
    a: jax.Array  # [slots * experts, 1, rank, in]
    b: jax.Array  # [slots * experts, out, rank]

    def __call__(self, y: jax.Array, x: jax.Array, routes: Routes) -> jax.Array:
        """Adds to y [rows, out] the update of each row of x [rows, in] that has an adapter."""
        start, length, slot = self.product.tiles(self.work)
        offsets = jnp.arange(len(routes.choices))[:, None] - start
        slots = jnp.where((offsets >= 0) & (offsets < length), slot, -1).max(axis=1, keepdims=True)
        pairs = jnp.where(slots >= 0, slots * routes.experts + routes.choices, -1)
        of_rows = jnp.full(len(x), -1, jnp.int32).at[routes.places].set(pairs, mode="drop")
        product = self.product.for_experts(routes.experts, pairs.size)
        work = product.find_work(of_rows, pairs.size)
        return product.add(y, x, self.a, self.b, (y.shape[1],), work)
