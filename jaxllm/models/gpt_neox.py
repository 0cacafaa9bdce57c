"""GPT-NeoX and Pythia."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.models.base import (
    AttentionFn,
    Model,
    ModelDims,
    Splits,
    TransformerLayer,
    tensor_parallel_splits,
)
from jaxllm.models.layers import Embedding, LayerNorm, Linear, activation
from jaxllm.models.llama import RotaryInputEmbedding
from jaxllm.models.parallel.splits import OUTPUTS, Split
from jaxllm.models.rope import RotaryEmbedding, apply_rotary


class GPTNeoXLayer(TransformerLayer):
    """A pre-norm decoder layer, whose attention and MLP may both read the layer's input."""

    def __init__(self, config: Any, dims: ModelDims, dtype: DTypeLike) -> None:
        hidden, eps, bias = dims.hidden, config.layer_norm_eps, config.attention_bias
        linear = functools.partial(Linear, dtype=dtype, bias=True)
        self.dims, self.parallel = dims, config.use_parallel_residual
        self.attention_norm = LayerNorm("input_layernorm", hidden, eps)
        self.qkv = linear(hidden, {"attention.query_key_value": 3 * hidden}, bias=bias)
        self.output = linear(hidden, {"attention.dense": hidden}, bias=bias)
        self.mlp_norm = LayerNorm("post_attention_layernorm", hidden, eps)
        self.up = linear(hidden, {"mlp.dense_h_to_4h": dims.mlp_width})
        self.down = linear(dims.mlp_width, {"mlp.dense_4h_to_h": hidden})
        self.activation = activation("hidden_act", config.hidden_act)

    def __call__(self, x: jax.Array, turns: jax.Array, attend: AttentionFn) -> jax.Array:
        # Each head's Q, K and V lie together.
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, 3 * self.dims.head_dim)
        q, k, v = jnp.split(heads, 3, axis=2)
        q, k = (apply_rotary(part, turns) for part in (q, k))
        attended = x + self.merge_heads(attend(q, k, v), self.output)
        inner = self.up(self.mlp_norm(x if self.parallel else attended)).astype(jnp.float32)
        return attended + self.site("mlp", self.down(self.activation(inner), wide=True))

    def splits(self) -> Splits:
        _, *others = tensor_parallel_splits(self.dims, self.qkv, self.output, self.up, self.down)
        return [(self.qkv, Split(OUTPUTS, self.qkv.widths, 3 * self.dims.head_dim)), *others]


class GPTNeoX(Model):
    """The GPT-NeoX family, which rotates only the start of each head."""

    model_type = "gpt_neox"
    base_prefix = "gpt_neox."
    layer_prefix = "gpt_neox.layers.{}."
    token_classifier = "classifier"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vocab, hidden, heads = config.vocab_size, config.hidden_size, config.num_attention_heads
        settings, head_dim = dict(config.rope_parameters), hidden // heads
        width = int(head_dim * settings.pop("partial_rotary_factor", 1))
        rope = RotaryEmbedding.read(settings, config.max_position_embeddings, width)
        self.dimensions = dims = ModelDims(
            vocab=vocab,
            hidden=hidden,
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            mlp_width=config.intermediate_size,
            context=rope.context,
            attention_scale=head_dim**-0.5,
        )
        self.stem = RotaryInputEmbedding(Embedding("gpt_neox.embed_in", vocab, hidden, dtype), rope)
        depth = config.num_hidden_layers
        self.layers = nnx.List([GPTNeoXLayer(config, dims, dtype) for _ in range(depth)])
        self.norm = LayerNorm("gpt_neox.final_layer_norm", hidden, config.layer_norm_eps)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Embedding("embed_out", vocab, hidden, dtype)
