"""The kernel that does all of `route` in one launch, for the buckets of decode steps.

There is a program for each token. Its rows' places depend on every other token's choices, and
programs cannot wait for each other. So each one makes all the choices again, which is little work
in a small bucket. It then copies its own token to its rows.

Mosaic makes the result of `jnp.where` unsigned if the first of its two values is a scalar, and the
interpreter does not. So an integer array always comes first here.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem
from pallas_kernels.experts.routing import Routes, padded_rows
from pallas_kernels.mosaic import plgpu

_TAKEN = -(2**31)  # A chosen expert's key becomes this plus its rank, which is below any logit's.
_BITS = 10  # An expert's three tallies share one int32, so that they need few registers.


def route(
    x: jax.Array,
    logits: jax.Array,
    top_k: int,
    tile: int,
    lanes: int,
    *,
    renormalise: bool,
    count: jax.Array | None,
    target: Target,
) -> tuple[jax.Array, Routes]:
    """Launches the kernel, which implements `routing.route`. x may have any dtype.

    A token's logits are divided among `lanes` threads, which is 8 or 32.
    """
    (tokens, experts), of = logits.shape, jax.ShapeDtypeStruct
    size = padded_rows(tokens * top_k, experts, tile)
    rows, *fields = mosaic.kernel(target, reduction_bytes=2048)(
        functools.partial(_kernel, _Block.of(tokens, experts, lanes), renormalise),
        out_type=(
            of((size, x.shape[1]), x.dtype),
            of((size // tile,), jnp.int32),
            *(of((tokens, top_k), dtype) for dtype in (jnp.int32, jnp.float32, jnp.int32)),
        ),
        grid=(tokens,),
        grid_names=("token",),
        kernel_name="expert_routing",
    )(jnp.array([tokens], jnp.int32) if count is None else count, logits, x)
    return rows, Routes(tile, experts, *fields)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The logits [tokens, experts] that a program ranks at once. A token's lie in one warp."""

    shape: tuple[int, int]
    layout: Any

    @classmethod
    def of(cls, tokens: int, experts: int, lanes: int) -> "_Block":
        if lanes == 8:  # A warp takes four tokens.
            tiling, warps, dims = plgpu.Tiling(((16, 8), (4, 8), (1,))), (-5,), [-3, -2]
        else:
            tiling, warps, dims = plgpu.Tiling(((4, 32), (1,))), (-3,), [-2]
        layout = plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=(*dims,), vector_dim=-1)
        return cls((math.gcd(tokens, 16 if experts <= 256 else 8), experts), layout)

    def iota(self, axis: int) -> jax.Array:
        array: jax.Array = plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)
        return array

    def spread(self, values: jax.Array) -> jax.Array:
        """Broadcasts values [tokens] to the block's shape."""
        return mosaic.spread(values, self.shape, 0, self.layout)


def _kernel(
    block: _Block,
    renormalise: bool,
    count: Ref,
    logits: Ref,
    x: Ref,
    rows: Ref,
    tile_experts: Ref,
    places: Ref,
    weights: Ref,
    choices: Ref,
) -> None:
    """Writes its token's part of `route`'s results, and marks its share of the unused tiles."""
    (tokens, experts), top_k, tiles = logits.shape, places.shape[1], tile_experts.shape[0]
    token, real, tile = lax.axis_index("token"), count[0], rows.shape[0] // tiles
    chosen, earlier, own = _tally(block, logits, top_k, token, real)
    needed = div_rem(chosen + (tile - 1), tile)[0]  # Each expert's tiles.
    index = plgpu.broadcasted_iota(jnp.int32, (experts,), 0, layout=block.layout.reduce(0))

    scores = mosaic.load(logits.at[token], block.layout.reduce(0))
    scores = jnp.where(own > 0, scores, -jnp.inf) if renormalise else scores
    shares = jnp.exp(scores - mosaic.unordered(mosaic.ordered(scores).max()))
    shares /= shares.sum()

    # No load can pass the barriers around a store, so the whole token is read first.
    size = min(1 << (x.shape[1].bit_length() - 1), 1024)
    parts = [pl.ds(min(n, x.shape[1] - size), size) for n in range(0, x.shape[1], size)]
    values = [mosaic.load(x.at[token, part], mosaic.vector_layout(size)) for part in parts]

    @pl.loop(0, top_k)
    def _(rank: jax.Array) -> None:
        picked = own == rank + 1
        expert = jnp.where(picked, index, 0).sum()
        place = jnp.where(index < expert, needed * tile, jnp.where(picked, earlier, 0)).sum()
        weights[token, rank] = jnp.where(picked, shares, 0).sum()
        choices[token, rank] = expert
        places[token, rank] = jnp.where(token < real, place, rows.shape[0])
        number, offset = div_rem(place, tile)

        @pl.when(token < real)
        def _() -> None:
            for part, value in zip(parts, values, strict=True):
                mosaic.store(rows.at[place, part], value)

            @pl.when(offset == 0)
            def _() -> None:
                tile_experts[number] = expert

    first = needed.sum() + token

    @pl.loop(0, div_rem(tiles - first + (tokens - 1), tokens)[0])
    def _(turn: jax.Array) -> None:
        tile_experts[first + turn * tokens] = jnp.int32(experts)


def _tally(
    block: _Block, logits: Ref, top_k: int, token: jax.Array, real: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Makes the choices of the first `real` tokens, and returns three arrays [experts].

    They are how many tokens chose each expert, how many of those come before `token`, and the
    expert's rank among that token's choices. Ranks count from 1, and 0 means not chosen.
    """
    height = block.shape[0]

    def add_block(number: jax.Array, tallies: jax.Array) -> jax.Array:
        scores = mosaic.load(logits.at[pl.ds(number * height, height)], block.layout)
        keys, tokens = _marked(block, scores, top_k), number * height + block.iota(0)
        own = jnp.where(tokens == token, (keys - _TAKEN + 1) << (2 * _BITS), 0)
        votes = 1 + jnp.where(tokens >= token, own, 1 << _BITS)
        return tallies + jnp.where((keys < _TAKEN + top_k) & (tokens < real), votes, 0)

    none = plgpu.layout_cast(jnp.zeros(block.shape, jnp.int32), block.layout)
    blocks = div_rem(real + (height - 1), height)[0]
    tallies, mask = lax.fori_loop(0, blocks, add_block, none).sum(axis=0), (1 << _BITS) - 1
    return tallies & mask, (tallies >> _BITS) & mask, tallies >> (2 * _BITS)


def _marked(block: _Block, scores: jax.Array, top_k: int) -> jax.Array:
    """Maps a block of logits to int32 keys, and marks each token's best experts as `_TAKEN`."""
    # These integers are ordered as the logits are. NaN counts as infinity, and -0 as 0.
    bits = lax.bitcast_convert_type(jnp.where(scores != scores, jnp.inf, scores), jnp.int32)
    keys, index = jnp.where(bits < 0, _TAKEN - bits, bits), block.iota(1)

    def take_best(rank: jax.Array, keys: jax.Array) -> jax.Array:
        is_best = keys == block.spread(keys.max(axis=1))
        first = jnp.where(is_best, index, block.shape[1]).min(axis=1)
        return jnp.where(index != block.spread(first), keys, _TAKEN + rank)

    marked: jax.Array = lax.fori_loop(0, top_k, take_best, keys)
    return marked
