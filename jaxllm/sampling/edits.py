"""Applies token masks and penalties to logits.

Each function is compiled separately, and runs only in the steps that need it.
"""

import jax
import jax.numpy as jnp

# A token's tally is IN_PROMPT if the prompt has it, plus IN_OUTPUT for each time the output does.
IN_PROMPT, IN_OUTPUT = 1, 2


def apply_masks(logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Sets logits [rows, vocabulary] to -inf where their bit in masks [rows, words] is 0."""
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


def penalise(
    logits: jax.Array,
    tallies: jax.Array,
    rows: jax.Array,
    penalties: jax.Array,
    drafted: jax.Array | None = None,
) -> jax.Array:
    """Applies the repetition, frequency and presence penalties to logits [n, vocabulary].

    rows [n] selects each sequence's token counts from tallies [max_seqs, vocabulary]. penalties [n,
    3] holds the three penalties, in that order. The tokens in drafted [n, any] count as output too,
    except for those that are -1.
    """
    tally = tallies.at[rows].get(mode="clip")
    if drafted is not None:
        own = jnp.arange(len(logits))[:, None]
        tally = tally.at[own, jnp.maximum(drafted, 0)].add(IN_OUTPUT * (drafted >= 0))
    repetition, frequency, presence = penalties.T[:, :, None]
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    counts = tally // IN_OUTPUT
    return jnp.where(tally > 0, scaled - frequency * counts - presence * (counts > 0), logits)
