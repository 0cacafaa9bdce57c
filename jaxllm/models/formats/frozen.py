"""Gives a product with quantised weights a gradient for its inputs, so that adapters can train.

JAX's own would be zero where the inputs are rounded, and would keep each decoded matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.models.formats.base import WeightFormat
from pallas_kernels.quantised.xla import block_rows


def frozen_product(
    format: WeightFormat, product: Callable[[jax.Array, Any], jax.Array], x: jax.Array, weight: Any
) -> jax.Array:
    """Returns `product(x, weight)` for x [tokens, in]. The backward pass decodes by blocks."""
    (outputs, _), (shape, dtype) = weight.shape, (x.shape, x.dtype)
    size = block_rows(outputs, shape[1])
    precision = lax.Precision.HIGHEST if format.dtype == jnp.float32 else None

    def backward(weight: Any, dy: jax.Array) -> tuple[jax.Array, None]:
        dy = jnp.pad(dy.astype(jnp.float32), ((0, 0), (0, -outputs % size)))

        def add_block(n: jax.Array, dx: jax.Array) -> jax.Array:
            rows = format.rows(weight, n * size + jnp.arange(size))
            return dx + jnp.dot(
                lax.dynamic_slice_in_dim(dy, n * size, size, 1), rows, precision=precision
            )

        dx = lax.fori_loop(0, dy.shape[1] // size, add_block, jnp.zeros(shape, jnp.float32))
        return dx.astype(dtype), None

    wrapped = jax.custom_vjp(lambda x, weight: product(x, weight))
    wrapped.defvjp(lambda x, weight: (product(x, weight), weight), backward)
    y: jax.Array = wrapped(x, weight)
    return y
