"""OLMoE: a pre-norm model with experts, which normalises Q and K as OLMo 2 does."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm.errors import unsupported
from jaxllm.models.base import Splits
from jaxllm.models.layers.experts import QWEN_EXPERTS
from jaxllm.models.llama import Llama, LlamaVariant
from jaxllm.models.olmo import WideNormsLayer


class OlmoeLayer(WideNormsLayer):
    """A layer with experts, which may clip Q, K and V."""

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        super().extend(config, layout, dtype)
        self.clip = config.clip_qkv
        inner, renormalise = config.intermediate_size, config.norm_topk_prob
        self.use_experts(QWEN_EXPERTS, config, inner, dtype, renormalise=renormalise)

    def splits(self) -> Splits:
        return super().splits()


class Olmoe(Llama):
    """The OLMoE family."""

    model_type = "olmoe"
    has_experts = True
    layer_class = OlmoeLayer

    def layout(self, config: Any) -> LlamaVariant:
        if window := getattr(config, "sliding_window", None):
            raise unsupported("sliding_window", window, "OLMoE attends to its whole context.")
        return LlamaVariant(qkv_bias=config.attention_bias, output_bias=config.attention_bias)
