"""The kernel of `MmaExpertProduct`.

A program computes some columns of one tile. It copies later blocks of the tile and of its expert's
matrix while it multiplies one. The programs of unused tiles do nothing.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, div_rem, strip_for
from pallas_kernels.experts.routing import Routes
from pallas_kernels.mosaic import Copies, Product, TmaCopies


def multiply(
    x: jax.Array,
    weights: jax.Array,
    routes: Routes,
    dtype: DTypeLike,
    block: int,
    *,
    tma: bool,
    interpret: bool,
) -> jax.Array:
    """Launches the kernel, which implements `ExpertProduct.multiply`."""
    tile, outputs = routes.tile, len(weights) // len(routes.ends)
    # A short tile only waits for memory, so it gets more programs, and more blocks on their way.
    columns = 2 * block if tile >= block and outputs % (2 * block) == 0 else block
    stages = min(3 if tile >= block else 4, x.shape[1] // block + 1)
    copies = (TmaCopies if tma else Copies)(stages, 2)
    y: jax.Array = mosaic.kernel(interpret=interpret)(
        functools.partial(_kernel, Product(x.dtype, tile // 16, interpret), copies),
        out_type=jax.ShapeDtypeStruct((len(x), outputs), dtype),
        scratch_types=[
            *(
                mosaic.swizzled((stages, rows, block), x.dtype, strip_for(block, rows))
                for rows in (tile, columns)
            ),
            *copies.scratch_types(),
        ],
        grid=(len(x) // tile * (outputs // columns),),
        grid_names=("program",),
        kernel_name="expert_product",
    )(routes.tile_experts(), x, weights)
    return y


def _kernel(
    product: Product,
    copies: Copies,
    tile_experts: Ref,
    x: Ref,
    weights: Ref,
    y: Ref,
    x_stages: Ref,
    weight_stages: Ref,
    *scratch: Ref,
) -> None:
    """Reads x [rows, in] and weights [experts * out, in], and writes its part of y [rows, out].

    The stages are [stages, tile, block] and [stages, columns, block].
    """
    (tile, block), columns, outputs = x_stages.shape[1:], weight_stages.shape[1], y.shape[1]
    index, part = div_rem(lax.axis_index("program"), outputs // columns)
    expert, blocks = tile_experts[index], x.shape[1] // block

    def fetch(number: jax.Array) -> None:
        @pl.when(number < blocks)
        def _() -> None:
            stage, inputs = div_rem(number, copies.stages)[1], pl.ds(number * block, block)
            first = expert * outputs + part * columns
            for source, target in (
                (x.at[pl.ds(index * tile, tile), inputs], x_stages),
                (
                    weights.at[pl.ds(first, columns), inputs],
                    weight_stages,
                ),
            ):
                copies.start(list(scratch), stage, source, target.at[stage])

    def add_block(number: jax.Array, sums: jax.Array) -> jax.Array:
        copies.reuse()
        fetch(number + copies.stages - 1)
        stage = div_rem(number, copies.stages)[1]
        copies.wait(list(scratch), stage, blocks - 1 - number)
        rows = mosaic.load(x_stages.at[stage], product.left)
        return product.add(sums, rows, weight_stages.at[stage], transposed=True)

    @pl.when(expert < weights.shape[0] // outputs)
    def _() -> None:
        for number in range(copies.stages - 1):
            fetch(jnp.int32(number))
        sums = lax.fori_loop(0, blocks, add_block, product.full((tile, columns), 0))
        own = pl.ds(index * tile, tile), pl.ds(part * columns, columns)
        mosaic.store(y.at[own], sums.astype(y.dtype))
