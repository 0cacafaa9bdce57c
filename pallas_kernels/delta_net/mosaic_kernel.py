"""The kernel of `MosaicDeltaNet`.

A program takes one key head of one single, with all the value heads that share it. So no other
program touches its part of the target, and that may be the source too. It first convolves its
heads' channels into shared memory. Then each matrix in turn passes through its registers.

Mamba-2 may have one key head for all its value heads, which would leave most of a card idle. So
there a program takes one value head. XLA convolves beforehand, in the launch that joins the inputs,
because several programs need the same earlier inputs of Q and K, and one overwrites those.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.delta_net import chunked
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
# This one suits any multiple of 16 columns. The warps divide the rows, so a sum needs them all.
_NARROW_MATRIX = plgpu.Layout.TILED(
    plgpu.Tiling(((32, 16), (8, 16), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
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
    matrices = jax.new_ref(state.matrices.reshape(slots, spec.value_heads, DIM, spec.value_dim))

    def launch(body: Any, programs: int, sums: int, scratch: list[Any], *given: Any) -> jax.Array:
        outputs: jax.Array = mosaic.kernel(target, reduction_bytes=4 * sums)(
            functools.partial(body, spec, conv, matrices),
            out_type=jax.ShapeDtypeStruct((count, spec.value_heads, spec.value_dim), jnp.float32),
            scratch_types=scratch,
            grid=(count * programs,),
            grid_names=("program",),
            kernel_name="delta_net",
        )(singles, *given)
        return outputs

    # As one array, the inputs cost XLA one launch. Apart, each would cost its own.
    if spec.corrects:
        rows = jnp.concatenate(inputs, axis=1, dtype=jnp.float32)
        mixed = plgpu.SMEM((2 + spec.value_heads // spec.key_heads, DIM), jnp.float32)
        outputs = launch(
            _key_head, spec.key_heads, DIM, [mixed], taps.reshape(heads, DIM, -1), rows
        )
    else:
        rows = _convolved(spec, state.conv, taps, inputs, singles[:, SOURCE])
        outputs = launch(_value_head, spec.value_heads, 16 * DIM, [], rows)
        outputs = chunked.with_skip(spec, taps, rows[:, spec.first_value : spec.channels], outputs)
    return outputs, State(*(jax.freeze(each).reshape(slots, -1) for each in (conv, matrices)))


def _convolved(
    spec: DeltaNetSpec, conv: jax.Array, taps: jax.Array, inputs: DeltaNetInputs, sources: jax.Array
) -> jax.Array:
    """Returns for each single its activations, its next `State.conv`, its log decays and betas."""
    kept, slots = spec.conv_width - 1, sources[:, None]
    earlier = conv.reshape(-1, spec.channels)
    window = [
        jnp.where(slots < 0, 0, jnp.take(earlier, sources * kept + n, axis=0, mode="clip"))
        for n in range(kept)
    ]
    window.append(inputs.qkv)
    padding = jnp.zeros((len(sources), -2 * spec.value_heads % 4))  # Rows start on 16 bytes.
    parts = chunked.convolve(spec, taps, window), *window[1:], *inputs[1:], padding
    # Without the barrier, XLA might convolve again after the kernel, and copy all the slots for it.
    rows: jax.Array = lax.optimization_barrier(jnp.concatenate(parts, axis=1, dtype=jnp.float32))
    return rows


def _key_head(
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
        qkv = mixed.at[0], mixed.at[1], mixed.at[2 + member]
        results = matrices.at[target, head], outputs.at[single, head]
        _write_token(spec, _MATRIX, matrix, beta, *qkv, *results)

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


def _value_head(
    spec: DeltaNetSpec, conv: Ref, matrices: Ref, singles: Ref, rows: Ref, outputs: Ref
) -> None:
    """Does what `_key_head` does for one value head, given the rows of `_convolved`."""
    single, head = div_rem(lax.axis_index("program"), spec.value_heads)
    length, source, target = (singles[single, field] for field in (LENGTH, SOURCE, TARGET))
    key_head, pieces = div_rem(head, spec.value_heads // spec.key_heads)[0], spec.channels // DIM

    def channels(first: jax.Array, count: int = DIM) -> Ref:
        return rows.at[single, pl.ds(first, count)]

    @pl.when(length > 0)
    def _() -> None:
        gates = spec.conv_width * spec.channels + head
        log_decay, beta = rows[single, gates], rows[single, gates + spec.value_heads]
        found = matrices.at[jnp.where(source < 0, target, source), head]
        matrix = jnp.where(source < 0, 0, mosaic.load(found, _NARROW_MATRIX)) * jnp.exp(log_decay)
        q, k = (channels((n + key_head) * DIM) for n in (0, spec.key_heads))
        v = channels(spec.first_value + head * spec.value_dim, spec.value_dim)
        results = matrices.at[target, head], outputs.at[single, head]
        _write_token(spec, _NARROW_MATRIX, matrix, beta, q, k, v, *results)

        @pl.loop(head, pieces, step=spec.value_heads)
        def _(piece: jax.Array) -> None:
            for n in range(spec.conv_width - 1):
                x = mosaic.load(channels(((1 + n) * pieces + piece) * DIM), _CHANNELS)
                mosaic.store(conv.at[target, n, piece], x)


def _write_token(
    spec: DeltaNetSpec, layout: Any, matrix: jax.Array, beta: jax.Array, *refs: Ref
) -> None:
    """Takes a decayed matrix [DIM, value_dim] through one token.

    The refs are the token's Q, K and V, and then the places for the matrix and for the output.
    """
    q, k, v, target, output = refs

    def by_row(vector: Ref) -> jax.Array:
        return mosaic.spread(mosaic.load(vector, layout.reduce(1)), matrix.shape, 0, layout)

    keys, wanted = by_row(k), mosaic.load(v, layout.reduce(0))
    if spec.corrects:
        wanted -= (keys * matrix).sum(axis=0)
    matrix += keys * mosaic.spread(beta * wanted, matrix.shape, 1, layout)
    mosaic.store(target, matrix)
    mosaic.store(output, (by_row(q) * matrix).sum(axis=0))


def _unit(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).sum() + EPSILON)
