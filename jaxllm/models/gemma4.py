"""Gemma 4's text models, whose sliding and full layers have heads of different sizes.

Some sizes also have an embedding for each layer, last layers that reuse the keys and values of
earlier ones, or experts beside the MLP.
"""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import invalid, unsupported
from jaxllm.models.base import Model, ModelDims, Splits, TransformerLayer
from jaxllm.models.gemma import GemmaInputEmbedding
from jaxllm.models.layers.common import (
    Constant,
    Embedding,
    GatedMLP,
    Linear,
    Module,
    Parameter,
    RMSNorm,
    activation,
)
from jaxllm.models.layers.context import CacheSpec, ForwardContext, PerLayer
from jaxllm.models.layers.experts import ExpertNames, Experts, ExpertSizes
from jaxllm.models.llama import windows_of
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.models.rope import RotaryEmbedding, apply_rotary

_EXPERTS = ExpertNames(
    "router.proj.weight", ("experts.gate_up_proj",), "experts.down_proj", module="experts"
)
_KV_TENSOR = re.compile(r"\blayers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def _norm(name: str, config: Any, width: int | None = None) -> RMSNorm:
    return RMSNorm(name, width or config.hidden_size, config.rms_norm_eps)


class PerLayerInputEmbedding(GemmaInputEmbedding):
    """Also gives each layer an input of its own, from a second table and from the embedding."""

    def __init__(self, config: Any, dtype: DTypeLike, *usual: Any) -> None:
        super().__init__(*usual)
        if (ids := config.vocab_size_per_layer_input) != config.vocab_size:
            raise invalid("vocab_size_per_layer_input", ids, f"be vocab_size, {config.vocab_size}")
        self.width = config.hidden_size_per_layer_input
        total, name = config.num_hidden_layers * self.width, "model.per_layer_model_projection"
        self.per_layer = Embedding("model.embed_tokens_per_layer", ids, total, dtype)
        self.projection = Linear(config.hidden_size, {name: total}, dtype)
        self.norm = _norm("model.per_layer_projection_norm", config, self.width)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        shape = len(ids), -1, self.width
        projected = self.norm(self.projection(x, wide=True).reshape(shape) * x.shape[1] ** -0.5)
        inputs = (projected + self.per_layer(ids).reshape(shape) * self.width**0.5) * 0.5**0.5
        return x, PerLayer(turns, list(jnp.unstack(inputs, axis=1)))


class PerLayerInput(Module):
    """Makes an update of the residual from the layer's own input, which the residual gates."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        hidden, width = config.hidden_size, config.hidden_size_per_layer_input
        self.gate = Linear(hidden, {"per_layer_input_gate": width}, dtype)
        self.output = Linear(width, {"per_layer_projection": hidden}, dtype)
        self.norm = _norm("post_per_layer_input_norm", config)
        self.activation = activation("hidden_activation", config.hidden_activation)

    def __call__(self, x: jax.Array, own: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, hidden] and the input [tokens, width] to [tokens, hidden]."""
        return self.norm(self.output(self.activation(self.gate(x, wide=True)) * own, wide=True))


class Gemma4Experts(Experts):
    """Experts that work beside the MLP. Each branch has norms of its own."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        sizes = ExpertSizes(config.num_experts, config.top_k_experts, hidden, inner)
        activate = activation("hidden_activation", config.hidden_activation)
        super().__init__(_EXPERTS, sizes, activate, dtype, renormalise=True)
        self.router_gain = Parameter("router.scale", hidden)
        self.expert_gain = Parameter("router.per_expert_scale", sizes.experts)
        self.input_norm = _norm("pre_feedforward_layernorm_2", config)
        self.output_norm = _norm("post_feedforward_layernorm_2", config)
        self.mlp_norm = _norm("post_feedforward_layernorm_1", config)

    def beside(self, x: jax.Array, mlp_output: jax.Array) -> jax.Array:
        """Joins the MLP's output with the experts' for the residual x. All are [tokens, hidden]."""
        scored = self.ops.rms_norm(x, None, self.input_norm.eps) * self.router_gain()
        logits = self.router(scored * x.shape[1] ** -0.5)
        rows, routes = self.route(self.input_norm(x), logits)
        weights = routes.weights * self.expert_gain()[routes.choices]
        routed = self.compute(rows, dataclasses.replace(routes, weights=weights))
        return self.mlp_norm(mlp_output) + self.output_norm(routed)


class Gemma4Layer(TransformerLayer):
    """A layer that normalises before and after each of its parts, and scales its result."""

    def __init__(
        self,
        config: Any,
        dims: ModelDims,
        window: int | None,
        kv_from: int | None,
        dtype: DTypeLike,
    ) -> None:
        self.dims, self.window, self.kv_from = dims, window, kv_from
        q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        bias = config.attention_bias
        parts, inner = {"self_attn.q_proj": q}, config.intermediate_size
        if kv_from is None:
            parts["self_attn.k_proj"] = kv
            if window or not config.attention_k_eq_v:
                parts["self_attn.v_proj"] = kv
            self.k_norm = _norm("self_attn.k_norm", config, dims.head_dim)
        elif config.use_double_wide_mlp:
            inner *= 2
        self.attention_norm = _norm("input_layernorm", config)
        self.qkv = Linear(dims.hidden, parts, dtype, bias=bias)
        self.q_norm = _norm("self_attn.q_norm", config, dims.head_dim)
        self.output = Linear(q, {"self_attn.o_proj": dims.hidden}, dtype, bias=bias)
        self.post_attention_norm = _norm("post_attention_layernorm", config)
        self.mlp_norm = _norm("pre_feedforward_layernorm", config)
        activate = activation("hidden_activation", config.hidden_activation)
        self.mlp = GatedMLP("mlp", dims.hidden, inner, activate, dtype)
        self.experts = Gemma4Experts(config, dtype) if _has(config, "enable_moe_block") else None
        self.post_mlp_norm = _norm("post_feedforward_layernorm", config)
        self.own_input = PerLayerInput(config, dtype) if dims.per_layer_inputs else None
        self.gain = Constant("layer_scalar")  # transformers does not train it.

    def __call__(self, x: jax.Array, shared: Any, attend: Any) -> jax.Array:
        turns = shared[0] if self.own_input else shared
        attended = self.attention(self.attention_norm(x), turns[bool(self.window)], attend)
        x = self.add(x, self.post_attention_norm(attended))
        update = self.mlp(self.mlp_norm(x))
        update = self.experts.beside(x, update) if self.experts else update
        x = self.add(x, self.post_mlp_norm(self.site("mlp", update)))
        x = self.add(x, self.own_input(x, shared[1])) if self.own_input else x
        return x * self.gain()

    def attention(self, x: jax.Array, turns: jax.Array, context: ForwardContext) -> jax.Array:
        """Applies self-attention to float32 x [tokens, hidden], keeping its shape and dtype."""
        dims = self.dims
        heads = self.qkv(x).reshape(len(x), -1, dims.head_dim)
        parts: list[tuple[slice, jax.Array | None]] = [(slice(dims.heads), self.q_norm.gain)]
        if self.kv_from is None:  # Without a projection of its own, V is K before its norm.
            keys = slice(dims.heads, dims.heads + dims.kv_heads)
            parts += [(keys, self.k_norm.gain), (slice(-dims.kv_heads, None), None)]
        dtype, (q, *kv) = heads.dtype, self.ops.head_norms(heads, parts, self.q_norm.eps)
        q = apply_rotary(q, turns).astype(dtype)
        if kv:
            k, v = apply_rotary(kv[0], turns), kv[1]
            attended = context(q, k.astype(dtype), v.astype(dtype))
        else:
            attended = context.shared_attention(q)
        return self.merge_heads(attended, self.output)

    def cache_spec(self, dims: ModelDims) -> CacheSpec:
        return super().cache_spec(self.dims)

    def splits(self) -> Splits:
        return [
            (self.qkv, Split(OUTPUTS, self.qkv.widths, self.dims.head_dim)),
            (self.output, Split(INPUTS, self.qkv.widths[:1])),
            *self.mlp.splits(),
            *(self.experts.splits() if self.experts else ()),
        ]


class Gemma4(Model):
    """The Gemma 4 text family."""

    model_type = "gemma4_text"
    base_prefix = "model."
    layer_prefix = "model.layers.{}."
    has_experts = True
    layers: nnx.List[Gemma4Layer]  # type: ignore[assignment]

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        heads, windows = _heads_by_kind(config), windows_of(config)
        vocab, hidden, kinds = config.vocab_size, config.hidden_size, config.layer_types
        ropes = [
            RotaryEmbedding.read(config.rope_parameters[kind], config.max_position_embeddings, size)
            for kind, (_, size) in heads.items()
        ]
        usual = Embedding("model.embed_tokens", vocab, hidden, dtype), ropes[0], ropes[-1]
        own_width = _has(config, "hidden_size_per_layer_input")
        self.stem = (
            PerLayerInputEmbedding(config, dtype, *usual)
            if own_width
            else GemmaInputEmbedding(*usual)
        )
        self.dimensions = dims = ModelDims(
            vocab,
            hidden,
            config.num_attention_heads,
            *heads[kinds[0]],
            mlp_width=(4 if config.use_double_wide_mlp else 2) * config.intermediate_size,
            context=max(rope.context for rope in ropes),
            attention_scale=1.0,
            logit_cap=config.final_logit_softcapping,
            per_layer_inputs=len(kinds) * own_width,
        )
        owners = max(len(kinds) - config.num_kv_shared_layers, 0)
        last_owner = {kind: n for n, kind in enumerate(kinds[:owners])}
        if last_owner.keys() != heads.keys():
            rule = "leave a layer of each type with keys and values of its own"
            raise invalid("num_kv_shared_layers", config.num_kv_shared_layers, rule)
        self.layers = nnx.List()
        for n, (kind, window) in enumerate(zip(kinds, windows, strict=True)):
            own = dataclasses.replace(dims, kv_heads=heads[kind][0], head_dim=heads[kind][1])
            kv_from = None if n < owners else last_owner[kind]
            self.layers.append(Gemma4Layer(config, own, window, kv_from, dtype))
        self.norm = _norm("model.norm", config)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("lm_head", vocab, hidden, dtype)

    def vocab_tables(self) -> list[Embedding]:
        own = [self.stem.per_layer] if isinstance(self.stem, PerLayerInputEmbedding) else []
        return [*super().vocab_tables(), *own]

    def is_needless(self, name: str) -> bool:
        """Published checkpoints have K and V tensors even for the layers that share them."""
        sharing = {str(n) for n, layer in enumerate(self.layers) if layer.kv_from is not None}
        return super().is_needless(name) or bool(
            (found := _KV_TENSOR.search(name)) and found[1] in sharing
        )


class Gemma4Unified(Gemma4):
    """The text model of Gemma 4 12B, which has neither experts nor embeddings for each layer."""

    model_type = "gemma4_unified_text"
    has_experts = False


def _has(config: Any, field: str) -> int:
    """Reads a field that only `gemma4_text` uses."""
    return int(getattr(config, field) or 0) if config.model_type == Gemma4.model_type else 0


def _heads_by_kind(config: Any) -> dict[str, tuple[int, int]]:
    """Returns the key-value heads and their size for each type of layer, full attention first."""
    varying = {"head_dim", "num_key_value_heads"}
    given = config.to_dict().get("per_layer_config") or {}
    found = {
        (kind, (own.num_key_value_heads, own.head_dim))
        for kind, own in zip(config.layer_types, config.per_layer_config, strict=True)
    }
    if len(dict(found)) < len(found) or any(each.keys() - varying for each in given.values()):
        rule = "Only head_dim and num_key_value_heads can vary, and only by the type of layer."
        raise unsupported("per_layer_config", given, rule)
    return dict(sorted(found))
