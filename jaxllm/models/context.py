"""Defines the contract between a layer and whoever runs it: the engine, or a training pass."""

import abc
import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class KVSpec:
    """Describes a layer's attention, and with it what the layer keeps in the KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).
    window: int | None = None  # A token attends to this many positions, its own included.


@dataclasses.dataclass
class ForwardContext(abc.ABC):
    """Gives one layer everything that belongs to the batch and not to the model.

    A layer receives it as `attend`, and calling it is calling `attention`. The engine's is paged,
    and the one under `jax.grad` is dense, so a family's code serves both.
    """

    positions: jax.Array  # [tokens]
    shared: Any  # What the input embedding made for all layers, such as rotary cosines and sines.

    @abc.abstractmethod
    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Attends q [tokens, heads, head_dim] to k and v [tokens, kv_heads, head_dim].

        The result is shaped like q. Each token sees only its own sequence.
        """

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return self.attention(q, k, v)

    def run_layer(self, layer: Any, x: jax.Array) -> jax.Array:
        """Returns the residual x [tokens, hidden] after a layer."""
        updated: jax.Array = layer(x, self.shared, self)
        return updated
