"""The kernel of `MosaicDeltaNet`.

A program takes one key head of one single, with all the value heads that share it. So no other
program touches its part of the target, and that may be the source too. It first convolves its
heads' channels into shared memory. Then each matrix in turn passes through its registers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.delta_net.base import (
    EPSILON,
    LENGTH,
    SOURCE,
    TARGET,
    DeltaNetInputs,
    DeltaNetSpec,
    State,
)
from pallas_kernels.delta_net.base import MOSAIC_DIM as DIM
from pallas_kernels.mosaic import plgpu

# Each warp has 32 of a matrix's columns, so a sum over the rows needs no other warp. One access
# covers 128 consecutive bytes in each of four rows, and gives each thread 16 of them.
_MATRIX = plgpu.Layout.TILED(
    plgpu.Tiling(((4, DIM), (4, 32), (4,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1
)
_CHANNELS = mosaic.vector_layout(DIM)


def run_singles(
    spec: DeltaNetSpec,
    state: State,
    taps: jax.Array,
    inputs: DeltaNetInputs,
    singles: jax.Array,
    target: Target,
) -> tuple[jax.Array, State]:
    """Launches the kernel, which implements `XlaDeltaNet.run_singles`."""
    count, slots, heads = len(singles), len(state.conv), spec.channels // DIM
    conv = jax.new_ref(state.conv.reshape(slots, spec.conv_width - 1, heads, DIM))
    matrices = jax.new_ref(state.matrices.reshape(slots, spec.value_heads, DIM, DIM))
    # As one array, the inputs cost XLA one launch. Apart, each would cost its own.
    rows = jnp.concatenate(inputs, axis=1, dtype=jnp.float32)
    outputs: jax.Array = mosaic.kernel(target, reduction_bytes=4 * DIM)(
        functools.partial(_kernel, spec, conv, matrices),
        out_type=jax.ShapeDtypeStruct((count, spec.value_heads, DIM), jnp.float32),
        scratch_types=[plgpu.SMEM((2 + spec.value_heads // spec.key_heads, DIM), jnp.float32)],
        grid=(count * spec.key_heads,),
        grid_names=("program",),
        kernel_name="delta_net",
    )(singles, taps.reshape(heads, DIM, spec.conv_width), rows)
    return outputs, State(*(jax.freeze(each).reshape(slots, -1) for each in (conv, matrices)))


def _kernel(
    spec: DeltaNetSpec,
    conv: Ref,
    matrices: Ref,
    singles: Ref,
    taps: Ref,
    rows: Ref,
    outputs: Ref,
    mixed: Ref,
) -> None:
    """Updates its part of the states, and writes its part of outputs [n, value_heads, DIM].

    Channels come as the heads of Q, K and V, end to end: conv is [slots, conv_width - 1, heads,
    DIM] and taps are [heads, DIM, conv_width]. Each of the n rows has a single's channels, log
    decays and betas. The matrices are [slots, value_heads, DIM, DIM]. `mixed` [2 + group, DIM]
    holds the program's Q, K and each V.
    """
    single, key_head = div_rem(lax.axis_index("program"), spec.key_heads)
    length, source, target = (singles[single, field] for field in (LENGTH, SOURCE, TARGET))
    group = spec.value_heads // spec.key_heads
    # Without a source, the program reads its own target and discards what it finds.
    slot = jnp.where(source < 0, target, source)

    def read(part: Ref, layout: Any) -> jax.Array:
        return jnp.where(source < 0, 0, mosaic.load(part, layout))

    def convolve(head: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """Returns a head's activations [DIM], and the inputs that its next token needs."""
        window = [read(conv.at[slot, n, head], _CHANNELS) for n in range(spec.conv_width - 1)]
        window.append(mosaic.load(rows.at[single, pl.ds(head * DIM, DIM)], _CHANNELS))
        terms = [x * mosaic.load(taps.at[head, :, n], _CHANNELS) for n, x in enumerate(window)]
        total = functools.reduce(jnp.add, terms)
        return total / (1 + jnp.exp(-total)), window[1:]

    def update(member: jax.Array) -> None:
        head = key_head * group + member
        log_decay, beta = (rows[single, spec.channels + at + head] for at in (0, spec.value_heads))
        matrix = read(matrices.at[slot, head], _MATRIX) * jnp.exp(log_decay)
        k = _spread(mosaic.load(mixed.at[1], _MATRIX.reduce(1)), 0)
        v = mosaic.load(mixed.at[2 + member], _MATRIX.reduce(0))
        matrix += k * _spread(beta * (v - (k * matrix).sum(axis=0)), 1)
        mosaic.store(matrices.at[target, head], matrix)
        q = _spread(mosaic.load(mixed.at[0], _MATRIX.reduce(1)), 0)
        mosaic.store(outputs.at[single, head], (q * matrix).sum(axis=0))

    @pl.when(length > 0)
    def _() -> None:
        first_value = 2 * spec.key_heads + key_head * group
        heads = [key_head, spec.key_heads + key_head, *(first_value + n for n in range(group))]
        # No load can pass the barriers around a store, so all the heads are read first.
        (q, k, *values), histories = zip(*map(convolve, heads), strict=True)
        for row, activations in enumerate([_unit(q) * DIM**-0.5, _unit(k), *values]):
            mosaic.store(mixed.at[row], activations)
        for head, history in zip(heads, histories, strict=True):
            for n, x in enumerate(history):
                mosaic.store(conv.at[target, n, head], x)
        pl.loop(0, group)(update)


def _unit(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).sum() + EPSILON)


def _spread(vector: jax.Array, axis: int) -> jax.Array:
    """Broadcasts a vector [DIM] to a matrix [DIM, DIM], in which it lies along `axis`."""
    matrix: jax.Array = plgpu.layout_cast(lax.broadcast_in_dim(vector, (DIM, DIM), [axis]), _MATRIX)
    return matrix
