"""Packs a sequence's sampling options into 32-bit words, so they reach the sampler as data."""

import enum
import hashlib
import struct
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.sampling_params import SamplingParams

WORDS = 7
MODE = 6  # The index of the word that holds the `Mode`.


class Mode(enum.IntEnum):
    """Selects a variant of the sampler. Each mode can also serve all the lower ones."""

    GREEDY = 0
    TEMPERATURE = 1  # Includes min-p, which costs nothing extra.
    TOP_P = 2
    TOP_K = 3


class SamplingMetadata(NamedTuple):
    """Holds a batch's sampling options on the device. `key` is [rows, 2], the others [rows]."""

    key: jax.Array
    temperature: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    top_k: jax.Array

    @classmethod
    def from_words(cls, words: jax.Array) -> "SamplingMetadata":
        """Reads words [rows, WORDS]. A row of zeros is greedy."""
        temperature, top_p, min_p = lax.bitcast_convert_type(words[:, 2:5], jnp.float32).T
        return cls(words[:, :2].astype(jnp.uint32), temperature, top_p, min_p, words[:, 5])


def to_words(params: SamplingParams, seed: int, index: int, vocab_size: int) -> tuple[int, ...]:
    """Packs a sequence's sampling options. Each pair of seed and `index` gets its own key."""
    key = hashlib.blake2b(b"%x/%x" % (seed, index), digest_size=8).digest()
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    if params.temperature == 0:
        mode = Mode.GREEDY
    else:
        mode = Mode.TOP_K if top_k else Mode.TOP_P if params.top_p < 1 else Mode.TEMPERATURE
    # The bounds keep both within float32, and change no distribution that it can express.
    temperature, top_p = min(params.temperature, 1e30), max(params.top_p, 1e-30)
    data = struct.pack("<8s3f2i", key, temperature, top_p, params.min_p, top_k, mode)
    return struct.unpack(f"<{WORDS}i", data)


def with_new_key(words: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the words with a new random key, to sample a position again.

    With the same noise, the tokens that lay near the refused one would win again.
    """
    key = hashlib.blake2b(struct.pack("<2i", *words[:2]), digest_size=8).digest()
    return *struct.unpack("<2i", key), *words[2:]


def modes_of(words: NDArray[np.int32]) -> list[Mode]:
    """Returns the distinct modes in words [rows, WORDS], in ascending order."""
    return list(map(Mode, np.flatnonzero(np.bincount(words[:, MODE])).tolist()))
