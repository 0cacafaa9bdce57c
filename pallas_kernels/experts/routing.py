"""Picks each token's experts, and sorts the tokens' copies by expert, in arrays of fixed shapes.

A token has a row for each expert that it chose. An expert's rows lie together, and are padded to
whole tiles, so that one tile needs the matrix of one expert. No token is ever dropped.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routes:
    """Says where each token's rows lie, and how their results are weighted."""

    tile: int = dataclasses.field(metadata={"static": True})
    experts: int = dataclasses.field(metadata={"static": True})
    tile_experts: jax.Array  # int32 [rows / tile]. An unused tile has the number of experts.
    places: jax.Array  # int32 [tokens, top_k]: each token's rows.
    weights: jax.Array  # float32 [tokens, top_k]
    choices: jax.Array  # int32 [tokens, top_k]: each token's experts.
    # int32 [experts]: the row at which each expert's tiles end. A card's kernel leaves it out.
    ends: jax.Array | None = None

    def combine(self, y: jax.Array) -> jax.Array:
        """Sums each token's rows of y [rows, width] by their weights: float32 [tokens, width]."""
        terms = (
            y.at[places].get(mode="clip") * weights[:, None]
            for places, weights in zip(self.places.T, self.weights.T, strict=True)
        )
        total: jax.Array = sum(terms, next(terms))
        return total


def padded_rows(choices: int, experts: int, tile: int) -> int:
    """Returns the most rows that so many choices of an expert can fill, in whole tiles."""
    groups = min(experts, choices)
    return tile * (groups + (choices - groups) // tile)


def ranked(values: jax.Array) -> jax.Array:
    """Ranks values [..., n] along their last axis, from 0 for the highest. The first wins a tie."""
    # Comparing all pairs takes one pass, where a sort would take several.
    keys, index = jnp.where(jnp.isnan(values), jnp.inf, values), jnp.arange(values.shape[-1])
    own, other = keys[..., None], keys[..., None, :]
    return jnp.where(index < index[:, None], other >= own, other > own).sum(axis=-1)


def route(
    x: jax.Array,
    logits: jax.Array,
    top_k: int,
    tile: int,
    *,
    renormalise: bool,
    count: jax.Array | None = None,
) -> tuple[jax.Array, Routes]:
    """Sends each token to the `top_k` experts with the highest of its logits [tokens, experts].

    Returns the copies [rows, width] of x [tokens, width], and their routes. Rows that no token has
    may hold anything. The weights are the softmax over all experts, or with `renormalise` over the
    chosen ones. If count [1] is given, only so many tokens are real, and the others get no rows.
    """
    tokens, experts = logits.shape
    ranks, index = ranked(logits), jnp.arange(experts)
    shares = jax.nn.softmax(jnp.where(ranks < top_k, logits, -jnp.inf) if renormalise else logits)
    real = jnp.arange(tokens)[:, None] < (tokens if count is None else count)
    seen = ((ranks < top_k) & real).cumsum(axis=0, dtype=jnp.int32)
    sizes = -(-seen[-1] // tile) * tile
    ends, rows = sizes.cumsum(), padded_rows(tokens * top_k, experts, tile)

    def by_rank(values: jax.Array) -> jax.Array:
        """Maps values [tokens, experts] to those of each token's choices [tokens, top_k]."""
        return jnp.where(ranks[:, None] == jnp.arange(top_k)[:, None], values[:, None], 0).sum(2)

    places = jnp.where(real, by_rank(ends - sizes + seen - 1), rows)
    sources = jnp.zeros(rows, jnp.int32).at[places].set(jnp.arange(tokens)[:, None], mode="drop")
    tile_experts = (ends <= jnp.arange(0, rows, tile)[:, None]).sum(axis=1, dtype=jnp.int32)
    # Without the barrier, XLA computes each column that `combine` takes in a launch of its own.
    weights = lax.optimization_barrier(by_rank(shares))
    routes = Routes(tile, experts, tile_experts, places, weights, by_rank(index[None]), ends)
    return x.at[sources].get(mode="clip"), routes
