"""The product kernel of `GroupedMatmul`, for plain and for quantised matrices.

A program computes some columns of one tile. It copies later blocks of the tile and of its expert's
matrix while it multiplies one. The programs of unused tiles do nothing.

With a gating, half of a program's columns are gates and half are the matching up projections, so
it can join them in its registers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target, div_rem, strip_for
from pallas_kernels.experts.gating import Gating
from pallas_kernels.experts.routing import Routes
from pallas_kernels.experts.tiles import PlainTiles, QuantisedTiles
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.copies import Block, Copies, copies_for
from pallas_kernels.mosaic.product import Product
from pallas_kernels.quantised import QuantisedMatrix


def multiply(
    x: jax.Array,
    weights: jax.Array | QuantisedMatrix,
    routes: Routes | None,
    tile: int,
    dtype: DTypeLike,
    gating: Gating | None,
    bias: jax.Array | None,
    block: int,
    target: Target,
) -> jax.Array:
    """Launches the kernel, which implements `GroupedMatmul.multiply`."""
    experts, inputs, is_tall = routes.experts if routes else 1, x.shape[1], tile >= block
    outputs, parts = weights.shape[0] // experts, 2 if gating else 1
    # A short tile only waits for memory, so it gets more programs, and more blocks on their way.
    columns, stages = (
        2 * block if is_tall and outputs % (2 * block) == 0 else block,
        3 + (not is_tall),
    )
    if not isinstance(weights, QuantisedMatrix):
        if is_tall and target.is_turing:  # Its registers must also hold the next block.
            block //= 2
        tiles = PlainTiles(Product(x.dtype, tile // 16, target), block)
    else:
        if not is_tall:  # Codes are smaller, and a lone matrix has few programs.
            block *= 1 if inputs % (2 * block) else 2
            columns, stages = columns // (1 if routes else 2), 6
        # The warps divide the columns, so that each weight is decoded only once.
        tiles = QuantisedTiles(Product(x.dtype, 1, target), block, weights.code, weights.group)
    stages, width = min(stages, inputs // block + 1), columns // parts
    x, arrays = tiles.operands(x, weights)
    biases = [] if bias is None else [bias.reshape(len(bias), 2, -1)]
    if gating and gating.interleaved:  # In this view, a gate's row and its partner's are one row.
        arrays = [each.reshape(len(each) // 2, -1) for each in arrays]
        biases = [each.reshape(len(each), -1, 2) for each in biases]
    copies = copies_for(target, stages, 1 + parts)

    def buffers_of(array: jax.Array, *shape: int) -> object:
        length, size = block // tiles.per_element, array.dtype.itemsize
        strip = strip_for(length * size // 2, shape[-1])  # It counts elements of two bytes.
        whole = copies.buffers, *shape, length
        return mosaic.swizzled(whole, array.dtype, strip and 2 * strip // size)

    name = ("gated_" if gating else "") + ("expert_product" if routes else "quantised_product")
    y: jax.Array = mosaic.kernel(target)(
        functools.partial(_kernel, tiles, copies, experts, gating),
        out_type=jax.ShapeDtypeStruct((len(x), outputs // parts), dtype),
        scratch_types=[
            buffers_of(x, tile),
            buffers_of(arrays[0], parts, width),
            [plgpu.SMEM((parts, width), jnp.float32) for _ in biases],
            *copies.scratch_types(),
        ],
        grid=(len(x) // tile * (outputs // columns),),
        grid_names=("program",),
        kernel_name=name,
    )([routes.tile_experts] if routes else [], x, arrays, biases)
    return y


def _kernel(
    tiles: PlainTiles,
    copies: Copies,
    experts: int,
    gating: Gating | None,
    tile_experts: list[Ref],
    x: Ref,
    arrays: list[Ref],
    biases: list[Ref],
    y: Ref,
    x_buffers: Ref,
    weight_buffers: Ref,
    own_biases: list[Ref],
    *scratch: Ref,
) -> None:
    """Reads x [rows, in], the weights' arrays and any bias, and writes its part of y [rows, out].

    The buffers are [any, tile, length] and [any, parts, width, length]. `tile_experts` and
    `biases` each hold one array or none. A bias's axes are the expert, and then the half and the
    column in the weights' order.
    """
    product, (weights, *others) = tiles.product, arrays
    (tile, length), width = x_buffers.shape[1:], weight_buffers.shape[2]
    inputs, outputs, blocks = x.shape[1] * tiles.per_element, y.shape[1], x.shape[1] // length
    index, part = div_rem(lax.axis_index("program"), outputs // width)
    expert = tile_experts[0][index] if tile_experts else jnp.int32(0)
    own_rows, own_columns = pl.ds(index * tile, tile), pl.ds(part * width, width)
    # The program needs `width` rows of the weights from each of these rows and inputs on.
    first = expert * (weights.shape[0] // experts) + part * width
    corners = [(first, 0)]
    if gating:
        corners.append((first, inputs) if gating.interleaved else (first + outputs, 0))

    def copies_of(number: jax.Array) -> tuple[jax.Array, Block]:
        """Returns a block's buffer and its copies. Past the end, the last block repeats."""
        buffer, start = copies.buffer_of(number), jnp.minimum(number, blocks - 1) * length
        found = [(x.at[own_rows, pl.ds(start, length)], x_buffers.at[buffer])]
        for n, (row, column) in enumerate(corners):
            own = pl.ds(column // tiles.per_element + start, length)
            found.append((weights.at[pl.ds(row, width), own], weight_buffers.at[buffer, n]))
        return buffer, found

    def add_block(number: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        ahead = number + copies.stages - 1
        buffer, start = copies.buffer_of(number), number * tiles.block
        with copies.meanwhile(scratch, *copies_of(ahead), ahead < blocks):
            factors = [tiles.factors(others, (row, at + start), width) for row, at in corners]
            copies.wait(scratch, buffer, blocks - 1 - number)
            left = tiles.left(x_buffers.at[buffer])
            return [
                tiles.add(own, left, weight_buffers.at[buffer, n], factors[n])
                for n, own in enumerate(sums)
            ]

    @pl.when(expert < experts)
    def _() -> None:
        for number in range(copies.stages - 1):
            copies.start(scratch, *copies_of(jnp.int32(number)))
        sums = [product.full((tile, width), 0) for _ in corners]
        # A result's layout cannot read every other number, so biases go through shared memory.
        for bias, own_bias in zip(biases, own_biases, strict=True):
            for n in range(2):
                at = (own_columns, n) if gating and gating.interleaved else (n, own_columns)
                mosaic.store(
                    own_bias.at[n], mosaic.load(bias.at[expert, *at], product.result.reduce(1))
                )
                row = mosaic.load(own_bias.at[n], product.result.reduce(0))
                sums[n] = mosaic.spread(row, (tile, width), 1, product.result)
        sums = lax.fori_loop(0, blocks, add_block, sums)
        result = gating(*sums) if gating else sums[0]
        mosaic.store(y.at[own_rows, own_columns], result.astype(y.dtype))
