"""The product with a quantised matrix in plain XLA, which every CPU and card can run.

XLA's products cannot decode, so some rows at a time are decoded to memory and then multiplied. The
blocks are unrolled, because a loop would rule out a CUDA graph.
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
    rows, results = weights.shape[0], list[jax.Array]()
    size = block_rows(rows, x.shape[1])
    for start in range(0, rows, size):
        # Decoding depends on nothing, so XLA could otherwise do all of it first.
        x, weights, results = lax.optimization_barrier((x, weights, results))
        results.append(matmul(x, weights.rows(slice(start, start + size)).decoded()))
    return jnp.concatenate(results, axis=1)
