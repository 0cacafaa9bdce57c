"""Gemma 2, Gemma 3's text models, and EmbeddingGemma."""

import dataclasses
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxllm.errors import unsupported
from jaxllm.models.base import AttentionFn
from jaxllm.models.layers import Embedding
from jaxllm.models.llama import (
    Llama,
    LlamaLayer,
    LlamaVariant,
    LocalGlobalInputEmbedding,
    RotaryInputEmbedding,
)
from jaxllm.models.rope import RotaryEmbedding


class GemmaInputEmbedding(LocalGlobalInputEmbedding):
    """Scales the embeddings by sqrt(hidden)."""

    def as_rows(self, embeds: jax.Array) -> jax.Array:
        """In transformers the scale is part of the embedding, so a caller's vectors have it."""
        rows: jax.Array = embeds * embeds.shape[1] ** -0.5
        return rows

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        return x * x.shape[1] ** 0.5, turns


class GemmaLayer(LlamaLayer):
    """A Llama layer that also normalises the outputs of its attention and its MLP."""

    splits = LlamaLayer.splits

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        self.post_attention_norm = layout.norm("post_attention_layernorm", self.dims.hidden, config)
        self.mlp_norm = layout.norm("pre_feedforward_layernorm", self.dims.hidden, config)
        self.post_mlp_norm = layout.norm("post_feedforward_layernorm", self.dims.hidden, config)

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        turns = shared[bool(self.window)]
        attended = self.attention(self.attention_norm(x), turns, attend)
        x = self.add(x, self.post_attention_norm(attended))
        return self.add(x, self.post_mlp_norm(self.mlp(self.mlp_norm(x))))


class Gemma2(Llama):
    """The Gemma 2 family, with sliding-window layers and soft caps on scores and logits."""

    model_type = "gemma2"
    layer_class = GemmaLayer

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.dimensions = dataclasses.replace(
            self.dimensions,
            attention_scale=config.query_pre_attn_scalar**-0.5,
            attention_cap=config.attn_logit_softcapping,
            logit_cap=config.final_logit_softcapping,
        )

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            slides=True,
            norm_offset=1.0,
            activation_field="hidden_activation",
        )

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        rope = super().build_stem(config, embedding, head_dim).rope
        return GemmaInputEmbedding(embedding, rope, rope)


class Gemma3(Gemma2):
    """The Gemma 3 text family, which normalises Q and K, and has RoPE settings by layer type."""

    model_type = "gemma3_text"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        if config.use_bidirectional_attention:  # This is EmbeddingGemma.
            self.causal = False
            self.drop_head()
            for layer in self.layers:
                # transformers has halved the window, and leaves a token's own position out of it.
                layer.window = layer.window and layer.window + 1

    def layout(self, config: Any) -> LlamaVariant:
        if cap := config.attn_logit_softcapping:  # vLLM applies it, and transformers does not.
            raise unsupported("attn_logit_softcapping", cap, "Gemma 3 is trained without it.")
        return dataclasses.replace(super().layout(config), head_norms=True)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        longest = config.max_position_embeddings  # It already includes the scaling.
        full, local = (
            dataclasses.replace(
                RotaryEmbedding.read(config.rope_parameters[kind], longest, head_dim),
                context=longest,
            )
            for kind in ("full_attention", "sliding_attention")
        )
        return GemmaInputEmbedding(embedding, full, local)
