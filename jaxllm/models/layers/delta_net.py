"""The gated delta net, which stands in a recurrent layer in place of attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.errors import invalid, unsupported
from jaxllm.models.layers.common import Linear, Module, Parameter, RMSNorm
from jaxllm.models.layers.context import ForwardContext
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.delta_net import DeltaNetInputs, DeltaNetSpec

_NAME = "linear_attn"


class GatedDeltaNet(Module):
    """Projects Q, K and V, an output gate z, a write strength b and a decay a, all at once."""

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
        if config.hidden_act not in ("silu", "swish"):
            raise unsupported("hidden_act", config.hidden_act, "Recurrent layers need silu.")
        if heads % key_heads:
            raise invalid("linear_num_value_heads", heads, f"be a multiple of {key_heads}")
        self.key_dim, self.value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        values = heads * self.value_dim
        channels = 2 * key_heads * self.key_dim + values
        parts = {f"{_NAME}.{name}": n for name, n in self.parts(channels, values, heads).items()}
        self.projection = Linear(config.hidden_size, parts, dtype)
        self.taps = Parameter(f"{_NAME}.conv1d.weight", channels, config.linear_conv_kernel_dim)
        self.taps.weight.set_metadata("stacked", ("", channels))  # It is [channels, 1, width].
        self.log_rate = Parameter(f"{_NAME}.A_log", heads)
        self.step_bias = Parameter(f"{_NAME}.dt_bias", heads)
        self.norm = RMSNorm(f"{_NAME}.norm", self.value_dim, config.rms_norm_eps)
        self.output = Linear(values, {f"{_NAME}.out_proj": config.hidden_size}, dtype)

    def parts(self, channels: int, values: int, heads: int) -> dict[str, int]:
        return {
            "in_proj_qkv": channels,
            "in_proj_z": values,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }

    @property
    def spec(self) -> DeltaNetSpec:
        """The sizes that the weights have, which may be those of one shard."""
        (channels, width), (heads,) = (
            p.weight.get_value().shape for p in (self.taps, self.log_rate)
        )
        key_heads = (channels - heads * self.value_dim) // (2 * self.key_dim)
        return DeltaNetSpec(key_heads, heads, self.key_dim, self.value_dim, width)

    def __call__(self, x: jax.Array, context: ForwardContext) -> jax.Array:
        """Maps float32 x [tokens, hidden] to the same."""
        qkv, *gates = self.cut(self.projection(x))
        z, b, a = (each.astype(jnp.float32) for each in gates)
        log_decay = -jnp.exp(self.log_rate()) * jax.nn.softplus(a + self.step_bias())
        taps, log_decay = self.taps().astype(jnp.float32), log_decay.astype(jnp.float32)
        read = context.delta_net(taps, DeltaNetInputs(qkv, log_decay, jax.nn.sigmoid(b)))
        return self.merge_heads(self.norm(read).reshape(z.shape) * jax.nn.silu(z), self.output)

    def cut(self, projected: jax.Array) -> list[jax.Array]:
        """Cuts the projection [tokens, all] into Q, K and V together, z, b and a."""
        return list(lax.split(projected, self.projection.widths, 1))

    def splits(self) -> list[tuple[Module, Split]]:
        """Divides the key heads among shards, each with its value heads."""
        spec = self.spec
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        heads = Split(OUTPUTS, (spec.value_heads,))
        return [
            (self.projection, Split(OUTPUTS, self.sections(keys, values))),
            (self.taps, Split(OUTPUTS, (keys, keys, values))),
            (self.log_rate, heads),
            (self.step_bias, heads),
            (self.output, Split(INPUTS, (values,))),
        ]

    def sections(self, keys: int, values: int) -> tuple[int, ...]:
        return keys, keys, values, *self.projection.widths[1:]


class GroupedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's, whose projections hold all that belongs to one key head together."""

    def parts(self, channels: int, values: int, heads: int) -> dict[str, int]:
        return {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}

    def cut(self, projected: jax.Array) -> list[jax.Array]:
        spec, tokens = self.spec, len(projected)
        parts = lax.split(projected, self.projection.widths, 1)
        qkvz, ba = (part.reshape(tokens, spec.key_heads, -1) for part in parts)
        q, k, vz = jnp.split(qkvz, [spec.key_dim, 2 * spec.key_dim], 2)
        pieces = q, k, *jnp.split(vz, 2, 2), *jnp.split(ba, 2, 2)
        *qkv, z, b, a = (piece.reshape(tokens, -1) for piece in pieces)
        return [jnp.concatenate(qkv, 1), z, b, a]

    def sections(self, keys: int, values: int) -> tuple[int, ...]:
        return self.projection.widths
