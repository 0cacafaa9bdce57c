"""The first kernel of `TiledDeltaNet`, which does all that does not depend on a state.

A program takes one tile of one value head. Let S be the state before a segment's first token in the
tile, and `total` the sum of the log decays from there to each token. As in `chunked.py`, the tokens
then write outer(k, u) to the state, where

    u = mixing @ (v - exp(total) * (k @ S))
    outputs = exp(total) * (q @ S) + scores @ u

`mixing` and `scores` are [TILE, TILE], with a lower triangle for each segment and zeros elsewhere.
Without the correction there is no `mixing`, since u is beta * v.

A product with zero does not stop a NaN. So a token that is not finite, and each later one of its
segment, gets zeros in both matrices and NaN as its total.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.delta_net.base import EPSILON, DeltaNetSpec
from pallas_kernels.delta_net.base import MOSAIC_DIM as DIM
from pallas_kernels.delta_net.tiled_work import TILE, TiledWork
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.product import Product

_SQUARE = TILE, TILE


def _rows(width: int) -> Any:
    """Returns a layout in which four threads share a row, and each reads 16 or 8 bytes at once."""
    strip = 16 if width % 32 else 32
    tiling = plgpu.Tiling(((32, strip), (8, strip), (strip // 4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def count_squares(spec: DeltaNetSpec) -> int:
    """Returns how many of `Solved.squares` each tile of each value head has."""
    return 3 if spec.corrects else 1


class Solved(NamedTuple):
    """What the second kernel needs of the tiles that are used."""

    unit: jax.Array  # [padded, 2 * key_heads * DIM]: Q with the scale of the output, and K.
    # [tiles * value_heads * 3 * TILE, TILE]: `mixing`, what rounding took from it, and `scores`.
    # Where keys repeat, the terms of a row of `mixing` nearly cancel, and bfloat16 alone would
    # leave errors of a fifth of the output. Without the correction, it holds only `scores`.
    squares: jax.Array
    totals: jax.Array  # [value_heads, padded]


def solve(
    spec: DeltaNetSpec,
    work: TiledWork[jax.Array],
    mixed: jax.Array,
    gates: jax.Array,
    target: Target,
) -> Solved:
    """Launches the kernel on activations [padded, channels] and gates [2, value_heads, padded].

    The gates are the log decays and the betas.
    """
    padded, dtype = len(mixed), mixed.dtype
    results = mosaic.kernel(target)(
        functools.partial(_kernel, spec, Product(dtype, 4, target)),
        out_type=(
            jax.ShapeDtypeStruct((padded, 2 * spec.key_heads * DIM), dtype),
            jax.ShapeDtypeStruct((padded * spec.value_heads * count_squares(spec), TILE), dtype),
            jax.ShapeDtypeStruct((spec.value_heads, padded), jnp.float32),
        ),
        scratch_types=[
            mosaic.swizzled((2, TILE, DIM), dtype, 64),
            mosaic.swizzled((3, *_SQUARE), jnp.float16, 64) if spec.corrects else None,
            plgpu.SMEM((TILE,), jnp.float32),
        ],
        grid=(padded // TILE * spec.value_heads,),
        grid_names=("program",),
        kernel_name="delta_net_solve",
    )(work.used, work.starts, mixed, gates)
    return Solved(*results)


def _kernel(
    spec: DeltaNetSpec,
    product: Product,
    used: Ref,
    starts: Ref,
    mixed: Ref,
    gates: Ref,
    unit: Ref,
    squares: Ref,
    totals: Ref,
    qk: Ref,
    operands: Ref,
    vector: Ref,
) -> None:
    """Writes its part of `Solved`. The last three arguments are shared memory."""
    program = lax.axis_index("program")
    tile, head = div_rem(program, spec.value_heads)
    key_head, member = div_rem(head, spec.value_heads // spec.key_heads)
    tokens = pl.ds(tile * TILE, TILE)
    by_row, by_column = product.result.reduce(1), product.result.reduce(0)

    def read(first: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
        """Returns a head's activations [TILE, width], and their squared lengths [TILE]."""
        x = mosaic.load(mixed.at[tokens, pl.ds(first, width)], _rows(width)).astype(jnp.float32)
        return x, (x * x).sum(axis=1)

    def normalise(which: int, scale: float) -> jax.Array:
        """Writes Q or K, with zeros for a token that is not finite. Returns the squared lengths."""
        channel_head = which * spec.key_heads + key_head
        x, squared = read(channel_head * DIM, DIM)
        lengths = plgpu.layout_cast(lax.broadcast_in_dim(squared, x.shape, [0]), _rows(DIM))
        x = x * (scale * lax.rsqrt(lengths + EPSILON)) if spec.corrects else x
        x = jnp.where(lengths < jnp.inf, x, 0)
        rounded, target = x.astype(unit.dtype), unit.at[tokens, pl.ds(channel_head * DIM, DIM)]
        mosaic.store(qk.at[which], rounded)
        pl.when(member == 0)(lambda: mosaic.store(target, rounded))
        return squared

    def across(columns: jax.Array) -> jax.Array:
        array: jax.Array = plgpu.layout_cast(
            lax.broadcast_in_dim(columns, _SQUARE, [1]), product.result
        )
        return array

    def with_keys(which: int) -> jax.Array:
        return product.add(product.full(_SQUARE, 0), qk.at[which], qk.at[1], transposed=True)

    def write(which: int, square: jax.Array) -> None:
        target = squares.at[pl.ds((count_squares(spec) * program + which) * TILE, TILE)]
        mosaic.store(target, square.astype(squares.dtype))

    @pl.when(used[tile] > 0)
    def _() -> None:
        squared = read(spec.first_value + head * spec.value_dim, spec.value_dim)[1]
        mosaic.store(vector, squared + normalise(0, DIM**-0.5) + normalise(1, 1.0))
        log_decay, beta = (mosaic.load(gates.at[n, head, tokens], by_column) for n in (0, 1))
        finite = mosaic.load(vector, by_column) + log_decay * log_decay + beta * beta < jnp.inf
        row, column = product.iota(_SQUARE, 0), product.iota(_SQUARE, 1)
        first = product.spread(mosaic.load(starts.at[tokens], by_row) - tile * TILE, row)
        seen = (first <= column) & (column <= row)
        total = jnp.where(seen, across(jnp.where(finite, log_decay, jnp.nan)), 0).sum(axis=1)
        mosaic.store(totals.at[head, tokens], total)
        mosaic.store(vector, total)

        # What is left of token j's write at token i. A NaN fails the comparison.
        decayed = product.spread(total, row) - across(mosaic.load(vector, by_column))
        kept = jnp.where(seen & (decayed < jnp.inf), jnp.exp(decayed), 0)
        write(count_squares(spec) - 1, kept * with_keys(0))
        if not spec.corrects:
            return
        # Beta scales the columns. So `mixing` is beta times the inverse, with its rows scaled.
        betas = across(jnp.where(finite, beta, 0))
        inverse = _invert(
            product, jnp.where(column < row, kept * betas * with_keys(1), 0), operands
        )
        row_beta = mosaic.load(gates.at[1, head, tokens], by_row)
        mixing = inverse * product.spread(jnp.where(total < jnp.inf, row_beta, 0), row)
        write(0, mixing)
        write(1, mixing - mixing.astype(squares.dtype).astype(jnp.float32))


