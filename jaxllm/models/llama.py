"""Llama 2 and 3, and the parts that the families derived from it share."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import (
    AttentionFn,
    InputEmbedding,
    Model,
    ModelDims,
    Splits,
    TransformerLayer,
    attention_splits,
    tensor_parallel_splits,
)
from jaxllm.models.layers import Embedding, Linear, RMSNorm, activation
from jaxllm.models.layers.common import Parameter
from jaxllm.models.layers.context import ForwardContext
from jaxllm.models.layers.experts import ExpertNames, Experts, ExpertSizes
from jaxllm.models.rope import RotaryEmbedding, apply_rotary
from pallas_kernels.attention import HeadNorms, Projection

__all__ = ["Llama", "LlamaLayer", "LlamaVariant", "RotaryInputEmbedding"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaVariant:
    """Lists the ways in which a family's layers differ from those of the plainest Llama."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # Each head of Q and K is normalised.
    fused: bool = False  # The checkpoint has qkv_proj and gate_up_proj.
    slides: bool = False  # `sliding_window` and `layer_types` apply.
    norm_offset: float = 0.0
    activation_field: str = "hidden_act"

    def norm(self, name: str, width: int, config: Any) -> RMSNorm:
        """Builds the family's RMSNorm for the checkpoint's module `name`."""
        return RMSNorm(name, width, config.rms_norm_eps, offset=self.norm_offset)


class RotaryInputEmbedding(InputEmbedding):
    """Embeds the tokens, and computes the rotary cosines and sines that all layers share."""

    def __init__(self, embedding: Embedding, rope: RotaryEmbedding) -> None:
        self.embedding, self.rope = embedding, rope

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        return self.embedding(ids), self.rope.turns(positions)


class LocalGlobalInputEmbedding(RotaryInputEmbedding):
    """Computes two sets of rotary cosines and sines: for full attention, then for windows."""

    def __init__(
        self, embedding: Embedding, rope: RotaryEmbedding, local_rope: RotaryEmbedding
    ) -> None:
        super().__init__(embedding, rope)
        self.local_rope = local_rope

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        return x, (turns, self.local_rope.turns(positions))


