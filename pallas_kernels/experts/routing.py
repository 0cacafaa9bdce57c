"""Picks each token's experts, and sorts the tokens' copies by expert, in arrays of fixed shapes.

A token has a row for each expert that it chose. An expert's rows lie together, and are padded to
whole tiles, so that one tile needs the matrix of one expert. No token is ever dropped.
"""

import dataclasses

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routes:
    """Says where each token's rows lie, and how their results are weighted."""

    tile: int = dataclasses.field(metadata={"static": True})
    ends: jax.Array  # int32 [experts]: the row at which each expert's tiles end.
    sources: jax.Array  # int32 [rows]: each row's token. Padding rows have token 0.
    places: jax.Array  # int32 [tokens, top_k]: each token's rows.
    weights: jax.Array  # float32 [tokens, top_k]
    choices: jax.Array  # int32 [tokens, top_k]: each token's experts.

    def tile_experts(self) -> jax.Array:
        """Returns each tile's expert [rows / tile]. Unused tiles have the number of experts."""
        starts = jnp.arange(0, len(self.sources), self.tile)
        return (self.ends <= starts[:, None]).sum(axis=1, dtype=jnp.int32)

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


def route(
    logits: jax.Array, top_k: int, tile: int, *, renormalise: bool, count: jax.Array | None = None
) -> Routes:
    """Sends each token to the `top_k` experts with the highest of its logits [tokens, experts].

    Their weights are the softmax over all experts, or with `renormalise` over the chosen ones. If
    count [1] is given, only so many tokens are real, and the others get no rows.
    """
    tokens, experts = logits.shape
    # Comparing all pairs ranks the experts in one pass, where a sort would take several.
    keys, index = jnp.where(jnp.isnan(logits), jnp.inf, logits), jnp.arange(experts)
    own, other = keys[:, :, None], keys[:, None, :]
    ranks = jnp.where(index < index[:, None], other >= own, other > own).sum(axis=2)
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
    return Routes(tile, ends, sources, places, by_rank(shares), by_rank(index[None]))
