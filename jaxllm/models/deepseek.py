"""DeepSeek-V2 and V3, and GLM-4.7-Flash, whose KV cache holds one short latent for each token."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.errors import unsupported
from jaxllm.models.base import ModelDims, Splits
from jaxllm.models.glm4_moe import DeepseekExpertsModel
from jaxllm.models.layers import Embedding, Linear, RMSNorm
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.layers.deepseek_experts import DeepseekExperts
from jaxllm.models.layers.latent import LatentExpansion
from jaxllm.models.llama import LlamaLayer, LlamaVariant, RotaryInputEmbedding
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.models.rope import apply_rotary, softmax_gain

_LATENT_EPS = 1e-6  # transformers gives the latents' norms this, whatever `rms_norm_eps` is.


class LatentLayer(LlamaLayer):
    """A layer whose heads all get their keys and values from one latent.

    The end of each key is rotated. It comes straight from the input, and is the same for all heads.
    """

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        del self.qkv
        hidden, heads, bias = self.dims.hidden, self.dims.heads, config.attention_bias
        rank, q_rank = config.kv_lora_rank, config.q_lora_rank
        plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latents = {"self_attn.q_a_proj": q_rank} if q_rank else {}
        latents["self_attn.kv_a_proj_with_mqa"] = rank + rotated
        self.latents = Linear(hidden, latents, dtype, bias=bias)
        self.q_a_norm = RMSNorm("self_attn.q_a_layernorm", q_rank, _LATENT_EPS) if q_rank else None
        self.kv_a_norm = RMSNorm("self_attn.kv_a_layernorm", rank, _LATENT_EPS)
        name = "self_attn.q_b_proj" if q_rank else "self_attn.q_proj"
        self.queries = Linear(q_rank or hidden, {name: heads * (plain + rotated)}, dtype)
        self.expansion = LatentExpansion("self_attn.kv_b_proj", heads, rank, plain, value, dtype)
        self.output = Linear(heads * value, {"self_attn.o_proj": hidden}, dtype, bias=bias)
        self.interleaved = bool(getattr(config, "rope_interleave", True))

    def attention(self, x: jax.Array, turns: jax.Array, attend: Any) -> jax.Array:
        expansion, both = self.expansion, self.latents(x, wide=True)
        q_rank = both.shape[1] - self.latents.widths[-1]
        q_latent, latent, k_end = jnp.split(both, [q_rank, q_rank + expansion.rank], axis=1)
        q = self.queries(self.q_a_norm(q_latent) if self.q_a_norm else x)
        q, q_end = jnp.split(q.reshape(len(x), self.dims.heads, -1), [expansion.key_dim], axis=2)
        rotate = functools.partial(apply_rotary, turns=turns, interleaved=self.interleaved)
        q = jnp.concatenate([q, rotate(q_end)], axis=2)
        latents = jnp.concatenate([self.kv_a_norm(latent), rotate(k_end[:, None])[:, 0]], axis=1)
        attended = attend.latent_attention(q, latents, expansion)
        return self.merge_heads(attended, self.output)

    def cache_spec(self, dims: ModelDims) -> KVSpec:
        sizes = dims.heads, dims.kv_heads, dims.head_dim, dims.attention_scale
        return KVSpec(*sizes, latent_dim=self.expansion.rank, result_dim=self.expansion.value_dim)

    def splits(self) -> Splits:
        """Divides the heads and the MLP. Every shard computes and caches the whole latent."""
        by_head = [(each, Split(OUTPUTS, each.widths)) for each in (self.queries, self.expansion)]
        by_head.append((self.output, Split(INPUTS, (self.dims.heads * self.expansion.value_dim,))))
        if self.experts:
            return [*by_head, *self.experts.splits()]
        widths = self.gate_up.widths
        mlp = (self.gate_up, Split(OUTPUTS, widths)), (self.down, Split(INPUTS, widths[:1]))
        return [*by_head, *mlp]


class DeepseekV3(DeepseekExpertsModel):
    """The DeepSeek-V3 family, which includes R1 and Kimi K2."""

    model_type = "deepseek_v3"
    layer_class = LatentLayer

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        key_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        self.dimensions = dataclasses.replace(
            self.dimensions,
            kv_heads=1,
            head_dim=config.kv_lora_rank + config.qk_rope_head_dim,
            attention_scale=key_dim**-0.5 * softmax_gain(config.rope_parameters),
        )

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant()

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        return super().build_stem(config, embedding, config.qk_rope_head_dim)


class DeepseekV2(DeepseekV3):
    """The DeepSeek-V2 family, whose router has a softmax."""

    model_type = "deepseek_v2"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        self.draft_layers = range(0)  # They came with V3.

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(mlp_bias=config.mlp_bias)

    def build_experts(self, config: Any, layer: int, dtype: DTypeLike) -> DeepseekExperts | None:
        is_dense = layer < config.first_k_dense_replace
        return None if is_dense else DeepseekExperts(config, dtype, softmax=True)


class Glm4MoeLite(DeepseekV3):
    """The GLM-4.7-Flash family, which lists its layers' kinds of MLP."""

    model_type = "glm4_moe_lite"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        kinds = config.mlp_layer_types
        if not {"dense", "sparse"} >= set(kinds) or len(kinds) < config.num_hidden_layers:
            raise unsupported("mlp_layer_types", kinds, "Each layer must be dense or sparse.")
        # transformers reads only the list, whose default has one dense layer.
        dense = getattr(config, "first_k_dense_replace", None)
        if dense is not None and any(
            (kind == "dense") != (n < dense) for n, kind in enumerate(kinds)
        ):
            raise unsupported("first_k_dense_replace", dense, "Make mlp_layer_types say the same.")
        super().__init__(config, dtype)

    def build_experts(self, config: Any, layer: int, dtype: DTypeLike) -> DeepseekExperts | None:
        return DeepseekExperts(config, dtype) if config.mlp_layer_types[layer] == "sparse" else None
