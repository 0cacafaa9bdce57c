"""DFlash: a head that drafts a block of tokens in one pass.

The target's residuals become keys and values in each of its layers. A block is the last token and
some mask tokens, which attend to those and to each other.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.models.base import AttentionFn, ModelDims, Splits
from jaxllm.models.draft_head import HeadConfig, HeadInput, SeparateHead
from jaxllm.models.layers import Linear, RMSNorm
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.llama import LlamaLayer, RotaryInputEmbedding


class _Context(NamedTuple):
    """What the layers share when their input is the target's states, and not a block."""

    turns: jax.Array


class DFlashInput(HeadInput):
    """Embeds a block. For the context, the target's states take the embeddings' place."""

    def __init__(
        self, plain: RotaryInputEmbedding, own: HeadConfig, dtype: DTypeLike, width: int
    ) -> None:
        """`width` is that of the target's residuals."""
        super().__init__(plain.embedding, plain.rope)
        config = own.hf_config
        self.fc = Linear(len(own.target_layers) * width, {"model.fc": config.hidden_size}, dtype)
        self.norm = RMSNorm("model.hidden_norm", config.hidden_size, config.rms_norm_eps)
        self.scale = own.embedding_scale

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        return x * self.scale, turns

    def read(self, states: list[jax.Array]) -> jax.Array:
        return self.norm(self.fc(jnp.concatenate(states, axis=1), wide=True))

    def join(self, x: jax.Array, shared: Any, states: jax.Array) -> tuple[jax.Array, Any]:
        return states, _Context(shared)


class DFlashLayer(LlamaLayer):
    """Qwen3's layer for a block. Of the context it only stores the keys and values."""

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        if not isinstance(shared, _Context):
            return super().__call__(x, shared, attend)
        self.attention(x, shared.turns, attend)  # The compiler drops all that follows the write.
        # XLA would merge the layers' products of one input, by copying their matrices together.
        return lax.optimization_barrier(x)  # type: ignore[no-any-return]

    def splits(self) -> Splits:
        return super().splits()


class DFlash(SeparateHead):
    """The head of the method `dflash`."""

    layer_class = DFlashLayer

    def extend(self, own: HeadConfig, dtype: DTypeLike, target: ModelDims) -> None:
        self.stem = DFlashInput(self.stem, own, dtype, target.hidden)
        self.mask_token, self.predicts_next = own.mask_token_id, own.sample_from_anchor
        self._causal_layers = own.causal_layers

    def attends_causally(self, spec: KVSpec) -> bool:
        return self._causal_layers[spec.window is not None]
