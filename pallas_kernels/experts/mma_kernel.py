"""The product kernel of `MmaExpertProduct`.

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
from pallas_kernels.common import Ref, div_rem, strip_for
from pallas_kernels.experts.gating import Gating
from pallas_kernels.experts.routing import Routes
from pallas_kernels.mosaic import Copies, Product, TmaCopies, plgpu


def multiply(
    x: jax.Array,
    weights: jax.Array,
    routes: Routes,
    dtype: DTypeLike,
    gating: Gating | None,
    bias: jax.Array | None,
    block: int,
    *,
    tma: bool,
    interpret: bool,
) -> jax.Array:
    """Launches the kernel, which implements `ExpertProduct.multiply` and `multiply_gated`."""
    tile, outputs = routes.tile, len(weights) // routes.experts
    # A short tile only waits for memory, so it gets more programs, and more blocks on their way.
    columns = 2 * block if tile >= block and outputs % (2 * block) == 0 else block
    stages = min(3 if tile >= block else 4, x.shape[1] // block + 1)
    parts = 2 if gating else 1
    biases = [] if bias is None else [bias.reshape(len(bias), 2, -1)]
    if gating and gating.interleaved:  # In this view, a gate's row and its partner's are one row.
        weights = weights.reshape(len(weights) // 2, -1)
        biases = [each.reshape(len(each), -1, 2) for each in biases]
    copies = (TmaCopies if tma else Copies)(stages, 1 + parts)
    product = Product(x.dtype, tile // 16, interpret)
    y: jax.Array = mosaic.kernel(interpret=interpret)(
        functools.partial(_kernel, product, copies, routes.experts, gating),
        out_type=jax.ShapeDtypeStruct((len(x), outputs // parts), dtype),
        scratch_types=[
            *(
                mosaic.swizzled((stages, rows, block), x.dtype, strip_for(block, rows))
                for rows in (tile, columns)
            ),
            [plgpu.SMEM((columns,), jnp.float32) for _ in biases],
            *copies.scratch_types(),
        ],
        grid=(len(x) // tile * (outputs // columns),),
        grid_names=("program",),
        kernel_name="gated_expert_product" if gating else "expert_product",
    )(routes.tile_experts, x, weights, biases)
    return y


def _kernel(
    product: Product,
    copies: Copies,
    experts: int,
    gating: Gating | None,
    tile_experts: Ref,
    x: Ref,
    weights: Ref,
    biases: list[Ref],
    y: Ref,
    x_stages: Ref,
    weight_stages: Ref,
    own_biases: list[Ref],
    *scratch: Ref,
) -> None:
    """Reads x [rows, in], the weights and any bias, and writes its part of y [rows, width].

    The stages are [stages, tile, block] and [stages, columns, block]. `biases` holds one array or
    none, whose axes are the expert, and then the half and the column in the weights' order.
    """
    (tile, block), columns = x_stages.shape[1:], weight_stages.shape[1]
    inputs, outputs = x.shape[1], y.shape[1]
    width = columns // 2 if gating else columns  # The program's columns of y.
    index, part = div_rem(lax.axis_index("program"), outputs // width)
    expert, blocks, own_rows = tile_experts[index], inputs // block, pl.ds(index * tile, tile)
    # The program needs `width` rows of the weights from each of these rows and columns on.
    first = expert * (weights.shape[0] // experts) + part * width
    corners = [(first, 0)]
    if gating:
        corners.append((first, inputs) if gating.interleaved else (first + outputs, 0))

    def fetch(number: jax.Array) -> None:
        @pl.when(number < blocks)
        def _() -> None:
            stage, start = div_rem(number, copies.stages)[1], number * block
            copy = functools.partial(copies.start, list(scratch), stage)
            copy(x.at[own_rows, pl.ds(start, block)], x_stages.at[stage])
            for n, (row, column) in enumerate(corners):
                source = weights.at[pl.ds(row, width), pl.ds(column + start, block)]
                copy(source, weight_stages.at[stage, pl.ds(n * width, width)])

    def add_block(number: jax.Array, sums: jax.Array) -> jax.Array:
        copies.reuse()
        fetch(number + copies.stages - 1)
        stage = div_rem(number, copies.stages)[1]
        copies.wait(list(scratch), stage, blocks - 1 - number)
        rows = mosaic.load(x_stages.at[stage], product.left)
        return product.add(sums, rows, weight_stages.at[stage], transposed=True)

    @pl.when(expert < experts)
    def _() -> None:
        for number in range(copies.stages - 1):
            fetch(jnp.int32(number))
        own_columns, sums = pl.ds(part * width, width), product.full((tile, columns), 0)
        # A result's layout cannot read every other number, so biases go through shared memory.
        for bias, own_bias in zip(biases, own_biases, strict=True):
            for n in range(2):
                at = (own_columns, n) if gating and gating.interleaved else (n, own_columns)
                values = mosaic.load(bias.at[expert, *at], product.result.reduce(1))
                mosaic.store(own_bias.at[pl.ds(n * width, width)], values)
            row = mosaic.load(own_bias, product.result.reduce(0))
            sums = mosaic.spread(row, sums.shape, 1, product.result)
        sums = lax.fori_loop(0, blocks, add_block, sums)
        if gating:
            sums = gating(sums[:, :width], sums[:, width:])
        mosaic.store(y.at[own_rows, own_columns], sums.astype(y.dtype))
