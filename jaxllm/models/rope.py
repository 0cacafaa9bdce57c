"""Rotary position embeddings, with Llama 3, linear, proportional, YaRN and LongRoPE scaling."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.models.layers.ops import current_ops

__all__ = ["RotaryEmbedding", "apply_rotary"]

Frequencies = NDArray[np.float64]


@dataclasses.dataclass(frozen=True)
class RotaryEmbedding:
    """Holds a model's scaled rotary frequencies, and computes cosines and sines from them."""

    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's dimensions.
    magnitude: float
    context: int  # The positions that the scaled model covers.

    @classmethod
    def read(
        cls, settings: Mapping[str, Any], context: int, head_dim: int, *, long: bool | None = None
    ) -> "RotaryEmbedding":
        """Builds the embedding from a config's `rope_parameters` and `max_position_embeddings`.

        A family that takes LongRoPE says with `long` which of its two sets of factors to use.
        """
        kind, magnitude = settings.get("rope_type", "default"), 1.0
        if (share := _share(settings)) != 1 and kind != "proportional":
            raise unsupported("partial_rotary_factor", share, "Only whole heads are rotated.")
        frequencies = float(settings["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
        trained = settings.get("original_max_position_embeddings") or context
        factor = settings.get("factor") or context / trained
        if kind == "linear":
            frequencies, context = frequencies / factor, int(context * factor)
        elif kind == "proportional":  # Pairs span the whole head, and the slowest stand still.
            frequencies[int(share * head_dim // 2) :] = 0
            frequencies /= settings.get("factor") or 1
        elif kind == "llama3":
            frequencies = _blend(frequencies, factor, _llama3_kept(frequencies, trained, settings))
        elif kind == "yarn":
            frequencies = _blend(frequencies, factor, _yarn_kept(head_dim, trained, settings))
            magnitude = _yarn_magnitude(factor, settings)
            context = max(context, int(trained * factor))
        elif kind == "longrope" and long is not None:
            frequencies = frequencies / settings["long_factor" if long else "short_factor"]
            usual = math.sqrt(1 + math.log(max(factor, 1), trained))
            magnitude = settings.get("attention_factor") or usual
        elif kind != "default":
            raise unsupported(
                "rope_type", kind, "It can be default, linear, llama3, proportional or yarn."
            )
        return cls(tuple(frequencies.tolist()), magnitude, context)

    @classmethod
    def read_partial(
        cls, settings: Mapping[str, Any], context: int, head_dim: int
    ) -> "RotaryEmbedding":
        """Does what `read` does, but rotates only a head's first `partial_rotary_factor`."""
        if not 0 < (width := int(head_dim * _share(settings))) <= head_dim:
            raise unsupported("partial_rotary_factor", _share(settings), "It must be in (0, 1].")
        return cls.read({**settings, "partial_rotary_factor": 1}, context, width)

    def turns(self, positions: jax.Array) -> jax.Array:
        """Maps positions [tokens] to their cosines and sines [2, tokens, head_dim / 2].

        With M-RoPE, each frequency has a position of its own: [tokens, head_dim / 2].
        """
        columns = positions.reshape(len(positions), -1).astype(jnp.float32)
        angles = columns * np.array(self.frequencies, np.float32)
        return current_ops().cos_sin(angles) * self.magnitude


def apply_rotary(x: jax.Array, turns: jax.Array, *, interleaved: bool = False) -> jax.Array:
    """Rotates x [tokens, heads, head_dim] by the cosines and sines in `turns`.

    Each dimension in the first half of the rotated width is paired with its match in the second
    half. Dimensions that `turns` does not reach stay as they are. If `interleaved`, each is paired
    with its neighbour instead, and `turns` must reach them all.
    """
    if not interleaved:
        return current_ops().rotate(x, turns)
    cos, sin = turns[:, :, None, :, None]
    pairs, sign = x.reshape(*x.shape[:2], -1, 2), np.array([-1, 1], np.float32)
    turned: jax.Array = pairs * cos + jnp.flip(pairs, 3) * (sin * sign)
    return turned.reshape(x.shape).astype(x.dtype)


def softmax_gain(settings: Mapping[str, Any]) -> float:
    """Returns what DeepSeek's `mscale_all_dim` multiplies the scores of attention by."""
    if settings.get("rope_type", "default") == "default" or not settings.get("mscale_all_dim"):
        return 1.0
    return _yarn_gain(settings["factor"], settings["mscale_all_dim"]) ** 2


def _share(settings: Mapping[str, Any]) -> float:
    return 1 if (share := settings.get("partial_rotary_factor")) is None else float(share)


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    """Scales frequencies: each stays where `kept` is 1, and slows by `factor` where it is 0."""
    kept = np.clip(kept, 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _llama3_kept(
    frequencies: Frequencies, trained: int, settings: Mapping[str, Any]
) -> Frequencies:
    """Returns how far Llama 3's scaling keeps each frequency, for `_blend`."""
    low, high = float(settings["low_freq_factor"]), float(settings["high_freq_factor"])
    return (frequencies * trained / (2 * math.pi) - low) / max(high - low, 1e-9)


def _yarn_kept(head_dim: int, trained: int, settings: Mapping[str, Any]) -> Frequencies:
    """Returns how far YaRN keeps each frequency, for `_blend`."""

    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(trained / (2 * math.pi * times), settings["rope_theta"])

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - (np.arange(head_dim // 2) - first) / (last - first or 1e-3)


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn_magnitude(factor: float, settings: Mapping[str, Any]) -> float:
    gain = functools.partial(_yarn_gain, factor)
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    return gain(1)
