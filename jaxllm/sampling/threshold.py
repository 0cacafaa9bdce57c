"""Finds the cut-off of top-k and top-p exactly, without sorting."""

import jax
import jax.numpy as jnp
from jax import lax

_BITS_A_PASS = 4


def threshold(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """The largest t [rows] for which the weights of the logits >= t sum to target [rows].

    logits and weights are [rows, vocabulary]. A radix search over the bits of t: each pass
    weighs 15 candidates at once. Where no t reaches the target, the result is minus infinity.
    """
    digits = jnp.arange(1, 2**_BITS_A_PASS, dtype=jnp.uint32)[:, None]

    def refine(index: jax.Array, prefix: jax.Array) -> jax.Array:
        shift = (32 - _BITS_A_PASS * (index + 1)).astype(jnp.uint32)
        candidates = _float_of_rank(prefix | (digits << shift))
        masses = lax.reduce(
            tuple(jnp.where(logits >= t[:, None], weights, 0) for t in candidates),
            (jnp.float32(0),) * len(digits),
            lambda a, b: tuple(x + y for x, y in zip(a, b, strict=True)),
            dimensions=(1,),
        )
        return prefix | ((jnp.stack(masses) >= target).sum(axis=0, dtype=jnp.uint32) << shift)

    def search(unroll: bool) -> jax.Array:
        start = jnp.zeros(len(logits), jnp.uint32)
        rank: jax.Array = lax.fori_loop(0, 32 // _BITS_A_PASS, refine, start, unroll=unroll)
        return rank

    # A loop compiles sooner, but would keep a card's launches out of a CUDA graph.
    rank = lax.platform_dependent(cpu=lambda: search(False), default=lambda: search(True))
    return _float_of_rank(rank)


def _float_of_rank(rank: jax.Array) -> jax.Array:
    """Maps uint32 onto float32, keeping the order. Ranks below minus infinity's give that."""
    rank = jnp.maximum(rank, 0x007FFFFF)
    sign = jnp.uint32(0x80000000)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
