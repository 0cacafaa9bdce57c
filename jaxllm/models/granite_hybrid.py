"""Granite 4, whose layers have Mamba-2 or attention, and a shared MLP with or without experts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.errors import unsupported
from jaxllm.models.base import ModelDims, Splits, attention_splits
from jaxllm.models.granite import EXPERTS, Granite, GraniteInputEmbedding, GraniteLayer
from jaxllm.models.layers.common import Embedding, GatedMLP, Linear, activation
from jaxllm.models.layers.context import CacheSpec
from jaxllm.models.layers.experts import Experts, ExpertSizes
from jaxllm.models.layers.mamba import Mamba2, MambaFields
from jaxllm.models.llama import LlamaVariant, RotaryInputEmbedding
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from jaxllm.models.rope import RotaryEmbedding

_MAMBA = MambaFields(
    heads="mamba_n_heads",
    head_dim="mamba_d_head",
    groups="mamba_n_groups",
    state_size="mamba_d_state",
    conv_width="mamba_d_conv",
    conv_bias="mamba_conv_bias",
    bias="mamba_proj_bias",
    activation="hidden_act",
    eps="rms_norm_eps",
)


class UnturnedInputEmbedding(GraniteInputEmbedding):
    """Rotates every token by nothing. So attention keeps the kernels that also rotate."""

    def __call__(self, ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any]:
        return super().__call__(ids, jnp.zeros_like(positions))


class SharedMLP(GatedMLP):
    """The MLP that every token goes through. One tensor holds its gate and its up projection."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        hidden, inner = config.hidden_size, config.shared_intermediate_size
        self.gate_up = Linear(hidden, {"shared_mlp.input_linear": 2 * inner}, dtype)
        self.down = Linear(inner, {"shared_mlp.output_linear": hidden}, dtype)
        self.activation = activation("hidden_act", config.hidden_act)

    def splits(self) -> list[tuple[Linear, Split]]:
        half = (self.gate_up.widths[0] // 2,)
        return [(self.gate_up, Split(OUTPUTS, half * 2)), (self.down, Split(INPUTS, half))]


class ExpertsAndSharedMLP(Experts):
    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        self.shared = SharedMLP(config, dtype)
        counts = config.num_local_experts, config.num_experts_per_tok
        sizes = ExpertSizes(*counts, config.hidden_size, config.intermediate_size)
        super().__init__(EXPERTS, sizes, self.shared.activation, dtype, renormalise=True)

    def mix(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        return self.ops.add(super().mix(x, logits), self.shared(x))

    def splits(self) -> list[tuple[Any, Split]]:
        return [*super().splits(), *self.shared.splits()]


class GraniteHybridLayer(GraniteLayer):
    mamba: Mamba2 | None = None  # It takes attention's place.

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        super().extend(config, layout, dtype)
        del self.gate_up, self.down
        if config.num_local_experts:
            self.experts = ExpertsAndSharedMLP(config, dtype)
        else:
            self.shared_mlp = SharedMLP(config, dtype)

    def use_mamba(self, config: Any, dtype: DTypeLike) -> None:
        del self.qkv, self.output
        self.mamba = Mamba2("mamba", config, _MAMBA, dtype)

    def attention(self, x: jax.Array, turns: jax.Array, attend: Any) -> jax.Array:
        return self.mamba(x, attend) if self.mamba else super().attention(x, turns, attend)

    def mlp(self, x: jax.Array) -> jax.Array:
        return self.site("mlp", (self.experts or self.shared_mlp)(x))

    def cache_spec(self, dims: ModelDims) -> CacheSpec:
        return self.mamba.spec if self.mamba else super().cache_spec(dims)

    def splits(self) -> Splits:
        mlp = (self.experts or self.shared_mlp).splits()
        if self.mamba:
            return [*self.mamba.splits(), *mlp]
        return [*attention_splits(self.dims, self.qkv, self.output), *mlp]


class GraniteMoeHybrid(Granite):
    """The Granite 4 family. Some of its models have neither experts nor Mamba."""

    model_type = "granitemoehybrid"
    has_experts = True
    layer_class = GraniteHybridLayer
    layers: nnx.List[GraniteHybridLayer]  # type: ignore[assignment]

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        if set(kinds := config.layer_types) - {"linear_attention"} != {"full_attention"}:
            rule = "They can be mamba or attention, and one must be the latter."
            raise unsupported("layer_types", sorted(set(kinds)), rule)
        super().__init__(config, dtype)
        width = 2 * config.shared_intermediate_size
        self.dimensions = dataclasses.replace(self.dimensions, mlp_width=width)
        for layer, kind in zip(self.layers, kinds, strict=True):
            if kind == "linear_attention":
                layer.use_mamba(config, dtype)

    def layout(self, config: Any) -> LlamaVariant:
        return LlamaVariant(qkv_bias=config.attention_bias, output_bias=config.attention_bias)

    def build_stem(self, config: Any, embedding: Embedding, head_dim: int) -> RotaryInputEmbedding:
        if (kind := config.position_embedding_type) == "rope":
            return super().build_stem(config, embedding, head_dim)
        if kind not in (None, "nope"):
            raise unsupported("position_embedding_type", kind, "It can be rope or nope.")
        plain = {"rope_type": "default", "rope_theta": 1.0}
        rope = RotaryEmbedding.read(plain, config.max_position_embeddings, head_dim)
        return UnturnedInputEmbedding(embedding, rope, config.embedding_multiplier)
