"""Finds the cut-off of top-k and top-p exactly, without sorting."""

import jax
import jax.numpy as jnp
from jax import lax

_SIGN = 0x80000000
BINS = 2**15  # The most bins in one row's histogram.


def threshold(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the largest t [rows] such that the weights of logits >= t reach target [rows].

    logits and weights are [rows, vocabulary]. This is a radix search over the bits of t, highest
    first. Where no t reaches the target, the result is minus infinity.
    """
    found: jax.Array = lax.platform_dependent(
        logits, weights, target, cpu=by_histogram, default=by_integer_histogram
    )
    return found


def by_histogram(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """Computes `threshold` on a CPU, with three histograms of floats.

    A GPU would add into the bins in an order that varies from run to run.
    """
    ranks = _rank_of_float(logits)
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


def by_integer_histogram(logits: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """Computes `threshold` in three passes that do not depend on the order in which a GPU adds.

    The first pass sums the weights for each value of the ranks' top 2 bits. The weights in the
    chosen range become integers that sum to about 2**31, and two histograms of them give 15 bits
    each.
    """
    ranks, rows = _rank_of_float(logits), jnp.arange(len(logits))
    sums = [jnp.where(ranks >> 30 == digit, weights, 0).sum(axis=1) for digit in range(4)]
    coarse = jnp.stack(sums, axis=1)
    total = coarse.sum(axis=1)
    digit, above = _highest_reaching(coarse, target)
    # A power of two keeps counts exact.
    scale = jnp.ldexp(jnp.float32(1), 31 - jnp.frexp(coarse[rows, digit])[1])
    prefix, wanted = digit << 30, jnp.ceil((target - above) * scale).astype(jnp.uint32)
    # All weights below this sum to less than what the target leaves, so they need no atomics.
    least = jnp.where(target > 0, (total - target) / (2 * logits.shape[1]), jnp.inf)
    for shift in 15, 0:
        units = jnp.round(weights * scale[:, None]).astype(jnp.uint32)
        # Ranks below the prefix wrap around, and fall outside the bins like those above it.
        digits = (ranks - prefix[:, None]) >> shift
        counted = (digits < BINS) & (weights > least[:, None])
        places = jnp.where(counted, rows[:, None] * BINS + digits.astype(jnp.int32), -1)
        bins = jnp.zeros(len(logits) * BINS, jnp.uint32)
        bins = bins.at[places].add(units, mode="drop", wrap_negative_indices=False)
        # Looking at groups of bins first spares a running sum over them all.
        bins = bins.reshape(len(logits), -1, 128)
        groups = bins.sum(axis=2)
        wanted = jnp.clip(wanted, 1, groups.sum(axis=1))  # Rounding may have left them short.
        group, above = _highest_reaching(groups, wanted)
        digit, within = _highest_reaching(bins[rows, group], wanted - above)
        prefix, wanted = prefix | ((group * 128 + digit) << shift), wanted - above - within
    return jnp.where(total >= target, _float_of_rank(prefix), -jnp.inf)


def _highest_reaching(bins: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Finds the highest of bins [rows, n] that, with the bins above it, reaches target [rows].

    Returns its index, and the sum of the bins above it.
    """
    masses = lax.cumsum(bins, axis=1, reverse=True)
    index = jnp.arange(bins.shape[1], dtype=jnp.uint32)
    digit = jnp.where((masses >= target[:, None]) & (bins > 0), index, 0).max(axis=1)
    return digit, jnp.where(index > digit[:, None], bins, 0).sum(axis=1)


def _rank_of_float(x: jax.Array) -> jax.Array:
    """Maps float32 onto uint32, keeping the order."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(bits >= jnp.uint32(_SIGN), ~bits, bits | jnp.uint32(_SIGN))


def _float_of_rank(rank: jax.Array) -> jax.Array:
    """Inverts `_rank_of_float`. Ranks below that of minus infinity give minus infinity."""
    rank = jnp.maximum(rank, 0x007FFFFF)
    sign = jnp.uint32(_SIGN)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
