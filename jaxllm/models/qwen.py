"""Qwen2 and Qwen2.5, with biases on Q, K and V, and Qwen3, with norms on Q and K."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm.models.layers.experts import QWEN_EXPERTS
from jaxllm.models.llama import Llama, LlamaVariant


class Qwen2(Llama):
    """The Qwen2 and Qwen2.5 family, which adds biases to Llama's Q, K and V."""

    model_type = "qwen2"

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(qkv_bias=True, slides=True)


class Qwen3(Llama):
    """The Qwen3 family, which normalises each head of Q and K."""

    model_type = "qwen3"

    def layout(self, config: Any) -> LlamaVariant:
        bias = config.attention_bias
        return LlamaVariant(qkv_bias=bias, output_bias=bias, head_norms=True, slides=True)


class Qwen3Moe(Qwen3):
    """The Qwen3 family with experts, in all of its layers or in some."""

    model_type = "qwen3_moe"
    has_experts = True

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        inner, renormalise = config.moe_intermediate_size, config.norm_topk_prob
        for n, layer in enumerate(self.layers):
            is_sparse = n not in config.mlp_only_layers and not (n + 1) % config.decoder_sparse_step
            if is_sparse and config.num_experts:
                layer.use_experts(QWEN_EXPERTS, config, inner, dtype, renormalise=renormalise)
