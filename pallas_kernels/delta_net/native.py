"""The gated delta net on the CPU, through the C++ kernels in `pallas_kernels/native`."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.delta_net.base import EPSILON, DeltaNet, DeltaNetInputs, State
from pallas_kernels.delta_net.chunked import with_skip
from pallas_kernels.native.calls import call, floats


@dataclasses.dataclass(frozen=True)
class NativeDeltaNet(DeltaNet):
    """Updates each state in place, a token at a time. So its order is always fixed."""

    def run(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, work: jax.Array
    ) -> tuple[jax.Array, State]:
        spec, work, qkv = self.spec, work.reshape(-1, 4), inputs.qkv.astype(jnp.float32)
        sizes = {"key_heads": spec.key_heads, "key_dim": spec.key_dim, "corrects": spec.corrects}
        results = floats(*state.conv.shape), floats(*qkv.shape)
        conv, mixed = call(
            "convolve", results, state.conv, work, qkv, taps.T, updates=True, eps=EPSILON, **sizes
        )
        results = floats(*state.matrices.shape), floats(len(qkv), spec.value_heads, spec.value_dim)
        arrays = state.matrices, work, mixed, inputs.log_decay, inputs.beta
        matrices, outputs = call("delta_rule", results, *arrays, updates=True, **sizes)
        return with_skip(spec, taps, mixed[:, spec.first_value :], outputs), State(conv, matrices)
