"""GLM-4.5 to 4.7, which have plain attention with half of each head rotated, and experts."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm.models.layers import Embedding
from jaxllm.models.layers.deepseek_experts import DeepseekExperts
from jaxllm.models.llama import Llama, LlamaVariant, RotaryInputEmbedding
from jaxllm.models.rope import RotaryEmbedding


class DeepseekExpertsModel(Llama):
    """The base of families whose later layers have DeepSeek's experts.

    Their checkpoints hold layers for drafting after the last one, which the model does not use.
    """

    has_experts = True

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        super().__init__(config, dtype)
        depth, count = len(self.layers), getattr(config, "num_nextn_predict_layers", 1) or 0
        self.draft_layers = range(depth, depth + count)
        for n, layer in enumerate(self.layers):
            if experts := self.build_experts(config, n, dtype):
                del layer.gate_up, layer.down
                layer.experts = experts

    def build_experts(self, config: Any, layer: int, dtype: DTypeLike) -> DeepseekExperts | None:
        """Returns a layer's experts, or None if it keeps its MLP."""
        return DeepseekExperts(config, dtype) if layer >= config.first_k_dense_replace else None

    def is_needless(self, name: str) -> bool:
        drafting = tuple(f"layers.{n}." for n in self.draft_layers)
        return super().is_needless(name) or name.removeprefix("model.").startswith(drafting)


class Glm4Moe(DeepseekExpertsModel):
    """The GLM-4.5 family."""

    model_type = "glm4_moe"

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(qkv_bias=config.attention_bias, head_norms=config.use_qk_norm)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        settings = config.rope_parameters, config.max_position_embeddings, head_dim
        return RotaryInputEmbedding(embedding, RotaryEmbedding.read_partial(*settings))
