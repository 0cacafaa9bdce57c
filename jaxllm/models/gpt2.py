"""GPT-2."""

import functools
from typing import Any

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
    TransformerLayer,
    tensor_parallel_splits,
)
from jaxllm.models.layers import Embedding, LayerNorm, Linear, activation
from jaxllm.models.parallel.splits import Split


class GPT2InputEmbedding(InputEmbedding):
    """Sums the token embeddings and the learned position embeddings."""

    def __init__(self, dims: ModelDims, dtype: DTypeLike) -> None:
        self.embedding = Embedding("transformer.wte", dims.vocab, dims.hidden, dtype)
        self.places = Embedding("transformer.wpe", dims.context, dims.hidden, dtype)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, None]:
        return self.embedding(ids) + self.places(positions), None


class GPT2Layer(TransformerLayer):
    """A pre-norm decoder layer with biases, whose checkpoint stores its matrices transposed."""

    def __init__(self, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        hidden, eps = dims.hidden, config.layer_norm_epsilon
        linear = functools.partial(Linear, dtype=dtype, bias=True, transposed=True)
        self.dims = dims
        self.attention_norm = LayerNorm("ln_1", hidden, eps)
        self.qkv = linear(hidden, {"attn.c_attn": 3 * hidden})
        self.output = linear(hidden, {"attn.c_proj": hidden})
        self.mlp_norm = LayerNorm("ln_2", hidden, eps)
        self.up = linear(hidden, {"mlp.c_fc": dims.mlp_width})
        self.down = linear(dims.mlp_width, {"mlp.c_proj": hidden})
        self.activation = activation("activation_function", config.activation_function)

    def __call__(self, x: jax.Array, shared: None, attend: AttentionFn) -> jax.Array:
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, self.dims.head_dim)
        x += self.merge_heads(attend(*jnp.split(heads, 3, axis=1)), self.output)
        inner = self.up(self.mlp_norm(x)).astype(jnp.float32)
        return x + self.site("mlp", self.down(self.activation(inner), wide=True))

    def splits(self) -> list[tuple[Linear, Split]]:
        return tensor_parallel_splits(self.dims, self.qkv, self.output, self.up, self.down)


class GPT2(Model):
    """The GPT-2 family, with learned positions, LayerNorm and an MLP without a gate."""

    model_type = "gpt2"
    base_prefix = "transformer."
    layer_prefix = "transformer.h.{}."
    token_classifier = "classifier"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if config.scale_attn_by_inverse_layer_idx:
            raise unsupported("scale_attn_by_inverse_layer_idx", True, "Use a model without it.")
        vocab, hidden, head_dim = config.vocab_size, config.n_embd, config.n_embd // config.n_head
        self.dimensions = dims = ModelDims(
            vocab=vocab,
            hidden=hidden,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=head_dim,
            mlp_width=config.n_inner or 4 * hidden,
            context=config.n_positions,
            attention_scale=head_dim**-0.5 if config.scale_attn_weights else 1.0,
        )
        self.stem = GPT2InputEmbedding(dims, dtype)
        self.layers = nnx.List([GPT2Layer(config, dims, dtype) for _ in range(config.n_layer)])
        self.norm = LayerNorm("transformer.ln_f", hidden, config.layer_norm_epsilon)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("lm_head", vocab, hidden, dtype)
