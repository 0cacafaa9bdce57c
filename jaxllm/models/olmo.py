"""OLMo 2 and OLMo 3, which normalise what each half of a layer puts out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.models.base import AttentionFn, Splits
from jaxllm.models.layers import Embedding, RMSNorm
from jaxllm.models.llama import (
    Llama,
    LlamaLayer,
    LlamaVariant,
    LocalGlobalInputEmbedding,
    RotaryInputEmbedding,
)
from jaxllm.models.parallel.splits import OUTPUTS, Split
from jaxllm.models.rope import RotaryEmbedding, apply_rotary


class WideNormsLayer(LlamaLayer):
    """A Llama layer whose norms of Q and K each span all the heads."""

    clip: float | None = None  # The largest size of a number in Q, K or V, before rotation.

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        dims = self.dims
        self.all_q_norm = layout.norm("self_attn.q_norm", dims.heads * dims.head_dim, config)
        self.all_k_norm = layout.norm("self_attn.k_norm", dims.kv_heads * dims.head_dim, config)

    def prepare_qkv(self, heads: jax.Array, turns: jax.Array) -> list[jax.Array]:
        q, k, v = self.split_heads(heads)

        def clipped(part: jax.Array) -> jax.Array:
            return part if self.clip is None else part.clip(-self.clip, self.clip)

        def prepared(part: jax.Array, norm: RMSNorm) -> jax.Array:
            normed = norm(part.reshape(len(part), -1).astype(jnp.float32)).reshape(part.shape)
            return apply_rotary(clipped(normed), turns).astype(v.dtype)

        return [prepared(q, self.all_q_norm), prepared(k, self.all_k_norm), clipped(v)]

    def splits(self) -> Splits:
        size = self.dims.head_dim
        return [
            *super().splits(),
            (self.all_q_norm, Split(OUTPUTS, (self.dims.heads * size,), size)),
            (self.all_k_norm, Split(OUTPUTS, (self.dims.kv_heads * size,), size)),
        ]


class OlmoLayer(WideNormsLayer):
    """A layer that normalises the results of its attention and its MLP, and not their inputs."""

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        super().extend(config, layout, dtype)
        self.attention_norm = layout.norm("post_attention_layernorm", self.dims.hidden, config)
        self.mlp_norm = layout.norm("post_feedforward_layernorm", self.dims.hidden, config)

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        attended = self.attention(x, shared[bool(self.window)], attend)
        x = self.add(x, self.attention_norm(attended))
        return self.add(x, self.mlp_norm(self.mlp(x)))

    def splits(self) -> Splits:
        return super().splits()


class Olmo2(Llama):
    """The OLMo 2 family."""

    model_type = "olmo2"
    layer_class = OlmoLayer

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(qkv_bias=config.attention_bias, output_bias=config.attention_bias)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        rope = super().build_stem(config, embedding, head_dim).rope
        return LocalGlobalInputEmbedding(embedding, rope, rope)


class Olmo3(Olmo2):
    """The OLMo 3 family, which adds sliding-window layers with rotary settings of their own."""

    model_type = "olmo3"

    def layout(self, config: Any) -> LlamaVariant:
        return dataclasses.replace(super().layout(config), slides=True)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        longest = config.max_position_embeddings
        full, local = (
            RotaryEmbedding.read(config.rope_parameters[kind], longest, head_dim)
            for kind in ("full_attention", "sliding_attention")
        )
        return LocalGlobalInputEmbedding(embedding, full, local)
