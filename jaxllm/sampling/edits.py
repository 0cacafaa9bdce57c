"""Edits of the logits. Each is a program of its own, run only in steps that need it."""

import jax
import jax.numpy as jnp

# A token's tally is IN_PROMPT if the prompt has it, plus IN_OUTPUT for each time the output does.
IN_PROMPT, IN_OUTPUT = 1, 2


def apply_masks(logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Keeps those of logits [rows, vocabulary] whose bit is set in masks [rows, words]."""
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


def penalise(
    logits: jax.Array, tallies: jax.Array, rows: jax.Array, penalties: jax.Array
) -> jax.Array:
    """Edits logits [n, vocabulary] by rows [n] of tallies [max_seqs, vocabulary].

    penalties [n, 3] holds those for repetition, frequency and presence.
    """
    tally = tallies.at[rows].get(mode="clip")
    repetition, frequency, presence = penalties.T[:, :, None]
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    counts = tally // IN_OUTPUT
    return jnp.where(tally > 0, scaled - frequency * counts - presence * (counts > 0), logits)
