"""The multi-token prediction heads of Qwen, DeepSeek and GLM, each as a model of one layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import Model, TransformerLayer
from jaxllm.models.draft_head import DraftHead, HeadInput
from jaxllm.models.glm4_moe import DeepseekExpertsModel
from jaxllm.models.layers import Embedding, Linear, RMSNorm
from jaxllm.models.llama import RotaryInputEmbedding
from jaxllm.models.names import usual_name
from jaxllm.models.qwen3_5 import GatedAttention, HybridLayer, Qwen3_5
from jaxllm.models.rope import RotaryEmbedding


class JoinedInputEmbedding(HeadInput):
    """Mixes each token's embedding with the hidden state that the token was sampled from."""

    def __init__(
        self, embedding: Embedding, rope: RotaryEmbedding, norms: list[RMSNorm], fc: Linear
    ) -> None:
        super().__init__(embedding, rope)
        (self.embedding_norm, self.hidden_norm), self.fc = norms, fc

    def read(self, states: list[jax.Array]) -> jax.Array:
        return states[0]

    def join(self, x: jax.Array, shared: Any, states: jax.Array) -> tuple[jax.Array, Any]:
        both = jnp.concatenate([self.embedding_norm(x), self.hidden_norm(states)], axis=1)
        return self.fc(both, wide=True), shared


class MultiTokenPredictor(DraftHead):
    """Predicts the token after the next. Its embedding and output projection are its target's."""

    base_prefix = "model."
    reads_final_states = feeds_normed = True
    borrows = True, True
    # The tensors of the norms of the embedding, the state and the result, and of the projection.
    names: tuple[str, ...]
    norm_offset = 0.0

    def __init__(
        self, config: Any, dtype: DTypeLike, target: Model, layer: TransformerLayer
    ) -> None:
        self.dimensions = dims = target.dimensions
        self.target_layers = (len(target.layers),)
        assert isinstance(target.stem, RotaryInputEmbedding)
        embedding = Embedding("model.embed_tokens", dims.vocab, dims.hidden, dtype)
        *norms, self.norm = (
            RMSNorm(name, dims.hidden, config.rms_norm_eps, offset=self.norm_offset)
            for name in self.names[:3]
        )
        fc = Linear(2 * dims.hidden, {self.names[3]: dims.hidden}, dtype)
        self.stem = JoinedInputEmbedding(embedding, target.stem.rope, norms, fc)
        self.layers = nnx.List([layer])
        self.lm_head = Embedding("lm_head", dims.vocab, dims.hidden, dtype)

    @classmethod
    def of(cls, target: Model, config: Any, dtype: DTypeLike) -> "MultiTokenPredictor":
        """Builds the empty head of a model, or raises if its family has none."""
        if isinstance(target, Qwen3_5):
            return _QwenPredictor(config, dtype, target)
        if isinstance(target, DeepseekExpertsModel) and target.draft_layers:
            return _DeepseekPredictor(config, dtype, target)
        owners = "Qwen3.5, Qwen3-Next, DeepSeek-V3 and GLM"
        raise unsupported("method", "mtp", f"Only {owners} have that. Use 'ngram'.")


class _QwenPredictor(MultiTokenPredictor):
    layer_prefix = "mtp.layers.{}."
    names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"
    norm_offset = 1.0

    def __init__(self, config: Any, dtype: DTypeLike, target: Qwen3_5) -> None:
        attention = GatedAttention(config, target.dimensions, dtype)
        layer = HybridLayer(config, attention, target.build_mlp(config, 0, dtype))
        super().__init__(config, dtype, target, layer)

    def is_needless(self, name: str) -> bool:
        # A checkpoint with several layers in its head is drafted from by the first.
        return not usual_name(name).startswith("mtp.layers.0.")


class _DeepseekPredictor(MultiTokenPredictor):
    """Its checkpoint has it as one more layer, which is like the last."""

    def __init__(self, config: Any, dtype: DTypeLike, target: DeepseekExpertsModel) -> None:
        self.layer_prefix = prefix = target.layer_prefix.format(len(target.layers))  # type: ignore[misc]
        self.names = tuple(prefix + n for n in ("enorm", "hnorm", "shared_head.norm", "eh_proj"))
        super().__init__(config, dtype, target, jax.tree.map(lambda leaf: leaf, target.layers[-1]))

    def is_needless(self, name: str) -> bool:
        own = name.removeprefix(self.layer_prefix)  # It has copies of its target's tables.
        return (
            own == name
            or own.startswith(("embed_tokens.", "shared_head.head."))
            or super().is_needless(name)
        )
