"""Phi-3, Phi-3.5 and Phi-4: fused projections, partly rotated heads and LongRoPE."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.models.layers import Embedding
from jaxllm.models.llama import Llama, LlamaVariant, RotaryInputEmbedding
from jaxllm.models.rope import RotaryEmbedding


class LongRopeInputEmbedding(RotaryInputEmbedding):
    """Chooses between LongRoPE's short and long factors by the length of a token's sequence.

    A sequence that is longer than `short_context` has the long factors at every position.
    """

    def __init__(
        self,
        embedding: Embedding,
        short: RotaryEmbedding,
        long: RotaryEmbedding,
        short_context: int,
    ) -> None:
        super().__init__(embedding, short)
        self.long_rope, self.short_context = long, short_context

    def by_length(
        self, ids: jax.Array, positions: jax.Array, long: jax.Array
    ) -> tuple[jax.Array, Any]:
        x, turns = self(ids, positions)
        return x, jnp.where(long[:, None], self.long_rope.turns(positions), turns)


class Phi3(Llama):
    """The Phi-3 family, whose checkpoints store QKV as one matrix, and gate and up as another."""

    model_type = "phi3"

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(fused=True, slides=True)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        settings, longest = dict(config.rope_parameters), config.max_position_embeddings
        width = int(head_dim * settings.pop("partial_rotary_factor", 1))
        short, long = (
            RotaryEmbedding.read(settings, longest, width, long=each) for each in (False, True)
        )
        if short == long:
            return RotaryInputEmbedding(embedding, short)
        short_context = settings.get("original_max_position_embeddings") or longest
        return LongRopeInputEmbedding(embedding, short, long, short_context)
