"""The second kernel of `TiledDeltaNet`, which takes the states through the solved tiles.

A matrix's columns do not depend on each other. So a program takes some columns of one value head
through the segments of one queue, in order, and holds them in registers during each segment.
`solve_kernel.py` has the formulas.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.delta_net.base import LENGTH, SKIP, SOURCE, START, TARGET, DeltaNetSpec, State
from pallas_kernels.delta_net.base import MOSAIC_DIM as DIM
from pallas_kernels.delta_net.solve_kernel import Solved, count_squares
from pallas_kernels.delta_net.tiled_work import QUEUES, TILE, TiledWork
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.copies import Copies, copies_for
from pallas_kernels.mosaic.product import Product

_ROWS_AT_ONCE = 8


def _columns(spec: DeltaNetSpec) -> int:
    """Returns how many columns a program takes.

    With 32 value heads of 128, a lone prompt then has 128 programs, about one for each core.
    """
    return 16 if spec.value_dim % 32 else 32


def walk(
    spec: DeltaNetSpec,
    work: TiledWork[jax.Array],
    state: State,
    qkv: jax.Array,
    mixed: jax.Array,
    solved: Solved,
    gates: jax.Array,
    taps: jax.Array,
    target: Target,
) -> tuple[jax.Array, State]:
    """Returns the outputs [padded, value_heads, value_dim], and the updated states.

    The convolution has turned qkv [tokens, channels] into mixed [padded, channels]. The gates are
    those of `solve`.
    """
    padded, slots, dtype = len(mixed), len(state.conv), mixed.dtype
    conv = jax.new_ref(state.conv.reshape(slots, -1, spec.channels))
    matrices = jax.new_ref(state.matrices.reshape(slots, spec.value_heads, DIM, spec.value_dim))
    width, values = _columns(spec), spec.value_heads * spec.value_dim
    squares = count_squares(spec) * TILE, TILE
    # One stage leaves room for a second program on a core, and fits the 99 KiB of an L4.
    copies = copies_for(target, 1, 4)
    outputs: jax.Array = mosaic.kernel(target)(
        functools.partial(_kernel, spec, Product(dtype, 4, target), copies, conv, matrices),
        out_type=jax.ShapeDtypeStruct((padded, values), jnp.float32),
        scratch_types=[
            mosaic.swizzled((TILE, DIM), dtype, 64),
            mosaic.swizzled((TILE, DIM), dtype, 64),
            mosaic.swizzled((TILE, width), dtype, width),
            None if target.is_turing else mosaic.swizzled(squares, dtype, 64),
            mosaic.swizzled((DIM, width), dtype, width),
            plgpu.SMEM((TILE, width), jnp.float32),
            *copies.scratch_types(),
        ],
        grid=(QUEUES * values // width,),
        grid_names=("program",),
        kernel_name="delta_net_walk",
    )(work.segments, work.edges, qkv, mixed, *solved, *([] if spec.corrects else [gates, taps]))
    state = State(*(jax.freeze(each).reshape(slots, -1) for each in (conv, matrices)))
    return outputs.reshape(padded, -1, spec.value_dim), state


@dataclasses.dataclass(frozen=True)
class _Shared:
    """A program's shared memory. The first four are copies of a tile's inputs."""

    q: Ref  # [TILE, DIM]
    k: Ref  # [TILE, DIM]
    v: Ref  # [TILE, width]
    squares: Ref | None  # A tile's. A T4 has no room, and reads them where they lie.
    operand: Ref  # [DIM, width]: a result passes through here to be the right of a product.
    outputs: Ref  # [TILE, width]


def _kernel(
    spec: DeltaNetSpec,
    product: Product,
    copies: Copies,
    conv: Ref,
    matrices: Ref,
    segments: Ref,
    edges: Ref,
    qkv: Ref,
    mixed: Ref,
    unit: Ref,
    squares: Ref,
    totals: Ref,
    *rest: Ref,
) -> None:
    """Updates its part of the states, and writes its part of outputs [padded, all the columns].

    conv is [slots, conv_width - 1, channels], and matrices are [slots, value_heads, DIM,
    value_dim]. The rest are Mamba-2's gates and taps, then the outputs, and then shared memory.
    """
    given: Any = (None, None, *rest) if spec.corrects else rest
    gates, taps, outputs, *buffers = given
    width, count = _columns(spec), count_squares(spec)
    strips = spec.value_heads * spec.value_dim // width
    shared, scratch, stage = _Shared(*buffers[:6]), list(buffers[6:]), jnp.int32(0)
    queue, strip = div_rem(lax.axis_index("program"), strips)
    head, part = div_rem(strip, spec.value_dim // width)
    key_head = div_rem(head, spec.value_heads // spec.key_heads)[0]
    columns = pl.ds(part * width, width)

    def squares_of(tile: jax.Array) -> Ref:
        return squares.at[pl.ds((tile * spec.value_heads + head) * count * TILE, count * TILE)]

    def fetch(tile: jax.Array) -> None:
        tokens, values = pl.ds(tile * TILE, TILE), spec.first_value + strip * width
        block = (
            (unit.at[tokens, pl.ds(key_head * DIM, DIM)], shared.q),
            (unit.at[tokens, pl.ds((spec.key_heads + key_head) * DIM, DIM)], shared.k),
            (mixed.at[tokens, pl.ds(values, width)], shared.v),
            *([] if shared.squares is None else [(squares_of(tile), shared.squares)]),
        )
        copies.reuse()
        copies.start(scratch, stage, block)

    def operand(value: jax.Array) -> Ref:
        target = shared.operand.at[: len(value)]
        mosaic.store(target, value.astype(product.dtype))
        return target

    def advance(start: jax.Array, end: jax.Array, tile: jax.Array, state: jax.Array) -> jax.Array:
        """Takes state [DIM, width] through those of tokens [start, end) that are in a tile."""
        base, zeros = tile * TILE, product.full((TILE, width), 0)
        low, high = jnp.maximum(start - base, 0), jnp.minimum(end - base, TILE)
        total = mosaic.load(totals.at[head, pl.ds(base, TILE)], product.result.reduce(1))
        last_total = totals[head, base + high - 1]
        before = operand(state)
        copies.wait(scratch, stage, stage)
        *recalled, seen = (
            product.add(zeros, mosaic.load(each, product.left), before)
            for each in ((shared.k, shared.q) if spec.corrects else (shared.q,))
        )
        # The rest of the inputs go to registers, so that the next tile's can be on their way.
        v = mosaic.load(shared.v, product.result).astype(jnp.float32)
        keys = mosaic.load(shared.k.transpose((1, 0)), product.left)
        own = squares_of(tile) if shared.squares is None else shared.squares
        *mixings, scores = (
            mosaic.load(own.at[n * TILE : (n + 1) * TILE], product.left) for n in range(count)
        )
        fetch_next = functools.partial(pl.when(base + TILE < end), lambda: fetch(tile + 1))
        if not product.target.is_turing:
            fetch_next()

        row = product.iota((TILE, width), 0)
        live = (low <= row) & (row < high) & (product.spread(total, row) < jnp.inf)
        first_kept = product.spread(jnp.exp(total), row)
        if spec.corrects:
            wanted = operand(jnp.where(live, v - first_kept * recalled[0], 0))
            mixing, remainder = mixings
            u = product.add(product.add(zeros, remainder, wanted), mixing, wanted)
            result = first_kept * seen
        else:
            beta = mosaic.load(gates.at[1, head, pl.ds(base, TILE)], product.result.reduce(1))
            u = jnp.where(live, product.spread(beta, row) * v, 0)
            skip = taps[spec.first_value + strip * width, taps.shape[1] + SKIP]
            result = first_kept * seen + skip * v
        result = product.add(result, scores, operand(u))
        target = outputs.at[pl.ds(base, TILE), pl.ds(strip * width, width)]
        _store_rows(target, result, low, high, shared.outputs)
        written = jnp.where(live, u * product.spread(jnp.exp(last_total - total), row), 0)
        state = product.add(state * jnp.exp(last_total), keys, operand(written))
        if product.target.is_turing:  # Its copies pass through registers, which are free only now.
            fetch_next()
        return state

    @pl.loop(edges[queue], edges[queue + 1])
    def _(index: jax.Array) -> None:
        start, length, source, target = (
            segments[index, n] for n in (START, LENGTH, SOURCE, TARGET)
        )
        first, last = (div_rem(token, TILE)[0] for token in (start, start + length - 1))
        fetch(first)
        # A queue's programs take DIM channels each, in turn. One round is nearly always enough.
        for taken in range(0, spec.channels // DIM, strips):
            channel, segment = (taken + strip) * DIM, (start, length, source, target)
            keep = functools.partial(_keep_inputs, conv, qkv, pl.ds(channel, DIM), *segment)
            pl.when(channel < spec.channels)(keep)
        state = lax.cond(
            source < 0,
            lambda: product.full((DIM, width), 0),
            lambda: mosaic.load(matrices.at[source, head, :, columns], product.result),
        )
        step = functools.partial(advance, start, start + length)
        state = lax.fori_loop(first, last + 1, step, state)
        mosaic.store(matrices.at[target, head, :, columns], state)


def _keep_inputs(conv: Ref, qkv: Ref, channels: Any, *segment: jax.Array) -> None:
    """Leaves a segment's last inputs in its target. A short one keeps some of its source's."""
    (start, length, source, target), kept = segment, conv.shape[1]
    slot, layout, history = jnp.where(source < 0, target, source), mosaic.vector_layout(DIM), []
    for n in range(kept):
        offset = length - kept + n
        own = mosaic.load(qkv.at[start + jnp.maximum(offset, 0), channels], layout)
        saved = mosaic.load(conv.at[slot, jnp.minimum(n + length, kept - 1), channels], layout)
        history.append(jnp.where(offset < 0, jnp.where(source < 0, 0, saved), own))
    for n, x in enumerate(history):
        mosaic.store(conv.at[target, n, channels], x)


def _store_rows(
    target: Ref, value: jax.Array, low: jax.Array, high: jax.Array, buffer: Ref
) -> None:
    """Writes rows [low, high) of value [TILE, width]. The others belong to other segments."""
    width = value.shape[1]
    pl.when(high - low == TILE)(lambda: mosaic.store(target, value))

    @pl.when(high - low < TILE)
    def _() -> None:
        # Mosaic has no masked store, so the rows are copied from shared memory.
        mosaic.store(buffer, value)
        blocks, rest = div_rem(high - low, _ROWS_AT_ONCE)

        @pl.loop(0, blocks)
        def _(block: jax.Array) -> None:
            rows = pl.ds(low + block * _ROWS_AT_ONCE, _ROWS_AT_ONCE)
            layout = plgpu.Layout.WG_STRIDED((_ROWS_AT_ONCE, width), vec_size=width // 16)
            mosaic.store(target.at[rows], mosaic.load(buffer.at[rows], layout))

        @pl.loop(high - rest, high)
        def _(row: jax.Array) -> None:
            mosaic.store(target.at[row], mosaic.load(buffer.at[row], mosaic.vector_layout(width)))
