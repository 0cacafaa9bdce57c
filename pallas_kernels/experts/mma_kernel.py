"""The product kernel of `GroupedMatmul`, for plain and for quantised matrices.

A program computes some columns of one tile. It copies later blocks of the tile and of its expert's
matrix while it multiplies one. The programs of unused tiles do nothing.

With a gating, half of a program's columns are gates and half are the matching up projections, so
it can join them in its registers.

Where that gives too few programs to fill the card, each takes only a share of the inputs. XLA adds
up their results, usually within the launch that reads them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, div_rem
from pallas_kernels.experts import decoding
from pallas_kernels.experts.card import BLOCK, Card
from pallas_kernels.experts.gating import Gating
from pallas_kernels.experts.routing import Routes
from pallas_kernels.experts.tiles import (
    Factors,
    Float8Tiles,
    Nvfp4Tiles,
    PlainTiles,
    QuantisedTiles,
)
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.copies import Block, Copies, copies_for
from pallas_kernels.mosaic.product import Product
from pallas_kernels.quantised import QuantisedMatrix
from pallas_kernels.quantised.float8_inputs import E4M3

WAVES = 2  # Programs for each multiprocessor, so that one computes while another waits.
# A share has at least so many inputs for each row of the tile, or its result would be too large
# beside its weights.
_LEAST_SHARE = 32


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Says how a product is divided among programs."""

    tiles: PlainTiles
    stages: int  # The most blocks that are in use or on their way at once.
    tile: int  # A program's rows.
    width: int  # Its columns, or with a gating those of each half.
    shares: int  # So many programs divide the inputs.

    @property
    def padded_width(self) -> int:
        """A program's columns in the result. The warps need equal parts, so some may be spare."""
        return self.width + -self.width % (32 // self.tiles.product.row_warps)

    def column_of(self, output: jax.Array) -> jax.Array:
        """Returns where an output lies among the result's columns."""
        program, offset = div_rem(output, self.width)
        return program * self.padded_width + offset


def multiply(
    card: Card,
    x: jax.Array,
    weights: jax.Array | QuantisedMatrix,
    routes: Routes | None,
    tile: int,
    dtype: DTypeLike,
    gating: Gating | None,
    bias: jax.Array | None,
) -> jax.Array:
    """Launches the kernel, which implements `GroupedMatmul.multiply`."""
    experts, (rows, inputs) = routes.experts if routes else 1, x.shape
    outputs, parts = weights.shape[0] // experts, 2 if gating else 1
    tiles, stages = _tiles_for(card, x, weights, tile)
    wanted = WAVES * card.cores
    # A short tile only waits for memory, so it gets more programs.
    is_wide = tile >= BLOCK and not outputs % (2 * BLOCK)
    # On a T4, ptxas spills the narrow form of a plain gated tile, and not the wide one.
    is_plain_on_turing = card.target.is_turing and not isinstance(weights, QuantisedMatrix)
    if not (routes or (gating and is_plain_on_turing)):
        is_wide &= rows // tile * outputs // (2 * BLOCK) >= wanted
    if card.target.is_turing and isinstance(weights, QuantisedMatrix):
        is_wide &= weights.group % BLOCK == 0  # Its registers have no room for twice the scales.
    width = (2 * BLOCK if is_wide else BLOCK) // parts
    programs = rows // tile * (outputs // parts // width)
    most = 1 if routes or gating else max(inputs // (_LEAST_SHARE * tile), 1)
    shares = min(pl.cdiv(wanted, programs), most)
    name = ("gated_" if gating else "") + ("expert_product" if routes else "matrix_product")
    tiling = Tiling(tiles, stages, tile, width, shares)
    lists, each = [routes.tile_experts] if routes else [], dtype if shares == 1 else jnp.float32
    y = launch(name, tiling, x, weights, experts, lists, each, gating, bias)
    total: jax.Array = functools.reduce(jnp.add, y)
    return total.astype(dtype)


def launch(
    name: str,
    tiling: Tiling,
    x: jax.Array,
    weights: jax.Array | QuantisedMatrix,
    experts: int,
    tile_lists: list[jax.Array],
    dtype: DTypeLike = jnp.float32,
    gating: Gating | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Returns each share's result [shares, tiles * tile, columns].

    `tile_lists` may hold each tile's expert [tiles], and after that which tile of x it reads
    [tiles]. Without them, there is one expert, and the tiles are those of x.
    """
    tiles, tile, width, shares = tiling.tiles, tiling.tile, tiling.width, tiling.shares
    count, parts = len(tile_lists[0]) if tile_lists else len(x) // tile, 2 if gating else 1
    pieces, target = weights.shape[0] // (experts * parts * width), tiles.product.target
    stages = min(tiling.stages, x.shape[1] // tiles.block // shares + 1)
    copies = copies_for(target, stages, 1 + parts)
    xs, arrays = tiles.operands(x, weights)
    biases = [] if bias is None else [bias.reshape(len(bias), 2, -1)]
    if gating and gating.interleaved:  # In this view, a gate's row and its partner's are one row.
        arrays = [each.reshape(len(each) // 2, -1) for each in arrays]
        biases = [each.reshape(len(each), -1, 2) for each in biases]
    of_weights = copies.buffers, parts, tiling.padded_width, tiles.block // tiles.per_element
    y: jax.Array = mosaic.kernel(target)(
        functools.partial(_kernel, tiling, copies, experts, gating),
        out_type=jax.ShapeDtypeStruct((shares, count * tile, pieces * tiling.padded_width), dtype),
        scratch_types=[
            tiles.x_buffers((copies.buffers, tile, tiles.block), xs[0].dtype),
            tiles.weight_buffers(of_weights, arrays[0].dtype, width),
            [plgpu.SMEM((parts, width), jnp.float32) for _ in biases],
            *copies.scratch_types(),
        ],
        grid=(count * pieces * shares,),
        grid_names=("program",),
        kernel_name=name,
    )(tile_lists, xs, arrays, biases)
    return y


def _tiles_for(card: Card, x: jax.Array, weights: Any, tile: int) -> tuple[PlainTiles, int]:
    """Returns how a program takes its blocks, and how many are in use or on their way."""
    is_tall, target = tile >= BLOCK, card.target
    if not isinstance(weights, QuantisedMatrix):
        # A T4's registers must also hold the next block.
        block = BLOCK // 2 if is_tall and target.is_turing else BLOCK
        return PlainTiles(Product(x.dtype, tile // 16, target), block), 3 if is_tall else 4
    is_float8 = card.in_float8(weights)
    # Codes are small, so a block has more of them, over which the cost of its copies is spread.
    most = (1 + is_float8) * BLOCK if is_tall else 1024 // weights.code.bits
    block, kind = math.gcd(x.shape[1], most), Float8Tiles if is_float8 else QuantisedTiles
    kind = kind if weights.global_scales is None else Nvfp4Tiles
    # The warps divide the columns, so that each weight is decoded only once.
    product = Product(E4M3 if is_float8 else x.dtype, 1, target)
    stages = 3 if is_tall or block == most else 4 if 2 * block == most else 6
    return kind(product, block, weights.code, weights.group), stages


def _kernel(
    tiling: Tiling,
    copies: Copies,
    experts: int,
    gating: Gating | None,
    tile_lists: list[Ref],
    xs: list[Ref],
    arrays: list[Ref],
    biases: list[Ref],
    y: Ref,
    x_buffers: Ref,
    weight_buffers: Ref,
    own_biases: list[Ref],
    *scratch: Ref,
) -> None:
    """Reads the arrays of x and of the weights, and writes its part of y [shares, rows, out].

    The buffers are [any, tile, block] and [any, parts, padded width, length]. `biases` holds one
    array or none. Its axes are the expert, and then the half and the column in the weights' order.
    """
    tiles, tile, width = tiling.tiles, tiling.tile, tiling.width
    padded, length = weight_buffers.shape[2:]
    product, shares, inputs, outputs = tiles.product, tiling.shares, xs[0].shape[1], y.shape[2]
    rest, share = div_rem(lax.axis_index("program"), shares)
    index, part = div_rem(rest, outputs // padded)
    low, high = (div_rem((share + n) * (inputs // tiles.block), shares)[0] for n in range(2))
    blocks, expert = high - low, tile_lists[0][index] if tile_lists else jnp.int32(0)
    own_rows, own_columns = pl.ds(index * tile, tile), pl.ds(part * padded, padded)
    rows_of_x = pl.ds(tile_lists[1][index] * tile, tile) if tile_lists[1:] else own_rows
    x, *of_x = (each.at[rows_of_x] for each in xs)
    # The program needs `width` rows of the weights from each of these rows and inputs on.
    first = expert * (arrays[0].shape[0] // experts) + part * width
    corners = [(first, 0)]
    if gating:
        corners.append((first, inputs) if gating.interleaved else (first + outputs, 0))
    matrices = [([each.at[pl.ds(row, width)] for each in arrays], at) for row, at in corners]

    def place_of(number: jax.Array) -> jax.Array:
        """Returns where a block lies among all of a row's. Past the end, the last one repeats."""
        return jnp.minimum(low + number, high - 1)

    def copies_of(number: jax.Array) -> tuple[jax.Array, Block]:
        """Returns a block's buffer and its copies."""
        buffer, place = copies.buffer_of(number), place_of(number)
        found = [(x.at[:, pl.ds(place * tiles.block, tiles.block)], x_buffers.at[buffer])]
        for n, ((weights, *_), at) in enumerate(matrices):
            own = pl.ds(at // tiles.per_element + place * length, length)
            found.append((weights.at[:, own], weight_buffers.at[buffer, n, :width]))
        return buffer, found

    def factors_of(number: jax.Array) -> list[Factors]:
        start = place_of(number) * tiles.block
        return [tiles.factors(of_x, others, start, at) for (_, *others), at in matrices]

    def add_block(number: jax.Array, carry: Any) -> Any:
        """Adds one block. Its factors were read a turn early, which hides their latency."""
        ahead, buffer = number + copies.stages - 1, copies.buffer_of(number)
        with copies.meanwhile(scratch, *copies_of(ahead), ahead < blocks):
            later = factors_of(number + 1)
            copies.wait(scratch, buffer, blocks - 1 - number)
            left = tiles.left(x_buffers.at[buffer])
            return [
                tiles.add(sums, left, weight_buffers.at[buffer, n], factors)
                for n, (sums, factors) in enumerate(zip(*carry, strict=True))
            ], later

    @pl.when(expert < experts)
    def _() -> None:
        for number in range(copies.stages - 1):
            copies.start(scratch, *copies_of(jnp.int32(number)))
        zeros = [product.full((tile, padded), 0) for _ in corners]
        starts = list(zeros)
        # A result's layout cannot read every other number, so biases go through shared memory.
        for bias, own_bias in zip(biases, own_biases, strict=True):
            for n in range(2):
                at = (own_columns, n) if gating and gating.interleaved else (n, own_columns)
                mosaic.store(
                    own_bias.at[n], mosaic.load(bias.at[expert, *at], product.result.reduce(1))
                )
                row = mosaic.load(own_bias.at[n], product.result.reduce(0))
                starts[n] = mosaic.spread(row, (tile, width), 1, product.result)
        scales = [tiles.global_scales(others, at) for (_, *others), at in matrices]
        # A global scale must not multiply a bias, which is then added last.
        carry = starts if scales[0] is None else zeros, factors_of(jnp.int32(0))
        sums, _ = lax.fori_loop(0, blocks, add_block, carry)
        for n, own in enumerate(scales):
            if own is not None:
                sums[n] = decoding.scaled(product, sums[n], own) + starts[n]
        result = gating(*sums) if gating else sums[0]
        mosaic.store(y.at[share, own_rows, own_columns], result.astype(y.dtype))
