"""Reduces rows of logits to the few numbers that requests ask for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK = 128


class Report(NamedTuple):
    """Holds the arrays from which logprobs are built, on the device or copied to the host."""

    ids: Any  # [rows, 1 + named]: the sampled or prompt token, then the requested ids.
    logits: Any  # [rows, 1 + named]
    ranks: Any  # [rows, 1 + named]: how many tokens score at least as high.
    top_ids: Any  # [rows, top], best first.
    top_logits: Any  # [rows, top]
    peak: Any  # [rows]: the largest logit.
    log_total: Any  # [rows]: logprob = logit - peak - log_total.
    entropy: Any = None  # [rows], in nats, if any row asked for it.


def report(
    top: int, logits: jax.Array, actual: jax.Array, named: jax.Array, ranked: bool = True
) -> tuple[jax.Array, ...]:
    """Computes the first five fields of a `Report` from logits [rows, vocabulary].

    actual [rows] holds the sampled or prompt tokens, and named [rows, n] the requested token ids.
    Without `ranked`, those get a rank of 0, which saves a pass over the logits for each.
    """
    ids = jnp.concatenate([actual[:, None], named], axis=1)
    chosen = jnp.take_along_axis(logits, ids, axis=1, mode="clip")
    counted = chosen if ranked else chosen[:, :1]
    ranks = lax.map(lambda x: _row_sums(_at_least, logits, x), counted.T).T
    ranks = jnp.pad(ranks, ((0, 0), (0, ids.shape[1] - ranks.shape[1])))
    top_logits, top_ids = _best(logits, top)
    return ids, chosen, ranks, top_ids, top_logits


def normalisers(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes a `Report`'s `peak` and `log_total` from logits [rows, vocabulary]."""
    peak = logits.max(axis=1)
    return peak, jnp.log(_row_sums(lambda row, most: jnp.exp(row - most), logits, peak))


def entropies(logits: jax.Array, peak: jax.Array, log_total: jax.Array) -> jax.Array:
    """Computes a `Report`'s `entropy` from logits [rows, vocabulary] and their normalisers."""

    def terms(row: jax.Array, most: jax.Array) -> jax.Array:
        return jnp.where(row == -jnp.inf, 0, jnp.exp(row - most) * (most - row))

    return log_total + _row_sums(terms, logits, peak) * jnp.exp(-log_total)


def _at_least(row: jax.Array, least: jax.Array) -> jax.Array:
    return (row >= least).astype(jnp.int32)


def _row_sums(terms: Callable[..., jax.Array], logits: jax.Array, values: jax.Array) -> jax.Array:
    """Sums `terms` of each row of logits [rows, vocabulary] and its entry of values [rows].

    On a CPU, XLA stores all the terms before it adds them. Those of a few rows stay in the cache.
    """

    def total(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return terms(*pair).sum()

    sums: jax.Array = lax.platform_dependent(
        (logits, values), cpu=lambda xs: lax.map(total, xs, batch_size=8), default=jax.vmap(total)
    )
    return sums


def _best(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the same as `lax.top_k`, which may sort the whole vocabulary, but with less work.

    The top k logits lie in the k blocks with the highest maxima, so only those are searched.
    """
    rows, vocab = logits.shape
    if 2 * k * _BLOCK > vocab:
        return lax.top_k(logits, k)
    blocks = jnp.pad(logits, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf)
    _, best = lax.top_k(blocks.reshape(rows, -1, _BLOCK).max(axis=2), k)
    # The blocks are sorted so that a tie goes to the lowest id, as it does in greedy sampling.
    ids = (jnp.sort(best)[:, :, None] * _BLOCK + jnp.arange(_BLOCK)).reshape(rows, -1)
    candidates = jnp.take_along_axis(logits, ids, axis=1, mode="fill", fill_value=-jnp.inf)
    values, places = lax.top_k(candidates, k)
    return values, jnp.take_along_axis(ids, places, axis=1)


def size_for(count: int, vocab: int) -> int:
    """Rounds a number of logprobs up to one of a few sizes, so that few programs are compiled."""
    size = 1 if count <= 1 else 8
    while size < count:
        size *= 4
    return min(size, vocab)
