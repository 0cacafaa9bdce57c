"""The outline that every decoder family fills in."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.models.layers import RMSNorm, Table

# Maps q [tokens, heads, head_dim], and k and v [tokens, kv_heads, head_dim], to the shape of q.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Dimensions:
    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # Of the widest activation.
    context: int
    attention_scale: float


class Stem(nnx.Module):
    embedding: Table

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        """Maps both [tokens] to the float32 residual [tokens, hidden], and what layers share."""
        raise NotImplementedError


class Layer(nnx.Module):
    def __call__(self, x: jax.Array, shared: Any, attend: Attend) -> jax.Array:
        """Updates the float32 residual x [tokens, hidden]."""
        raise NotImplementedError


class Decoder(nnx.Module):
    """A stem, layers, a norm and an output projection. Attention is the caller's.

    Weights within a layer are named without `layer_prefix`, so that all layers have the same
    structure and are traced once.
    """

    base_prefix: ClassVar[str]  # Checkpoints of the bare model lack it.
    layer_prefix: ClassVar[str]  # With a {} for the index.

    dimensions: Dimensions
    stem: Stem
    layers: nnx.List[Layer]
    norm: RMSNorm
    lm_head: Table | None  # None where it is tied to the embedding.

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        """Builds the model empty, from transformers' configuration."""
        raise NotImplementedError

    @property
    def head(self) -> Table:
        return self.stem.embedding if self.lm_head is None else self.lm_head
