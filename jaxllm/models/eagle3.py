"""EAGLE-3: a head that drafts a chain from the residuals of three of its target's layers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.models.base import AttentionFn, ModelDims, Splits
from jaxllm.models.draft_head import HeadConfig, HeadInput, SeparateHead
from jaxllm.models.layers import Linear, RMSNorm
from jaxllm.models.llama import LlamaLayer, RotaryInputEmbedding


class Eagle3Input(HeadInput):
    """Makes the states the residual. The embeddings go beside them, as part of what is shared."""

    def __init__(
        self, plain: RotaryInputEmbedding, own: HeadConfig, dtype: DTypeLike, width: int
    ) -> None:
        """`width` is that of the target's residuals."""
        super().__init__(plain.embedding, plain.rope)
        config, count = own.hf_config, len(own.target_layers)
        eps, whole = config.rms_norm_eps, count * width
        each = range(count if own.fc_norm else 0)
        self.norms = nnx.List([RMSNorm(f"model.fc_norm.{n}", width, eps) for n in each])
        self.norm = RMSNorm("model.input_norm", whole, eps) if own.norm_before_fc else None
        self.fc = Linear(whole, {"model.fc": config.hidden_size}, dtype)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        embeds, turns = super().__call__(ids, positions)
        return embeds, (turns, embeds)

    def read(self, states: list[jax.Array]) -> jax.Array:
        if self.norms:
            states = [norm(each) for norm, each in zip(self.norms, states, strict=True)]
        joined = jnp.concatenate(states, axis=1)
        return self.fc(self.norm(joined) if self.norm else joined, wide=True)

    def join(self, x: jax.Array, shared: Any, states: jax.Array) -> tuple[jax.Array, Any]:
        return states, shared


class Eagle3Layer(LlamaLayer):
    """Llama's layer. The first of a head attends to the embeddings beside the residual."""

    hidden_norm: RMSNorm | None = None
    norm_before_residual = False

    def take_embeddings(self, own: HeadConfig, dtype: DTypeLike) -> None:
        """Makes an empty layer the first."""
        hidden, qkv = self.dims.hidden, self.qkv
        parts = {name.removesuffix(".weight"): rows for name, rows in qkv.weight.parts}
        self.qkv = Linear(2 * hidden, parts, dtype, bias=qkv.bias is not None)
        self.hidden_norm = nnx.data(RMSNorm("hidden_norm", hidden, own.hf_config.rms_norm_eps))
        self.norm_before_residual = own.norm_before_residual

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        turns, embeds = shared
        if self.hidden_norm is None:
            return super().__call__(x, turns, attend)
        normed = self.hidden_norm(x)
        both = jnp.concatenate([self.attention_norm(embeds), normed], axis=1)
        x = self.add(
            normed if self.norm_before_residual else x, self.attention(both, turns, attend)
        )
        return self.add(x, self.mlp(self.mlp_norm(x)))

    def splits(self) -> Splits:
        return super().splits()


class Eagle3(SeparateHead):
    """The head of the method `eagle3`."""

    layer_class = Eagle3Layer

    def extend(self, own: HeadConfig, dtype: DTypeLike, target: ModelDims) -> None:
        self.stem = Eagle3Input(self.stem, own, dtype, target.hidden)
        self.feeds_normed = own.norm_output
        first = self.layers[0]
        assert isinstance(first, Eagle3Layer)
        first.take_embeddings(own, dtype)
