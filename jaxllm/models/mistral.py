"""Mistral, which is Llama with a sliding window, and Ministral 3."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.models.layers import Embedding
from jaxllm.models.llama import Llama, LlamaLayer, LlamaVariant, RotaryInputEmbedding
from jaxllm.models.rope import RotaryEmbedding


class Mistral(Llama):
    """The Mistral family, which has no biases and may have a sliding window."""

    model_type = "mistral"

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(slides=True)


class Ministral3InputEmbedding(RotaryInputEmbedding):
    """Gives the layers a factor [tokens] for the queries, beside the cosines and sines."""

    def __init__(self, embedding: Embedding, rope: RotaryEmbedding, settings: Any) -> None:
        super().__init__(embedding, rope)
        self.beta = settings["llama_4_scaling_beta"]
        self.trained = settings["original_max_position_embeddings"]

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        return x, (turns, 1 + self.beta * jnp.log1p(positions // self.trained))


class Ministral3Layer(LlamaLayer):
    splits = LlamaLayer.splits

    def prepare_qkv(self, heads: jax.Array, shared: Any) -> list[jax.Array]:
        turns, factors = shared
        q, k, v = super().prepare_qkv(heads, turns)
        return [(q * factors[:, None, None]).astype(q.dtype), k, v]


class Ministral3(Mistral):
    """The Ministral 3 family, which sharpens attention beyond the context it was trained on."""

    model_type = "ministral3"
    layer_class = Ministral3Layer

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        rope = super().build_stem(config, embedding, head_dim).rope
        return Ministral3InputEmbedding(embedding, rope, config.rope_parameters)
