"""Nemotron-H and Nemotron 3, whose layers are each one of Mamba-2, attention, an MLP or experts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import InputEmbedding, Model, ModelDims, Splits, TransformerLayer
from jaxllm.models.layers.common import Embedding, Linear, Module, RMSNorm, activation
from jaxllm.models.layers.context import CacheSpec, ForwardContext
from jaxllm.models.layers.deepseek_experts import NemotronExperts, UngatedMLP
from jaxllm.models.layers.mamba import Mamba2, MambaFields
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.sites import ATTENTION, HEADS, MLP

_MAMBA = MambaFields(
    heads="mamba_num_heads",
    head_dim="mamba_head_dim",
    groups="n_groups",
    state_size="ssm_state_size",
    conv_width="conv_kernel",
    conv_bias="use_conv_bias",
    bias="use_bias",
    activation="mamba_hidden_act",
    eps="layer_norm_epsilon",
)


class PlainInputEmbedding(InputEmbedding):
    """Embeds the tokens alone. The recurrent layers give the model their order."""

    def __init__(self, embedding: Embedding) -> None:
        self.embedding = embedding

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        return self.embedding(ids), None


class Attention(Module):
    """Grouped-query attention without a rotary embedding."""

    def __init__(self, dims: ModelDims, dtype: DTypeLike, *, bias: bool) -> None:
        q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        parts = {"mixer.q_proj": q, "mixer.k_proj": kv, "mixer.v_proj": kv}
        self.head_dim = dims.head_dim
        self.qkv = Linear(dims.hidden, parts, dtype, bias=bias)
        self.output = Linear(q, {"mixer.o_proj": dims.hidden}, dtype, bias=bias)

    def __call__(self, x: jax.Array, context: ForwardContext) -> jax.Array:
        """Maps x [tokens, hidden] to float32 of the same shape."""
        parts = jax.lax.split(self.qkv(x), self.qkv.widths, 1)
        q, k, v = (jnp.reshape(part, (len(x), -1, self.head_dim)) for part in parts)
        return self.merge_heads(context(q, k, v), self.output)

    def splits(self) -> Splits:
        return [
            (self.qkv, Split(OUTPUTS, self.qkv.widths, self.head_dim)),
            (self.output, Split(INPUTS, self.qkv.widths[:1])),
        ]


class NemotronHLayer(TransformerLayer):
    """A norm and one mixer. Where that is an MLP or experts, the layer has no cache."""

    attention_name = "mixer"

    def __init__(self, config: Any, mixer: Any) -> None:
        self.norm = RMSNorm("norm", config.hidden_size, config.layer_norm_epsilon)
        self.mixer = mixer
        self.lacks = (MLP,) if isinstance(mixer, Attention | Mamba2) else (HEADS, ATTENTION)

    def __call__(self, x: jax.Array, shared: Any, attend: Any) -> jax.Array:
        if isinstance(self.mixer, NemotronExperts):
            return self.add(x, self.site(MLP, self.mixer.after(self.norm, x)))
        normed = self.ops.rms_norm_for_product(x, self.norm.gain, self.norm.eps)
        if isinstance(self.mixer, UngatedMLP):
            return self.add(x, self.site(MLP, self.mixer(normed)))
        return self.add(x, self.mixer(normed, attend))

    def cache_spec(self, dims: ModelDims) -> CacheSpec:
        if isinstance(self.mixer, Attention):
            return super().cache_spec(dims)
        return self.mixer.spec if isinstance(self.mixer, Mamba2) else None

    def splits(self) -> Splits:
        return [*self.mixer.splits()]


class NemotronH(Model):
    """The Nemotron-H family. Published checkpoints have `backbone.` in place of `model.`."""

    model_type = "nemotron_h"
    base_prefix = "model."
    layer_prefix = "model.layers.{}."
    has_experts = True

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vocab, hidden, kinds = config.vocab_size, config.hidden_size, config.layers_block_type
        if "full_attention" not in kinds:
            pattern = config.hybrid_override_pattern
            raise unsupported("hybrid_override_pattern", pattern, "One layer must be attention, *.")
        if window := config.sliding_window:
            raise unsupported("sliding_window", window, "This family's attention has no window.")
        if "moe" in kinds and (count := config.n_shared_experts) != 1:
            raise unsupported("n_shared_experts", count, "This family has one shared expert.")
        widths = {
            "mlp": config.intermediate_size,
            "moe": config.moe_shared_expert_intermediate_size,
        }
        self.stem = PlainInputEmbedding(Embedding("model.embeddings", vocab, hidden, dtype))
        self.dimensions = ModelDims(
            vocab=vocab,
            hidden=hidden,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            mlp_width=2 * max(widths.get(kind, 0) for kind in kinds),
            context=config.max_position_embeddings,
            attention_scale=config.head_dim**-0.5,
        )
        mixers = (self._mixer(kind, config, dtype) for kind in kinds)
        self.layers = nnx.List([NemotronHLayer(config, mixer) for mixer in mixers])
        self.norm = RMSNorm("model.norm_f", hidden, config.layer_norm_epsilon)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("lm_head", vocab, hidden, dtype)

    def _mixer(self, kind: str, config: Any, dtype: DTypeLike) -> Module:
        if kind == "linear_attention":
            return Mamba2("mixer", config, _MAMBA, dtype)
        if kind == "full_attention":
            return Attention(self.dimensions, dtype, bias=config.attention_bias)
        if kind == "moe":
            return NemotronExperts(config, dtype)
        sizes = config.hidden_size, config.intermediate_size
        activate = activation("mlp_hidden_act", config.mlp_hidden_act)
        return UngatedMLP("mixer", *sizes, activate, dtype, bias=config.mlp_bias)
