"""ModernBERT: an encoder built like Llama, in which most layers see only their neighbourhood."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import AttentionFn, Classifier, Model, ModelDims
from jaxllm.models.layers import Embedding, LayerNorm, Linear, activation
from jaxllm.models.llama import LlamaLayer, LocalGlobalInputEmbedding, windows_of
from jaxllm.models.rope import RotaryEmbedding

_CLASSIFIER_FIELDS = {
    "classifier_activation": ("gelu", "silu", "relu", "tanh"),
    "classifier_pooling": ("cls", "mean"),
}


def _norm(name: str, config: Any) -> LayerNorm:
    return LayerNorm(name, config.hidden_size, config.norm_eps, bias=config.norm_bias)


class ModernBertInputEmbedding(LocalGlobalInputEmbedding):
    """Normalises the embeddings."""

    def __init__(self, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        ropes = (
            RotaryEmbedding.read(config.rope_parameters[kind], dims.context, dims.head_dim)
            for kind in ("full_attention", "sliding_attention")
        )
        table = Embedding("model.embeddings.tok_embeddings", dims.vocab, dims.hidden, dtype)
        super().__init__(table, *ropes)
        self.norm = _norm("model.embeddings.norm", config)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        x, turns = super().__call__(ids, positions)
        return self.norm(x), turns


class ModernBertLayer(LlamaLayer):
    """Llama's layer with layer norms. The first has none before its attention."""

    splits = LlamaLayer.splits

    def __init__(
        self, config: Any, dims: ModelDims, index: int, radius: int | None, dtype: DTypeLike
    ) -> None:
        hidden, inner = dims.hidden, config.intermediate_size
        attention = functools.partial(Linear, hidden, dtype=dtype, bias=config.attention_bias)
        mlp = functools.partial(Linear, dtype=dtype, bias=config.mlp_bias)
        self.dims, self.window = dims, None if radius is None else radius + 1
        self.first_norm = _norm("attn_norm", config) if index else None
        self.qkv, self.output = attention({"attn.Wqkv": 3 * hidden}), attention({"attn.Wo": hidden})
        self.q_norm = self.k_norm = None
        self.mlp_norm = _norm("mlp_norm", config)
        self.gate_up, self.down = mlp(hidden, {"mlp.Wi": 2 * inner}), mlp(inner, {"mlp.Wo": hidden})
        self.activation = activation("hidden_activation", config.hidden_activation)

    def __call__(self, x: jax.Array, shared: Any, attend: AttentionFn) -> jax.Array:
        normed = self.first_norm(x) if self.first_norm else x
        x = self.add(x, self.attention(normed, shared[bool(self.window)], attend))
        return self.add(x, self.mlp(self.mlp_norm(x)))


class ModernBert(Model):
    """The ModernBERT family. Its `position_embedding_type` means nothing, in transformers too."""

    model_type = "modernbert"
    base_prefix = "model."
    layer_prefix = "model.layers.{}."
    pretraining_heads = r"(head|decoder)\."
    causal = False

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        heads = config.num_attention_heads
        dims = ModelDims(
            vocab=config.vocab_size,
            hidden=config.hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=config.hidden_size // heads,
            mlp_width=2 * config.intermediate_size,
            context=config.max_position_embeddings,
            attention_scale=(config.hidden_size // heads) ** -0.5,
        )
        self.stem = stem = ModernBertInputEmbedding(config, dims, dtype)
        self.dimensions = dims = dataclasses.replace(dims, context=stem.rope.context)
        radii = enumerate(windows_of(config))
        self.layers = nnx.List([ModernBertLayer(config, dims, *each, dtype) for each in radii])
        self.norm = _norm("model.final_norm", config)
        self.drop_head()

    def build_classifier(self, config: Any, *, per_token: bool) -> Classifier:
        for field, known in _CLASSIFIER_FIELDS.items():
            if (value := getattr(config, field)) not in known:
                raise unsupported(field, value, f"It can be {', '.join(known)}.")
        linear = functools.partial(Linear, config.hidden_size, dtype=jnp.float32)
        return Classifier(
            linear({"head.dense": config.hidden_size}, bias=config.classifier_bias),
            linear({"classifier": config.num_labels}, bias=True),
            per_token=per_token,
            activation=config.classifier_activation,
            norm=_norm("head.norm", config),
            pooling=config.classifier_pooling.upper(),
        )
