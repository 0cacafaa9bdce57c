"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.models.decoder import Attend, Decoder, Dimensions, Layer, Stem
from jaxllm.models.layers import Linear, RMSNorm, Table, activation, gated
from jaxllm.models.rope import Rope, rotate


class Biases(NamedTuple):
    qkv: bool
    output: bool
    mlp: bool


class RotaryStem(Stem):
    def __init__(self, embedding: Table, rope: Rope) -> None:
        self.embedding, self.rope = embedding, rope

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.embedding(ids), self.rope.turns(positions)


class LlamaLayer(Layer):
    def __init__(self, config: Any, dims: Dimensions, biases: Biases, dtype: DTypeLike) -> None:
        hidden, inner, eps = dims.hidden, config.intermediate_size, config.rms_norm_eps
        q, kv = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        gate_up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
        self.dims = dims
        self.attention_norm = RMSNorm("input_layernorm", hidden, eps)
        self.qkv = Linear(hidden, qkv, dtype, bias=biases.qkv)
        self.output = Linear(q, {"self_attn.o_proj": hidden}, dtype, bias=biases.output)
        self.mlp_norm = RMSNorm("post_attention_layernorm", hidden, eps)
        self.gate_up = Linear(hidden, gate_up, dtype, bias=biases.mlp)
        self.down = Linear(inner, {"mlp.down_proj": hidden}, dtype, bias=biases.mlp)
        self.activation = activation("hidden_act", config.hidden_act)

    def __call__(self, x: jax.Array, shared: jax.Array, attend: Attend) -> jax.Array:
        dims = self.dims
        heads = self.qkv(self.attention_norm(x)).reshape(len(x), -1, dims.head_dim)
        q, k, v = jnp.split(heads, [dims.heads, dims.heads + dims.kv_heads], axis=1)
        attended = attend(rotate(q, shared), rotate(k, shared), v)
        x += self.output(attended.reshape(len(x), -1), wide=True)
        return x + self.down(gated(self.gate_up(self.mlp_norm(x)), self.activation), wide=True)


class Llama(Decoder):
    base_prefix = "model."
    layer_prefix = "model.layers.{}."

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        vocab, hidden, heads = config.vocab_size, config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        rope = Rope.from_config(config, head_dim)
        self.dimensions = dims = Dimensions(
            vocab=vocab,
            hidden=hidden,
            heads=heads,
            kv_heads=config.num_key_value_heads or heads,
            head_dim=head_dim,
            mlp_width=2 * config.intermediate_size,
            context=rope.context,
            attention_scale=head_dim**-0.5,
        )
        self.stem = RotaryStem(Table("model.embed_tokens", vocab, hidden, dtype), rope)
        biases, depth = self.biases(config), config.num_hidden_layers
        self.layers = nnx.List([LlamaLayer(config, dims, biases, dtype) for _ in range(depth)])
        self.norm = RMSNorm("model.norm", hidden, config.rms_norm_eps)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else Table("lm_head", vocab, hidden, dtype)

    @staticmethod
    def biases(config: Any) -> Biases:
        return Biases(config.attention_bias, config.attention_bias, config.mlp_bias)
