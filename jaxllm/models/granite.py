"""Granite: Llama with four constant multipliers, and with or without experts."""

import dataclasses
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxllm.models.layers import Embedding
from jaxllm.models.layers.experts import ExpertNames
from jaxllm.models.llama import Llama, LlamaLayer, LlamaVariant, RotaryInputEmbedding
from jaxllm.models.rope import RotaryEmbedding

EXPERTS = ExpertNames(
    router="block_sparse_moe.router.layer.weight",
    gate_up=("block_sparse_moe.input_linear.weight",),
    down="block_sparse_moe.output_linear.weight",
    module="block_sparse_moe.experts",
    router_module="block_sparse_moe.router",
)


class GraniteInputEmbedding(RotaryInputEmbedding):
    """Scales the embeddings by `embedding_multiplier`."""

    def __init__(self, embedding: Embedding, rope: RotaryEmbedding, multiplier: float) -> None:
        super().__init__(embedding, rope)
        self.multiplier = multiplier

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        return x * self.multiplier, turns


class GraniteLayer(LlamaLayer):
    """A Llama layer that scales each update of the residual by `residual_multiplier`."""

    splits = LlamaLayer.splits

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        self.multiplier = config.residual_multiplier

    def add(self, x: jax.Array, update: jax.Array) -> jax.Array:
        return super().add(x, update * self.multiplier)


class Granite(Llama):
    """The dense Granite family."""

    model_type = "granite"
    layer_class = GraniteLayer

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.dimensions = dataclasses.replace(
            self.dimensions,
            attention_scale=float(config.attention_multiplier),
            logit_scale=1 / config.logits_scaling,
        )

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        rope = super().build_stem(config, embedding, head_dim).rope
        return GraniteInputEmbedding(embedding, rope, config.embedding_multiplier)


class GraniteMoe(Granite):
    """The Granite family with experts."""

    model_type = "granitemoe"
    has_experts = True

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        for layer in self.layers:
            layer.use_experts(EXPERTS, config, config.intermediate_size, dtype, renormalise=True)

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(qkv_bias=config.attention_bias, output_bias=config.attention_bias)
