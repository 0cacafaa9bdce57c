"""Mamba-2, which stands in a recurrent layer in place of attention."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.errors import invalid, unsupported
from jaxllm.models.layers.common import Linear, Module, Parameter, RMSNorm
from jaxllm.models.layers.context import ForwardContext
from jaxllm.models.parallel.placement import AXIS
from jaxllm.models.parallel.splits import INPUTS, OUTPUTS, Split
from pallas_kernels.delta_net import DeltaNetInputs, DeltaNetSpec


class MambaFields(NamedTuple):
    """Names the fields in which a family's configuration has each of Mamba's settings."""

    heads: str
    head_dim: str
    groups: str  # The heads of a group share their B and C.
    state_size: str
    conv_width: str
    conv_bias: str
    bias: str  # That of both projections.
    activation: str
    eps: str


class GroupedRMSNorm(RMSNorm):
    """Normalises each of several equal groups of the width by itself."""

    def __init__(self, name: str, width: int, eps: float, groups: int) -> None:
        super().__init__(name, width, eps)
        self.groups, self.size = groups, width // groups

    def __call__(self, x: jax.Array) -> jax.Array:
        """Normalises float32 x [tokens, width], or one shard's part of that."""
        tokens, width = x.shape
        if not self.total or width >= self.size:
            unit = self.ops.rms_norm(x.reshape(tokens, -1, self.size), None, self.eps)
            return unit.reshape(x.shape) * self.gain
        # Several shards have parts of one group. Each adds its sum to that group's column.
        is_own = jnp.arange(self.groups) == lax.axis_index(AXIS) * width // self.size
        sums = self.total(jnp.where(is_own, (x * x).sum(axis=1, keepdims=True), 0), jnp.float32)
        square = jnp.where(is_own, sums, 0).sum(axis=1, keepdims=True) / self.size
        return x * lax.rsqrt(square + self.eps) * self.gain


class Mamba2(Module):
    """Projects an output gate z, the recurrence's x, B and C, and a time step, all at once."""

    def __init__(self, name: str, config: Any, fields: MambaFields, dtype: DTypeLike) -> None:
        """Declares the tensors under `name`."""
        given: Any = MambaFields(*(getattr(config, field) for field in fields))
        heads, groups, hidden = given.heads, given.groups, config.hidden_size
        if given.activation not in ("silu", "swish"):
            raise unsupported(fields.activation, given.activation, "Recurrent layers need silu.")
        if groups < 1 or heads % groups:
            raise invalid(fields.groups, groups, f"divide the {heads} heads")
        self.state_size, self.head_dim = given.state_size, given.head_dim
        self.step_limits = _step_limits(config.time_step_limit)
        values = heads * self.head_dim
        channels = values + 2 * groups * self.state_size
        parts = {f"{name}.in_proj": values + channels + heads}
        self.projection = Linear(hidden, parts, dtype, bias=given.bias)
        self.taps = Parameter(f"{name}.conv1d.weight", channels, given.conv_width)
        self.taps.weight.set_metadata("stacked", ("", channels))  # It is [channels, 1, width].
        self.conv_bias = Parameter(f"{name}.conv1d.bias", channels) if given.conv_bias else None
        self.log_rate = Parameter(f"{name}.A_log", heads)
        self.step_bias = Parameter(f"{name}.dt_bias", heads)
        self.skip = Parameter(f"{name}.D", heads)
        self.norm = GroupedRMSNorm(f"{name}.norm", values, given.eps, groups)
        self.output = Linear(values, {f"{name}.out_proj": hidden}, dtype, bias=given.bias)

    @property
    def spec(self) -> DeltaNetSpec:
        """The sizes that the weights have, which may be those of one shard."""
        (channels, width), (heads,) = (p.weight.get_value().shape for p in (self.taps, self.skip))
        groups = (channels - heads * self.head_dim) // (2 * self.state_size)
        return DeltaNetSpec(groups, heads, self.state_size, self.head_dim, width, corrects=False)

    def __call__(self, x: jax.Array, context: ForwardContext) -> jax.Array:
        """Maps x [tokens, hidden] to float32 of the same shape."""
        z, *xbc, step = lax.split(self.projection(x), self._sections(), 1)
        step = jax.nn.softplus(step.astype(jnp.float32) + self.step_bias())
        step = jnp.clip(step, *self.step_limits).astype(jnp.float32)
        log_decay = (-jnp.exp(self.log_rate()) * step).astype(jnp.float32)
        # C, B and x are the delta net's Q, K and V, so their order is reversed.
        inputs = DeltaNetInputs(jnp.concatenate(xbc[::-1], 1), log_decay, step)
        read = context.delta_net(self._all_taps(), inputs).reshape(z.shape)
        return self.merge_heads(self.norm(read * jax.nn.silu(z.astype(jnp.float32))), self.output)

    def _sections(self) -> tuple[int, ...]:
        """Returns the widths of z, x, B, C and the time step."""
        spec = self.spec
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        return values, values, keys, keys, spec.value_heads

    def _all_taps(self) -> jax.Array:
        """Joins the convolution's weights, its bias and the skips, as the delta net takes them."""
        spec = self.spec
        bias = self.conv_bias() if self.conv_bias else jnp.zeros(spec.channels)
        skips = jnp.pad(self.skip().repeat(self.head_dim), (0, spec.first_value))
        columns = jnp.column_stack([self.taps(), bias, skips]).astype(jnp.float32)
        return jnp.concatenate(lax.split(columns, self._sections()[1:-1])[::-1])

    def splits(self) -> list[tuple[Module, Split]]:
        """Divides the heads among shards. Those that share a group each have its B and C."""
        sections, whole = self._sections(), (1, 1, self.state_size, self.state_size, 1)
        channels = Split(OUTPUTS, sections[1:-1], whole[1:-1])
        heads = Split(OUTPUTS, sections[-1:])
        return [
            (self.projection, Split(OUTPUTS, sections, whole)),
            *((each, channels) for each in (self.taps, self.conv_bias) if each),
            *((each, heads) for each in (self.log_rate, self.step_bias, self.skip)),
            (self.norm, Split(OUTPUTS, sections[:1])),
            (self.output, Split(INPUTS, sections[:1])),
        ]


def _step_limits(given: Any) -> tuple[float | None, float | None]:
    """Returns the least and the greatest time step. None stands for one that limits nothing."""
    limits = given or (0.0, math.inf)
    if len(limits) != 2 or not limits[0] <= limits[1]:
        raise invalid("time_step_limit", given, "be the least time step and then the greatest")
    return limits[0] if limits[0] > 0 else None, limits[1] if limits[1] < math.inf else None
