"""The two launches of `MosaicProduct`.

A step has few tiles, so shrinking splits the inputs among programs, and expanding adds up their
sums. One program updates each part of the result, so the rounding is the same in every run.
"""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, div_rem
from pallas_kernels.experts import mma_kernel
from pallas_kernels.experts.card import BLOCK, Card
from pallas_kernels.experts.tiles import PlainTiles
from pallas_kernels.lora.base import RANK_MULTIPLE
from pallas_kernels.mosaic.product import Product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shrunk:
    """Holds each tile's product of its whole block of x with all the parts of its slot's a."""

    sums: jax.Array  # float32 [shares, tiles * size, columns], which are yet to be added up.
    tiling: mma_kernel.Tiling = dataclasses.field(metadata={"static": True})


def shrink(card: Card, x: jax.Array, a: jax.Array, work: jax.Array, size: int) -> Shrunk:
    """Multiplies x [tokens, in] by a [slots, parts, rank, in], for tiles of `size` tokens."""
    (slots, parts, rank, inputs), is_tall = a.shape, size >= BLOCK
    width = parts * rank if parts * rank <= BLOCK else math.gcd(parts * rank, BLOCK)
    block = BLOCK if is_tall else math.gcd(inputs, 2 * BLOCK)
    # Every program that expands reads all the shares, so there are only a few.
    wanted = pl.cdiv(mma_kernel.WAVES * card.cores, len(x) // size * (parts * rank // width))
    shares = min(wanted, 4 if is_tall else 8, pl.cdiv(inputs // block, 2))
    tiles = PlainTiles(Product(x.dtype, size // 16, card.target), block)
    tiling = mma_kernel.Tiling(tiles, 4, size, width, shares)
    tile_lists = [work[2], div_rem(work[0], size)[0]]
    weights = a.reshape(-1, inputs)
    return Shrunk(mma_kernel.launch("lora_shrink", tiling, x, weights, slots, tile_lists), tiling)


def expand(
    card: Card,
    y: jax.Array,
    shrunk: Shrunk,
    b: jax.Array,
    widths: tuple[int, ...],
    work: jax.Array,
) -> jax.Array:
    """Adds the product with b [slots, out, rank] to y [tokens, out], in place."""
    size, result = shrunk.tiling.tile, jax.new_ref(y)
    width = math.gcd(*widths, 2 * BLOCK)
    edges = tuple(itertools.accumulate(widths[:-1]))
    mosaic.kernel(card.target)(
        functools.partial(_expand_kernel, width, edges, result),
        out_type=(),
        grid=(len(y) // size * (y.shape[1] // width),),
        grid_names=("program",),
        kernel_name="lora_expand",
    )(work, shrunk, b)
    return jax.freeze(result)


def _expand_kernel(
    width: int, edges: tuple[int, ...], y: Ref, work: Ref, shrunk: Shrunk, b: Ref
) -> None:
    """Updates `width` columns of one block of y. Its later parts begin at the columns `edges`.

    A turn takes some ranks of one of the block's tiles. That is too little to gain from shared
    memory, so the next turn's operands wait in registers.
    """
    tiling, rank = shrunk.tiling, b.shape[2]
    product, size = tiling.tiles.product, tiling.tile
    depth = math.gcd(rank, RANK_MULTIPLE * (1 if size >= BLOCK else 2))
    block, piece = div_rem(lax.axis_index("program"), y.shape[1] // width)
    columns, first, turns = pl.ds(piece * width, width), work[3, block], work[4, block]
    turns *= rank // depth
    part = sum((jnp.int32(piece * width >= edge) for edge in edges), jnp.int32(0))
    rows = block * size + mosaic.plgpu.broadcasted_iota(
        jnp.int32, (size, depth), 0, layout=product.left
    )

    def operands_of(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Reads the tokens' ranks [size, depth] and the matrix [depth, width] of a turn."""
        tile, offset = div_rem(turn, rank // depth)
        tile, offset = first + tile, offset * depth
        start, length, slot = (work[field, tile] for field in range(3))
        weights = b.at[slot, columns, pl.ds(offset, depth)].transpose((1, 0))
        right = weights[...] if product.target.interpret else mosaic.load(weights, product.right)
        own = pl.ds(tile * size, size), pl.ds(tiling.column_of(part * rank + offset), depth)
        shares = (shrunk.sums.at[share, *own] for share in range(tiling.shares))
        left = functools.reduce(jnp.add, (mosaic.load(each, product.left) for each in shares))
        # The block's other tokens have other adapters, or may hold anything.
        return jnp.where((rows >= start) & (rows < start + length), left, 0).astype(b.dtype), right

    def add(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        later = operands_of(turn + 1)
        return product.add_values(*carry), *later

    @pl.when(turns > 0)
    def _() -> None:
        target = y.at[pl.ds(block * size, size), columns]
        before = mosaic.load(target, product.result)
        start = product.full((size, width), 0), *operands_of(jnp.int32(0))
        update = product.add_values(*lax.fori_loop(0, turns - 1, add, start))
        mosaic.store(target, (before.astype(jnp.float32) + update).astype(y.dtype))
