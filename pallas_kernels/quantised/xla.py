"""The product with a quantised matrix in plain XLA, which every CPU and card can run.

XLA's products cannot decode, so some rows at a time are decoded to memory and then multiplied.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.quantised.matrix import QuantisedMatrix

_VALUES_A_BLOCK = 2**25
_ROW_MULTIPLE = 128  # Tensor cores are slow on other sizes.


def block_rows(rows: int, columns: int) -> int:
    """Returns how many rows of a matrix are decoded at once."""
    blocks = -(-rows * columns // _VALUES_A_BLOCK)
    return min(-(-rows // (blocks * _ROW_MULTIPLE)) * _ROW_MULTIPLE, rows)


def multiply(
    matmul: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, weights: QuantisedMatrix
) -> jax.Array:
    """Maps arranged x [tokens, in] to [tokens, out]. `matmul` takes x and a float32 block."""
    rows = weights.shape[0]
    size = block_rows(rows, x.shape[1])

    def of_block(earlier: jax.Array, start: Any) -> tuple[jax.Array, jax.Array]:
        # This leaves `start` as it is. But XLA cannot tell, so it decodes a block only once what
        # came before is done. Otherwise it may decode many at once, and run out of memory.
        start = jnp.minimum(start, start + jnp.isnan(earlier))
        block = jax.tree.map(lambda part: lax.dynamic_slice_in_dim(part, start, size), weights)
        y = matmul(x, block.decoded())
        return y[0, 0].astype(x.dtype), y

    starts = np.minimum(np.arange(0, rows, size, dtype=np.int32), rows - size)
    scan = functools.partial(lax.scan, of_block, x[0, 0], starts)
    # A loop would keep a card's step from being one CUDA graph.
    _, results = lax.platform_dependent(cpu=scan, default=functools.partial(scan, unroll=True))
    return jnp.concatenate([*results[:-1], results[-1, :, -rows % size :]], axis=1)
