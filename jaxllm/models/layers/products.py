"""Multiplies by a matrix in each weight format, with XLA. These products have gradients."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.models.formats import Dense, Int8, Weight, WeightFormat
from jaxllm.models.formats.int8 import LARGEST, Int8Weight
from pallas_kernels.quantised import xla

_RADIX = 2 * LARGEST  # The second digit of an input spans half a step of the first, each way.


def product(x: jax.Array, weight: Weight, format: WeightFormat, dtype: DTypeLike) -> jax.Array:
    """Multiplies x [tokens, in] by a weight [out, in], and returns [tokens, out] of `dtype`."""
    if isinstance(format, Dense):
        return _dense(x, weight, dtype)
    if isinstance(format, Int8):
        return _frozen(format, functools.partial(_int8, dtype=dtype), x, weight)

    def of_block(x: jax.Array, block: jax.Array) -> jax.Array:
        return _dense(x, block.astype(format.dtype), dtype)

    return _frozen(format, functools.partial(xla.multiply, of_block), *format.arranged(x, weight))


def _dense(x: jax.Array, matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    out: jax.Array = lax.platform_dependent(
        x.astype(matrix.dtype),
        cpu=lambda x: _dense_on_cpu(x, matrix).astype(dtype),
        default=lambda x: _dot(x, matrix, dtype),
    )
    return out


def _dot(left: jax.Array, right: jax.Array, result: DTypeLike, axis: int = 1) -> jax.Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return lax.dot_general(left, right, (((1,), (axis,)), ((), ())), precision, result)


def _dense_on_cpu(x: jax.Array, matrix: jax.Array) -> jax.Array:
    if matrix.dtype != jnp.float32:
        # The 16-bit kernels only give float32; asking for less widens the matrix first.
        return _dot(x, matrix, jnp.float32)
    # The right operand is repacked at every call, which for a matrix doubles the time of a
    # small batch. The barriers keep XLA from swapping the operands back.
    columns = _dot(matrix, lax.optimization_barrier(x.T), jnp.float32, axis=0)
    return jnp.transpose(lax.optimization_barrier(columns))


def _int8(x: jax.Array, weight: Int8Weight, dtype: DTypeLike) -> jax.Array:
    """Rounds each input to two 8-bit digits, since widening the matrix would copy it.

    That rounding is 254 times finer than the matrix's own.
    """
    x = x.astype(jnp.float32)
    step = jnp.abs(x).max(axis=1, keepdims=True) / LARGEST
    steps = x / jnp.where(step > 0, step, 1)
    high = jnp.round(steps)
    digits = jnp.concatenate([high, jnp.round((steps - high) * _RADIX)]).astype(jnp.int8)
    sums = _dot(digits, weight.values, jnp.int32)
    first, second = jnp.split(sums.astype(jnp.float32), 2)
    return jnp.multiply(first + second / _RADIX, step * (weight.peaks / LARGEST)).astype(dtype)


def _frozen(
    format: WeightFormat, forward: Callable[..., jax.Array], x: jax.Array, weight: Weight
) -> jax.Array:
    """Returns `forward(x, weight)`, with a gradient for x [tokens, in] that decodes by blocks.

    JAX's own would be zero where the inputs are rounded, and would keep each decoded matrix.
    """
    (outputs, _), (shape, dtype) = weight.shape, (x.shape, x.dtype)
    size = xla.block_rows(outputs, shape[1])
    precision = lax.Precision.HIGHEST if format.dtype == jnp.float32 else None

    def backward(weight: Weight, dy: jax.Array) -> tuple[jax.Array, None]:
        dy = jnp.pad(dy.astype(jnp.float32), ((0, 0), (0, -outputs % size)))

        def add_block(n: jax.Array, dx: jax.Array) -> jax.Array:
            rows = format.rows(weight, n * size + jnp.arange(size))
            return dx + jnp.dot(
                lax.dynamic_slice_in_dim(dy, n * size, size, 1), rows, precision=precision
            )

        dx = lax.fori_loop(0, dy.shape[1] // size, add_block, jnp.zeros(shape, jnp.float32))
        return dx.astype(dtype), None

    wrapped = jax.custom_vjp(lambda x, weight: forward(x, weight))
    wrapped.defvjp(lambda x, weight: (forward(x, weight), weight), backward)
    y: jax.Array = wrapped(x, weight)
    return y