def _invert(product: Product, lower: jax.Array, operands: Ref) -> jax.Array:
    """Returns the inverse of the identity plus `lower` [TILE, TILE], which is strictly lower.

    Each round doubles the blocks on the diagonal that are inverted: the inverse of [[A, 0], [C, B]]
    has -inv(B) @ C @ inv(A) in its corner. A series in the powers of `lower` would have huge terms
    where keys repeat. These stay near 1 or below, so they suit float16, which has three more bits
    than bfloat16.
    """
    half = Product(operands.dtype, product.row_warps, product.target)
    corners, blocks, partial = (operands.at[n] for n in range(3))

    def apart() -> jax.Array:
        """An entry is in a block of size n on the diagonal if this is below n."""
        return product.iota(_SQUARE, 0) ^ product.iota(_SQUARE, 1)

    def multiply(left: Ref, right: Ref) -> jax.Array:
        return half.add(half.full(_SQUARE, 0), mosaic.load(left, half.left), right)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        mosaic.store(blocks, inverse.astype(half.dtype))
        mosaic.store(partial, multiply(blocks, corners).astype(half.dtype))
        return jnp.where(apart() >> level == 1, -multiply(partial, blocks), inverse)

    mosaic.store(corners, lower.astype(half.dtype))
    pairs = jnp.where(apart() == 0, 1, jnp.where(apart() == 1, -lower, 0))
    result: jax.Array = lax.fori_loop(1, TILE.bit_length() - 1, double, pairs)
    return result
