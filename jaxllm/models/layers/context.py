"""Defines the contract between a layer and whoever runs it: the engine, or a training pass."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.attention import Projection
from pallas_kernels.delta_net import DeltaNetInputs, DeltaNetSpec


@dataclasses.dataclass(frozen=True)
class KVSpec:
    """Describes a layer's attention, and with it what the layer keeps in the KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).
    # A token attends to this many positions, its own included. An encoder's sees as far ahead.
    window: int | None = None
    sinks: bool = False  # Each head has a learnt logit that joins the softmax's denominator.
    kv_from: int | None = None  # The earlier layer whose keys and values it reads, having none.
    bias_reach: int = 0  # Scores have a learnt bias by distance, which is the same beyond this.
    # With latent attention, the one key begins with its value, of this size. Each head's sum of
    # those then becomes a result of `result_dim`.
    latent_dim: int | None = None
    result_dim: int | None = None


CacheSpec = KVSpec | DeltaNetSpec | None  # A layer that does not mix tokens keeps nothing.


class PerLayer(NamedTuple):
    """What an input embedding may share, so that each layer gets (common, its own entry)."""

    common: Any
    each: list[Any]


def share_of(shared: Any, layer: int) -> Any:
    return (shared.common, shared.each[layer]) if isinstance(shared, PerLayer) else shared


@dataclasses.dataclass
class ForwardContext(abc.ABC):
    """Gives one layer everything that belongs to the batch and not to the model.

    A layer receives it as `attend`, and calling it is calling `attention`. The engine's is paged,
    and the one under `jax.grad` is dense, so a family's code serves both.
    """

    positions: jax.Array  # [tokens]
    shared: Any  # What the input embedding made for all layers, such as rotary cosines and sines.

    @abc.abstractmethod
    def attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        sinks: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Attends q [tokens, heads, head_dim] to k and v [tokens, kv_heads, head_dim].

        The result is shaped like q. Each token sees only its own sequence. A layer whose spec has
        sinks gives them as float32 [heads]. One with a `bias_reach` gives its bias as float32
        [heads, 2 * reach + 1], by the key's position less the query's.
        """

    def fused_attention(
        self, projection: Projection, sinks: jax.Array | None = None
    ) -> jax.Array | None:
        """Normalises and rotates Q and K, and does `attention`, if a kernel fuses those."""
        return None

    def show(  # noqa: B027
        self, prepare: Callable[[], list[jax.Array]], sinks: jax.Array | None = None
    ) -> None:
        """Follows `fused_attention`. It calls for Q, K and V if someone reads the pattern."""

    def latent_attention(self, q: jax.Array, latents: jax.Array, expansion: Any) -> jax.Array:
        """Attends q to the keys and values that a `LatentExpansion` makes of latents [tokens, any].

        The result is [tokens, heads, result_dim].
        """
        return self.attention(q, *expansion.keys_and_values(latents))

    @abc.abstractmethod
    def shared_attention(self, q: jax.Array) -> jax.Array:
        """Attends q to the keys and values of the layer that the spec's `kv_from` names."""

    @abc.abstractmethod
    def delta_net(self, taps: jax.Array, inputs: DeltaNetInputs) -> jax.Array:
        """Runs each sequence's gated delta net. Returns float32 [tokens, value_heads, value_dim].

        `taps` are the weights of its convolution, as `DeltaNet.run` takes them.
        """

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None
    ) -> jax.Array:
        return self.attention(q, k, v, sinks)
