"""Finds the cut-off of top-k and top-p exactly, without sorting."""

import jax
import jax.numpy as jnp
from jax import lax

_SIGN = 0x80000000


def threshold(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """The largest t [rows] for which the weights of the logits >= t sum to target [rows].

    logits and weights are [rows, vocabulary]. A radix search over the bits of t, highest first.
    Where no t reaches the target, the result is minus infinity.
    """
    found: jax.Array = lax.platform_dependent(
        logits, weights, target, cpu=by_histogram, default=by_comparison
    )
    return found


def by_histogram(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """Three passes. A card would add into the bins in an order that varies from run to run."""
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    ranks = jnp.where(bits >= jnp.uint32(_SIGN), ~bits, bits | jnp.uint32(_SIGN))
    rows, prefix = jnp.arange(len(logits)), jnp.zeros(len(logits), jnp.uint32)
    for shift, width in (20, 12), (10, 10), (0, 10):
        # Ranks below the prefix wrap around, and fall outside the bins like those above it.
        digits = jnp.minimum((ranks - prefix[:, None]) >> shift, 2**width).astype(jnp.int32)
        bins = jnp.zeros(len(logits) * (2**width + 1), jnp.float32)
        bins = bins.at[(rows[:, None] * (2**width + 1) + digits).reshape(-1)].add(
            weights.reshape(-1), mode="promise_in_bounds", wrap_negative_indices=False
        )
        masses = lax.cumsum(bins.reshape(len(logits), -1).at[:, -1].set(0), axis=1, reverse=True)
        digit = (masses[:, 1:-1] >= target[:, None]).sum(axis=1, dtype=jnp.uint32)
        prefix, target = prefix | (digit << shift), target - masses[rows, digit + 1]
    return _float_of_rank(prefix)


def by_comparison(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """Eight passes that each weigh 15 candidates. A loop would keep them out of a CUDA graph."""
    digits, prefix = (
        jnp.arange(1, 16, dtype=jnp.uint32)[:, None],
        jnp.zeros(len(logits), jnp.uint32),
    )
    for shift in range(28, -1, -4):
        candidates = _float_of_rank(prefix | (digits << shift))
        masses = lax.reduce(
            tuple(jnp.where(logits >= t[:, None], weights, 0) for t in candidates),
            (jnp.float32(0),) * len(digits),
            lambda a, b: tuple(x + y for x, y in zip(a, b, strict=True)),
            dimensions=(1,),
        )
        prefix |= (jnp.stack(masses) >= target).sum(axis=0, dtype=jnp.uint32) << shift
    return _float_of_rank(prefix)


def _float_of_rank(rank: jax.Array) -> jax.Array:
    """Maps uint32 onto float32, keeping the order. Ranks below minus infinity's give that."""
    rank = jnp.maximum(rank, 0x007FFFFF)
    sign = jnp.uint32(_SIGN)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
