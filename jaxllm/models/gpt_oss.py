"""gpt-oss, with attention sinks, and experts that have biases and a clamped activation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm._utils.flax import nnx
from jaxllm.models.base import Splits
from jaxllm.models.layers.common import Parameter, weight
from jaxllm.models.layers.experts import ExpertMatrix, ExpertNames, Experts, ExpertSizes
from jaxllm.models.llama import Llama, LlamaLayer, LlamaVariant
from jaxllm.models.parallel.splits import OUTPUTS, Split
from pallas_kernels.experts import ClampedGating, Routes

_NAMES = ExpertNames(
    "mlp.router.weight", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj", transposed=True
)


class ClampedExperts(Experts):
    """Experts whose first matrix has the rows of the gate and of the up projection in turn."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        count = config.num_local_experts
        hidden, inner = config.hidden_size, config.intermediate_size
        sizes = ExpertSizes(count, config.num_experts_per_tok, hidden, inner)
        super().__init__(_NAMES, sizes, jax.nn.sigmoid, dtype, renormalise=True)
        self.alpha, self.limit = getattr(config, "swiglu_alpha", 1.702), config.swiglu_limit
        self.router_bias = Parameter("mlp.router.bias", count)
        bias = functools.partial(weight, dtype=jnp.float32)
        self.gate_up.bias = nnx.data(bias({"mlp.experts.gate_up_proj_bias": count}, 2 * inner))
        self.down.bias = nnx.data(bias({"mlp.experts.down_proj_bias": count}, hidden))

    @property
    def gating(self) -> ClampedGating:
        return ClampedGating(self.alpha, self.limit)

    def mix(self, x: jax.Array, logits: jax.Array) -> jax.Array:
        rows, routes = self.route(x, logits + self.router_bias())
        bias: jax.Array = (self.down.bias[...][routes.choices] * routes.weights[..., None]).sum(1)
        return self.compute(rows, routes) + bias

    def activate(self, gate_up: jax.Array, routes: Routes) -> jax.Array:
        bias = self.gate_up.bias[...].at[routes.tile_experts].get(mode="clip")
        biased = gate_up.reshape(len(bias), routes.tile, -1).astype(jnp.float32) + bias[:, None]
        return self.gating(*jnp.unstack(biased.reshape(len(gate_up), -1, 2), axis=2))

    def splits(self) -> list[tuple[ExpertMatrix, Split]]:
        experts, _, _, inner = self.sizes
        _, (down, split) = super().splits()
        pairs = Split(OUTPUTS, (2 * inner,) * experts, multiple=2 * split.multiple)
        return [(self.gate_up, pairs), (down, split)]


class GptOssLayer(LlamaLayer):
    """A Llama layer with experts, in which each head has a sink."""

    has_sinks = True
    sinks: Parameter

    def extend(self, config: Any, layout: LlamaVariant, dtype: DTypeLike) -> None:
        del self.gate_up, self.down
        self.experts = ClampedExperts(config, dtype)
        self.sinks = Parameter("self_attn.sinks", self.dims.heads)

    def splits(self) -> Splits:
        return [*super().splits(), (self.sinks, Split(OUTPUTS, (self.dims.heads,)))]


class GptOss(Llama):
    """The gpt-oss family, in which every other layer has a short sliding window."""

    model_type = "gpt_oss"
    has_experts = True
    layer_class = GptOssLayer

    def layout(self, config: Any) -> LlamaVariant:
        bias = config.attention_bias
        return LlamaVariant(qkv_bias=bias, output_bias=bias, slides=True)
