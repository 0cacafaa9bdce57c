"""The product with a quantised matrix in plain XLA, which every CPU and card can run.

XLA's products cannot decode, so some rows at a time are decoded to memory and then multiplied.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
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
    if size == rows:
        return matmul(x, weights.decoded())

    def of_block(start: jax.Array) -> jax.Array:
        return matmul(x, weights.rows(jnp.minimum(start + jnp.arange(size), rows - 1)).decoded())

    results: jax.Array = lax.map(of_block, jnp.arange(0, rows, size))
    return results.swapaxes(0, 1).reshape(len(x), -1)[:, :rows]
