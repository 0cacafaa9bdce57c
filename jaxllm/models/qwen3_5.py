"""Qwen3.5 and Qwen3-Next, in which most layers are recurrent. Qwen3.6 and 3.8 are Qwen3.5's."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import Model, ModelDims, Splits, TransformerLayer
from jaxllm.models.layers.common import Embedding, GatedMLP, Linear, Module, RMSNorm, activation
from jaxllm.models.layers.context import CacheSpec, ForwardContext
from jaxllm.models.layers.delta_net import GatedDeltaNet, GroupedGatedDeltaNet
from jaxllm.models.layers.experts import QWEN_EXPERTS, Experts, ExpertSizes
from jaxllm.models.llama import RotaryInputEmbedding
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.models.rope import RotaryEmbedding, apply_rotary


def _norm(name: str, width: int, config: Any) -> RMSNorm:
    return RMSNorm(name, width, config.rms_norm_eps, offset=1.0)


class GatedAttention(Module):
    """Attention whose Q projection also gives a gate for each head's output."""

    def __init__(self, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        bias = config.attention_bias
        parts = {"self_attn.q_proj": 2 * q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.head_dim = dims.head_dim
        self.qkv = Linear(dims.hidden, parts, dtype, bias=bias)
        self.q_norm = _norm("self_attn.q_norm", dims.head_dim, config)
        self.k_norm = _norm("self_attn.k_norm", dims.head_dim, config)
        self.output = Linear(q, {"self_attn.o_proj": dims.hidden}, dtype, bias=bias)

    def __call__(self, x: jax.Array, context: ForwardContext) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        heads = self.qkv(x).reshape(len(x), -1, self.head_dim)
        # Each head of Q is followed by its gate.
        first_k, kv_heads, _ = (width // self.head_dim for width in self.qkv.widths)
        queries, keys = slice(0, first_k, 2), slice(first_k, first_k + kv_heads)
        gate, v = heads[:, 1:first_k:2], heads[:, keys.stop :]
        gains = [(queries, self.q_norm.gain), (keys, self.k_norm.gain)]
        normed = self.ops.head_norms(heads, gains, self.q_norm.eps)
        q, k = (apply_rotary(part, context.shared).astype(v.dtype) for part in normed)
        attended = context(q, k, v) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return self.merge_heads(attended, self.output)

    def splits(self) -> list[tuple[Module, Split]]:
        return [
            (self.qkv, Split(OUTPUTS, self.qkv.widths, self.head_dim)),
            (self.output, Split(INPUTS, (self.qkv.widths[0] // 2,))),
        ]


class SharedAndRoutedExperts(Module):
    """Experts beside one that every token goes through, as far as a gate lets it."""

    def __init__(self, config: Any, dtype: DTypeLike, *, renormalise: bool) -> None:
        hidden, activate = config.hidden_size, activation("hidden_act", config.hidden_act)
        inner, shared = config.moe_intermediate_size, config.shared_expert_intermediate_size
        sizes = ExpertSizes(config.num_experts, config.num_experts_per_tok, hidden, inner)
        self.routed = Experts(QWEN_EXPERTS, sizes, activate, dtype, renormalise=renormalise)
        self.shared = GatedMLP("mlp.shared_expert", hidden, shared, activate, dtype)
        self.shared_gate = Linear(hidden, {"mlp.shared_expert_gate": 1}, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        return self.routed(x) + self.shared(x) * jax.nn.sigmoid(self.shared_gate(x, wide=True))

    def splits(self) -> Splits:
        return [*self.routed.splits(), *self.shared.splits()]


class HybridLayer(TransformerLayer):
    """A pre-norm layer that mixes tokens either by attention or by a gated delta net."""

    def __init__(self, config: Any, mixer: GatedAttention | GatedDeltaNet, mlp: Any) -> None:
        self.mixer_norm, self.mixer = _norm("input_layernorm", config.hidden_size, config), mixer
        self.mlp_norm, self.mlp = _norm("post_attention_layernorm", config.hidden_size, config), mlp

    def __call__(self, x: jax.Array, shared: Any, attend: Any) -> jax.Array:
        x = self.add(x, self.mixer(self.mixer_norm(x), attend))
        return self.add(x, self.site("mlp", self.mlp(self.mlp_norm(x))))

    def cache_spec(self, dims: ModelDims) -> CacheSpec:
        return (
            self.mixer.spec if isinstance(self.mixer, GatedDeltaNet) else super().cache_spec(dims)
        )

    def splits(self) -> Splits:
        return [*self.mixer.splits(), *self.mlp.splits()]


class Qwen3_5(Model):
    """The dense Qwen3.5 family."""

    model_type = "qwen3_5_text"
    base_prefix = "model."
    layer_prefix = "model.layers.{}."
    delta_net: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vocab, hidden, head_dim = config.vocab_size, config.hidden_size, config.head_dim
        if set(kinds := config.layer_types) - {"linear_attention"} != {"full_attention"}:
            rule = "They can be linear_attention or full_attention, and one must be the latter."
            raise unsupported("layer_types", sorted(set(kinds)), rule)
        longest = config.max_position_embeddings
        rope = RotaryEmbedding.read_partial(config.rope_parameters, longest, head_dim)
        self.stem = RotaryInputEmbedding(
            Embedding("model.embed_tokens", vocab, hidden, dtype), rope
        )
        widths = "intermediate_size", "shared_expert_intermediate_size"
        self.dimensions = dims = ModelDims(
            vocab=vocab,
            hidden=hidden,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            mlp_width=2 * max(getattr(config, name, 0) for name in widths),
            context=rope.context,
            attention_scale=head_dim**-0.5,
        )
        self.layers = nnx.List()
        for n, kind in enumerate(kinds):
            attends = kind == "full_attention"
            mixer = (
                GatedAttention(config, dims, dtype) if attends else self.delta_net(config, dtype)
            )
            self.layers.append(HybridLayer(config, mixer, self.build_mlp(config, n, dtype)))
        self.norm = _norm("model.norm", hidden, config)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("lm_head", vocab, hidden, dtype)

    def build_mlp(self, config: Any, layer: int, dtype: DTypeLike) -> Module:
        activate = activation("hidden_act", config.hidden_act)
        return GatedMLP("mlp", config.hidden_size, config.intermediate_size, activate, dtype)


class Qwen3_5Moe(Qwen3_5):
    """The Qwen3.5 family with experts in every layer."""

    model_type = "qwen3_5_moe_text"
    has_experts = True

    def build_mlp(self, config: Any, layer: int, dtype: DTypeLike) -> Module:
        return SharedAndRoutedExperts(config, dtype, renormalise=True)


class Qwen3Next(Qwen3_5):
    """The Qwen3-Next family, with experts in all of its layers or in some."""

    model_type = "qwen3_next"
    has_experts = True
    delta_net = GroupedGatedDeltaNet

    def build_mlp(self, config: Any, layer: int, dtype: DTypeLike) -> Module:
        is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
        if is_dense or not config.num_experts:
            return super().build_mlp(config, layer, dtype)
        return SharedAndRoutedExperts(config, dtype, renormalise=config.norm_topk_prob)
