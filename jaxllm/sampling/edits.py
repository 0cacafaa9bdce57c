"""Edits of the logits. Each is a program of its own, run only in steps that need it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


class Edits(NamedTuple):
    """On the host, by index among a step's draws."""

    masks: dict[int, NDArray[np.uint8]]  # [bytes]: a bit for each token, the lowest first.
    biases: dict[int, tuple[NDArray[np.int32], NDArray[np.float32]]]  # Tokens and addends.


def apply_masks(logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Keeps those of logits [rows, vocabulary] whose bit is set in masks [rows, words]."""
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


def add_biases(logits: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    """Adds values [n] at places [2, n] of (row, token). Rows out of range are dropped."""
    return logits.at[places[0], places[1]].add(values, mode="drop")
