"""OPT."""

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
    Splits,
    TransformerLayer,
    tensor_parallel_splits,
)
from jaxllm.models.layers.common import Embedding, LayerNorm, Linear, activation, weight

_PREFIX = "model.decoder."
_EPS = 1e-5
_FIRST_POSITION = 2  # The row of the position embeddings that position 0 has.


class Projection(nnx.Module):
    """Maps between the layers' width and narrower embeddings, after a norm if it has one."""

    def __init__(self, name: str, inputs: int, outputs: int, norm: LayerNorm | None = None) -> None:
        self.weight = weight({f"{_PREFIX}{name}.weight": outputs}, inputs, dtype=jnp.float32)
        self.norm = norm

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps float32 x [tokens, inputs] to [tokens, outputs]."""
        return jnp.dot(self.norm(x) if self.norm else x, self.weight[...].T, precision="highest")


class OPTInputEmbedding(InputEmbedding):
    """Sums the token embeddings, widened if they are narrow, and learned position embeddings."""

    def __init__(self, dims: ModelDims, dtype: DTypeLike) -> None:
        hidden, width, rows = dims.hidden, dims.final_width, dims.context + _FIRST_POSITION
        self.embedding = Embedding(f"{_PREFIX}embed_tokens", dims.vocab, width, dtype)
        self.places = Embedding(f"{_PREFIX}embed_positions", rows, hidden, dtype)
        self.widen = None if width == hidden else Projection("project_in", width, hidden)

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, None]:
        x = self.embedding(ids)
        return (self.widen(x) if self.widen else x) + self.places(positions + _FIRST_POSITION), None


class OPTLayer(TransformerLayer):
    """A decoder layer that normalises before each half, or else after each residual addition."""

    def __init__(self, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        hidden = dims.hidden
        linear = functools.partial(Linear, dtype=dtype, bias=config.enable_bias)
        self.dims, self.norms_first = dims, config.do_layer_norm_before
        self.attention_norm = LayerNorm("self_attn_layer_norm", hidden, _EPS)
        self.qkv = linear(hidden, {f"self_attn.{name}_proj": hidden for name in "qkv"})
        self.output = linear(hidden, {"self_attn.out_proj": hidden})
        self.mlp_norm = LayerNorm("final_layer_norm", hidden, _EPS)
        self.up = linear(hidden, {"fc1": dims.mlp_width})
        self.down = linear(dims.mlp_width, {"fc2": hidden})
        self.activation = activation("activation_function", config.activation_function)

    def __call__(self, x: jax.Array, shared: None, attend: AttentionFn) -> jax.Array:
        def attention(x: jax.Array) -> jax.Array:
            heads = self.qkv(x).reshape(len(x), -1, self.dims.head_dim)
            return self.merge_heads(attend(*jnp.split(heads, 3, axis=1)), self.output)

        def mlp(x: jax.Array) -> jax.Array:
            inner = self.activation(self.up(x).astype(jnp.float32))
            return self.site("mlp", self.down(inner, wide=True))

        for half, norm in (attention, self.attention_norm), (mlp, self.mlp_norm):
            x = x + half(norm(x)) if self.norms_first else norm(x + half(x))
        return x

    def splits(self) -> Splits:
        return tensor_parallel_splits(self.dims, self.qkv, self.output, self.up, self.down)


class OPT(Model):
    """The OPT family. Its 350M model has post-norm layers, and embeddings narrower than those."""

    model_type = "opt"
    base_prefix = "model."
    layer_prefix = _PREFIX + "layers.{}."

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if not config.layer_norm_elementwise_affine:
            raise unsupported("layer_norm_elementwise_affine", False, "It must be true.")
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.dimensions = dims = ModelDims(
            vocab=config.vocab_size,
            hidden=hidden,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            mlp_width=config.ffn_dim,
            context=config.max_position_embeddings,
            attention_scale=(hidden // heads) ** -0.5,
            projected_width=config.word_embed_proj_dim,
        )
        self.stem = OPTInputEmbedding(dims, dtype)
        depth, width = config.num_hidden_layers, dims.final_width
        self.layers = nnx.List([OPTLayer(config, dims, dtype) for _ in range(depth)])
        has_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
        norm = LayerNorm(f"{_PREFIX}final_layer_norm", hidden, _EPS) if has_norm else None
        self.norm = norm if width == hidden else Projection("project_out", hidden, width, norm)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("lm_head", dims.vocab, width, dtype)
