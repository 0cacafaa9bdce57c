"""The multi-token prediction head of Qwen3.5 and Qwen3-Next, as a model of one layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import Model
from jaxllm.models.draft_head import DraftHead, HeadInput
from jaxllm.models.layers import Embedding, Linear, RMSNorm
from jaxllm.models.llama import RotaryInputEmbedding
from jaxllm.models.names import usual_name
from jaxllm.models.qwen3_5 import GatedAttention, HybridLayer, Qwen3_5
from jaxllm.models.rope import RotaryEmbedding


def _norm(name: str, config: Any) -> RMSNorm:
    return RMSNorm(f"mtp.{name}", config.hidden_size, config.rms_norm_eps, offset=1.0)


class JoinedInputEmbedding(HeadInput):
    """Mixes each token's embedding with the hidden state that the token was sampled from."""

    def __init__(
        self, embedding: Embedding, rope: RotaryEmbedding, config: Any, dtype: DTypeLike
    ) -> None:
        super().__init__(embedding, rope)
        self.embedding_norm = _norm("pre_fc_norm_embedding", config)
        self.hidden_norm = _norm("pre_fc_norm_hidden", config)
        self.fc = Linear(2 * config.hidden_size, {"mtp.fc": config.hidden_size}, dtype)

    def read(self, states: list[jax.Array]) -> jax.Array:
        return states[0]

    def join(self, x: jax.Array, shared: Any, states: jax.Array) -> tuple[jax.Array, Any]:
        both = jnp.concatenate([self.embedding_norm(x), self.hidden_norm(states)], axis=1)
        return self.fc(both, wide=True), shared


class MultiTokenPredictor(DraftHead):
    """Predicts the token after the next. Its embedding and output projection are its target's."""

    base_prefix = "model."
    layer_prefix = "mtp.layers.{}."
    reads_final_states = feeds_normed = True
    borrows = True, True

    def __init__(self, config: Any, dtype: DTypeLike, *, target: Qwen3_5) -> None:
        self.dimensions = dims = target.dimensions
        self.target_layers = (len(target.layers),)
        assert isinstance(target.stem, RotaryInputEmbedding)
        embedding = Embedding("model.embed_tokens", dims.vocab, dims.hidden, dtype)
        self.stem = JoinedInputEmbedding(embedding, target.stem.rope, config, dtype)
        attention, mlp = GatedAttention(config, dims, dtype), target.build_mlp(config, 0, dtype)
        self.layers = nnx.List([HybridLayer(config, attention, mlp)])
        self.norm = _norm("norm", config)
        self.lm_head = Embedding("lm_head", dims.vocab, dims.hidden, dtype)

    @classmethod
    def of(cls, target: Model, config: Any, dtype: DTypeLike) -> "MultiTokenPredictor":
        """Builds the empty head of a model, or raises if its family has none."""
        if not isinstance(target, Qwen3_5):
            raise unsupported(
                "method", "mtp", "Only Qwen3.5 and Qwen3-Next have that. Use 'ngram'."
            )
        return cls(config, dtype, target=target)

    def is_needless(self, name: str) -> bool:
        # A checkpoint with several layers in its head is drafted from by the first.
        return not usual_name(name).startswith("mtp.layers.0.")
