"""Qwen2 and Qwen2.5, with biases on Q, K and V, and Qwen3, with norms on Q and K."""

from typing import Any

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
