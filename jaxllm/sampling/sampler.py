"""Samples one token from each row of logits.

The vocabulary is cut into blocks. A block is sampled by its total probability, then a token within
it, both by the Gumbel-max trick. That is exact, and needs about 2 * sqrt(vocabulary) random numbers
instead of one for each token.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxllm.sampling.settings import Mode, SamplingMetadata
from jaxllm.sampling.threshold import threshold

NO_TOKEN = -2  # The result for a row whose largest logit is not finite.

# A kernel with the signature of `pallas_kernels.cutoff.mosaic.MosaicCutoff`, or None for plain XLA.
Cutoff = Callable[..., jax.Array] | None


def sample(
    logits: jax.Array,
    settings: SamplingMetadata,
    positions: jax.Array,
    mode: Mode,
    cutoff: Cutoff = None,
) -> tuple[jax.Array, jax.Array]:
    """Samples tokens [rows] from float32 logits [rows, vocabulary].

    Also returns the cut-off [rows] below which logits were dropped. The noise depends only on each
    row's key and its entry in positions [rows].
    """
    rows, vocab = logits.shape
    width = 2 ** math.ceil(math.log2(vocab) / 2)
    blocks = jnp.pad(logits, ((0, 0), (0, -vocab % width)), constant_values=-jnp.inf)
    blocks = blocks.reshape(rows, -1, width)
    # The CPU's maximum may overlook a NaN, but not an infinity.
    block_peaks = jnp.where(jnp.isnan(blocks), jnp.inf, blocks).max(axis=2)

    def block_of(choice: jax.Array) -> jax.Array:
        tokens = choice[:, None] * width + jnp.arange(width)
        return jnp.take_along_axis(logits, tokens, axis=1, mode="fill", fill_value=-jnp.inf)

    def token_at(block: jax.Array, offset: jax.Array) -> jax.Array:
        sound = jnp.isfinite(block_peaks.max(axis=1))
        return jnp.where(sound, block * width + offset, NO_TOKEN).astype(jnp.int32)

    if mode == Mode.GREEDY:
        block = block_peaks.argmax(axis=1)
        tokens = token_at(block, block_of(block).argmax(axis=1))
        return tokens, jnp.full(rows, -jnp.inf, jnp.float32)

    greedy = (settings.temperature == 0)[:, None]
    peak = block_peaks.max(axis=1, keepdims=True)
    sharpness = 1 / jnp.where(greedy, 1, settings.temperature[:, None])
    floor = _lowest_kept(logits, peak[:, 0], sharpness[:, 0], settings, mode, cutoff)[:, None]

    def log_weights(x: jax.Array) -> jax.Array:
        return jnp.where(x >= floor, (x - peak) * sharpness, -jnp.inf)

    masses = jnp.exp(log_weights(blocks.reshape(rows, -1))).reshape(blocks.shape).sum(axis=2)
    noise = _gumbel(settings.key, positions, width + masses.shape[1])
    block = jnp.where(greedy, block_peaks, jnp.log(masses) + noise[:, width:]).argmax(axis=1)
    chosen = block_of(block)
    token = jnp.where(greedy, chosen, log_weights(chosen) + noise[:, :width]).argmax(axis=1)
    return token_at(block, token), floor[:, 0]


def as_sampled(logits: jax.Array, settings: SamplingMetadata, floor: jax.Array) -> jax.Array:
    """Returns the logits [rows, vocabulary] after the temperature and cut-off of `sample`.

    A greedy row is not scaled.
    """
    temperature = jnp.where(settings.temperature == 0, 1, settings.temperature)
    return jnp.where(logits >= floor[:, None], logits / temperature[:, None], -jnp.inf)


def _lowest_kept(
    logits: jax.Array,
    peak: jax.Array,
    sharpness: jax.Array,
    settings: SamplingMetadata,
    mode: Mode,
    cutoff: Cutoff,
) -> jax.Array:
    """Returns the logit [rows] below which min-p, then top-k, then top-p drop tokens.

    Tokens that tie with it are kept. sharpness [rows] is the inverse of the temperature.
    """
    floor = peak + jnp.log(settings.min_p) / sharpness
    if cutoff and mode >= Mode.TOP_P:
        floor = cutoff(logits, floor, peak, sharpness, settings.top_k, settings.top_p)
        return jnp.minimum(floor, peak)
    if mode >= Mode.TOP_K:
        kth = threshold(logits, jnp.ones_like(logits), settings.top_k.astype(jnp.float32))
        floor = jnp.maximum(floor, jnp.where(settings.top_k > 0, kth, -jnp.inf))
    if mode >= Mode.TOP_P:
        weights = jnp.exp((logits - peak[:, None]) * sharpness[:, None])
        weights = jnp.where(logits >= floor[:, None], weights, 0)
        edge = threshold(logits, weights, settings.top_p * weights.sum(axis=1))
        floor = jnp.maximum(floor, jnp.where(settings.top_p < 1, edge, -jnp.inf))
    return jnp.minimum(floor, peak)


def _gumbel(keys: jax.Array, positions: jax.Array, count: int) -> jax.Array:
    """Returns Gumbel noise [rows, count] for keys [rows, 2] and positions [rows].

    The generator is named explicitly, so that the caller's JAX flags cannot change the noise.
    """

    def row(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (count,), jnp.float32, mode="low")

    return jax.vmap(row)(keys, positions)
