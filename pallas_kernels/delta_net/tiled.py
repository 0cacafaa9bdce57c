"""The gated delta net with Mosaic GPU kernels for prompts too, so that no step has a loop."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.attention.base import Ints
from pallas_kernels.delta_net import tiled_work
from pallas_kernels.delta_net.base import DeltaNetInputs, DeltaNetSpec, State
from pallas_kernels.delta_net.chunked import convolve
from pallas_kernels.delta_net.mosaic import MosaicDeltaNet
from pallas_kernels.delta_net.tiled_work import TILE, ZEROS


@dataclasses.dataclass(frozen=True)
class TiledDeltaNet(MosaicDeltaNet):
    """Takes the ordered segments a tile of tokens at a time, on the tensor cores.

    XLA convolves all the tokens at once. One kernel solves every tile as far as it can without a
    state, and another takes the states through the tiles. Their operands are rounded to the type of
    Q, K and V, which must have 16 bits. Sums and states are float32.
    """

    def _ordered_size(self, tokens: int) -> int:
        return tiled_work.size(tokens, self.spec.conv_width)

    def _list_ordered(self, work: Ints, segments: Ints, tokens: int) -> None:
        tiled_work.fill(tiled_work.unpack(work, tokens, self.spec.conv_width), segments)

    def _ordered_bytes(self, tokens: int) -> int:
        spec, padded = self.spec, tokens + -tokens % TILE
        activations = 2 * spec.channels + 2 * 2 * spec.key_heads * spec.key_dim
        solved = spec.value_heads * ((3 if spec.corrects else 1) * 2 * TILE + 3 * 4)
        outputs = 4 * spec.value_heads * spec.value_dim
        return padded * (activations + solved + outputs)

    def _run_ordered(
        self, state: State, taps: jax.Array, inputs: DeltaNetInputs, listed: jax.Array
    ) -> tuple[jax.Array, State]:
        from pallas_kernels.delta_net import solve_kernel, walk_kernel

        spec, tokens = self.spec, len(inputs.qkv)
        work = tiled_work.unpack(listed, tokens, spec.conv_width)
        mixed = _convolve(spec, state.conv, taps, inputs.qkv, work.earlier)
        gates = jnp.pad(jnp.concatenate(inputs[1:], axis=1), ((0, len(mixed) - tokens), (0, 0)))
        gates = gates.T.reshape(2, spec.value_heads, -1)
        solved = solve_kernel.solve(spec, work, mixed, gates, self.target)
        given = inputs.qkv, mixed, solved, gates, taps
        outputs, state = walk_kernel.walk(spec, work, state, *given, self.target)
        return outputs[:tokens], state


def _convolve(
    spec: DeltaNetSpec, conv: jax.Array, taps: jax.Array, qkv: jax.Array, earlier: jax.Array
) -> jax.Array:
    """Returns the activations [padded, channels], given `State.conv` and `TiledWork.earlier`."""
    tokens, channels = qkv.shape

    def inputs_from(origins: jax.Array) -> jax.Array:
        own, saved = (
            jnp.take(table, rows, axis=0, mode="clip")
            for table, rows in ((qkv, origins), (conv.reshape(-1, channels), ZEROS - 1 - origins))
        )
        origins = origins[:, None]
        return jnp.where(origins > ZEROS, own, jnp.where(origins < ZEROS, saved, 0))

    window = [*map(inputs_from, earlier), jnp.pad(qkv, ((0, -tokens % TILE), (0, 0)))]
    return convolve(spec, taps, window).astype(qkv.dtype)