class LlamaLayer(TransformerLayer):
    """A pre-norm decoder layer, with rotary grouped-query attention and a gated MLP."""

    experts: Experts | None = None  # These take the MLP's place.
    sinks: Parameter | None = None  # Each head's logit, in a layer that `has_sinks`.

    def __init__(
        self,
        config: Any,
        dims: ModelDims,
        layout: LlamaVariant,
        window: int | None,
        dtype: DTypeLike,
    ) -> None:
        hidden, inner = dims.hidden, config.intermediate_size
        q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
        if layout.fused:
            qkv, gate_up = {"self_attn.qkv_proj": q + 2 * kv}, {"mlp.gate_up_proj": 2 * inner}
        self.dims, self.window = dims, window
        self.attention_norm = layout.norm("input_layernorm", hidden, config)
        self.qkv = Linear(hidden, qkv, dtype, bias=layout.qkv_bias)
        self.q_norm, self.k_norm = (
            layout.norm(f"self_attn.{name}", dims.head_dim, config) if layout.head_norms else None
            for name in ("q_norm", "k_norm")
        )
        self.output = Linear(q, {"self_attn.o_proj": hidden}, dtype, bias=layout.output_bias)
        self.mlp_norm = layout.norm("post_attention_layernorm", hidden, config)
        self.gate_up = Linear(hidden, gate_up, dtype, bias=layout.mlp_bias)
        self.down = Linear(inner, {"mlp.down_proj": hidden}, dtype, bias=layout.mlp_bias)
        field = layout.activation_field
        self.activation = activation(field, getattr(config, field))
        self.extend(config, layout, dtype)

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        """Lets a family add modules to the layer, or replace some."""

    def use_experts(
        self, names: ExpertNames, config: Any, inner: int, dtype: DTypeLike, *, renormalise: bool
    ) -> None:
        """Replaces the MLP of a layer that is still empty with experts whose width is `inner`."""
        del self.gate_up, self.down
        count, top_k = config.num_local_experts, config.num_experts_per_tok
        sizes = ExpertSizes(count, top_k, self.dims.hidden, inner)
        self.experts = Experts(names, sizes, self.activation, dtype, renormalise=renormalise)

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        x = self.add(x, self.attention(self._normed(self.attention_norm, x), shared, attend))
        if self.experts:
            return self.add(x, self.site("mlp", self.experts.after(self.mlp_norm, x)))
        return self.add(x, self.mlp(self._normed(self.mlp_norm, x)))

    def _normed(self, norm: Any, x: jax.Array) -> jax.Array:
        """Applies one of the layer's norms to x [tokens, hidden], for a product to read."""
        if isinstance(norm, RMSNorm) and norm.is_plain:
            return self.ops.rms_norm_for_product(x, norm.gain, norm.eps)
        return norm(x)  # type: ignore[no-any-return]

    def attention(self, x: jax.Array, turns: jax.Array, attend: AttentionFn) -> jax.Array:
        """Applies self-attention to float32 x [tokens, hidden], keeping its shape and dtype."""
        heads = self.qkv(x).reshape(len(x), -1, self.dims.head_dim)
        sinks, attended = [self.sinks().astype(jnp.float32)] if self.sinks else [], None
        if isinstance(attend, ForwardContext) and (projection := self._projection(heads, turns)):
            attended = attend.fused_attention(projection, *sinks)
            if attended is not None:
                attend.show(lambda: self.prepare_qkv(heads, turns), *sinks)
        if attended is None:
            attended = attend(*self.prepare_qkv(heads, turns), *sinks)
        return self.merge_heads(attended, self.output)

    def _projection(self, heads: jax.Array, turns: jax.Array) -> Projection | None:
        """Describes what `prepare_qkv` would do, unless a family has changed that."""
        q, k = self.q_norm, self.k_norm
        if type(self).prepare_qkv is not LlamaLayer.prepare_qkv:
            return None
        if not (q and k):
            return Projection(heads, turns)
        if not (q.is_plain and k.is_plain and (q.eps, q.offset) == (k.eps, k.offset)):
            return None
        return Projection(heads, turns, HeadNorms(q.weight[...], k.weight[...], q.eps, q.offset))

    def prepare_qkv(self, heads: jax.Array, turns: jax.Array) -> list[jax.Array]:
        """Cuts heads [tokens, all, head_dim] into Q, K and V. It normalises and rotates Q and K."""
        first_k, kv_heads = self.dims.heads, self.dims.kv_heads
        if not (self.q_norm and self.k_norm):
            return self.ops.rotated_qkv(heads, turns, kv_heads)
        queries, keys = slice(first_k), slice(first_k, first_k + kv_heads)
        if self.q_norm.is_plain and self.k_norm.is_plain and self.q_norm.eps == self.k_norm.eps:
            gains = [(queries, self.q_norm.gain), (keys, self.k_norm.gain)]
            normed = self.ops.head_norms(heads, gains, self.q_norm.eps)
        else:
            wide = heads.astype(jnp.float32)
            normed = [self.q_norm(wide[:, queries]), self.k_norm(wide[:, keys])]
        v = heads[:, keys.stop :]
        return [*(apply_rotary(part, turns).astype(v.dtype) for part in normed), v]

    def split_heads(self, heads: jax.Array) -> list[jax.Array]:
        """Cuts heads [tokens, all, head_dim] into Q, K and V."""
        return jnp.split(heads, [self.dims.heads, self.dims.heads + self.dims.kv_heads], axis=1)

    def mlp(self, x: jax.Array) -> jax.Array:
        """Applies the gated MLP to float32 x [tokens, hidden], keeping its shape and dtype."""
        if self.experts:
            return self.site("mlp", self.experts(x))
        return self.site("mlp", self.down(self.gate_up.gated(x, self.activation), wide=True))

    def splits(self) -> Splits:
        if self.experts:
            return [*attention_splits(self.dims, self.qkv, self.output), *self.experts.splits()]
        return tensor_parallel_splits(self.dims, self.qkv, self.output, self.gate_up, self.down)


class Llama(Model):
    """The Llama family. Derived families override `layout`, `build_stem` or `layer_class`."""

    model_type = "llama"
    base_prefix = "model."
    layer_prefix = "model.layers.{}."
    layer_class: ClassVar[type[LlamaLayer]] = LlamaLayer
    layers: nnx.List[LlamaLayer]  # type: ignore[assignment]

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vocab, hidden, heads = config.vocab_size, config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        self.stem = stem = self.build_stem(
            config, Embedding("model.embed_tokens", vocab, hidden, dtype), head_dim
        )
        self.dimensions = dims = ModelDims(
            vocab=vocab,
            hidden=hidden,
            heads=heads,
            kv_heads=config.num_key_value_heads or heads,
            head_dim=head_dim,
            mlp_width=2 * config.intermediate_size,
            context=stem.rope.context,
            attention_scale=head_dim**-0.5,
        )
        layout = self.layout(config)
        windows = windows_of(config) if layout.slides else [None] * config.num_hidden_layers
        self.layers = nnx.List([self.layer_class(config, dims, layout, w, dtype) for w in windows])
        self.norm = layout.norm("model.norm", hidden, config)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("lm_head", vocab, hidden, dtype)

    def layout(self, config: Any) -> LlamaVariant:
        """Returns how this family's layers differ from those of the plainest Llama."""
        bias = config.attention_bias
        return LlamaVariant(qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        """Builds the input embedding from the token embedding and the rotary settings."""
        rope = RotaryEmbedding.read(
            config.rope_parameters, config.max_position_embeddings, head_dim
        )
        return RotaryInputEmbedding(embedding, rope)


def windows_of(config: Any) -> list[int | None]:
    """Returns each layer's sliding window, or None for a layer with full attention."""
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if not windows.keys() >= set(kinds):
        raise unsupported("layer_types", sorted(set(kinds)), f"They can be {', '.join(windows)}.")
    return [windows[kind] for kind in kinds]
