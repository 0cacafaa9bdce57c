"""The int8 weight format, whose products read the 8-bit matrix without widening it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxllm.models.formats.base import PackedWeight, WeightFormat, padded_on_a_card
from pallas_kernels.compiling import jit

LARGEST = 127


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Int8Weight(PackedWeight):
    """Holds a quantised matrix, which stands for `values / 127 * peaks[:, None]`."""

    values: Any  # int8 [rows, columns]
    peaks: Any  # float32 [rows]: the largest magnitude in each row.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


@dataclasses.dataclass(frozen=True)
class Int8(WeightFormat):
    """Stores a matrix as int8, with one scale for each row."""

    trainable = False
    product_copies = 3  # Each input has two digits.

    def empty(self, shape: tuple[int, ...]) -> Int8Weight:
        peaks = jax.ShapeDtypeStruct(shape[:1], jnp.float32)
        return Int8Weight(jax.ShapeDtypeStruct(shape, jnp.int8), peaks)

    def encode(self, matrix: jax.Array) -> Int8Weight:
        weight: Int8Weight = _quantise(matrix, self.dtype)
        return weight

    def dequantize(self, weight: Int8Weight) -> NDArray[Any]:
        matrix: NDArray[Any] = np.asarray(weight.values) / np.float32(LARGEST)
        matrix *= np.asarray(weight.peaks)[:, None]
        return matrix.astype(self.dtype, copy=False)

    def rows(self, weight: Int8Weight, ids: jax.Array) -> jax.Array:
        values, peaks = (part.at[ids].get(mode="clip") for part in (weight.values, weight.peaks))
        return jnp.multiply(values.astype(jnp.float32), peaks[:, None] / LARGEST)

    def temporary_bytes(self, shape: tuple[int, ...], *, on_gpu: bool) -> int:
        return padded_on_a_card(shape) if on_gpu else 0


@functools.partial(jit, static_argnums=1)
def _quantise(matrix: jax.Array, dtype: Any) -> Int8Weight:
    """Quantises matrix [rows, columns], after rounding it to the precision of `dtype`."""
    bits = jnp.finfo(dtype)
    matrix = lax.reduce_precision(matrix.astype(jnp.float32), 8, bits.nmant)
    peaks = jnp.abs(matrix).max(axis=1)
    shares = matrix / jnp.where(peaks > 0, peaks, 1)[:, None]
    return Int8Weight(jnp.round(shares * LARGEST).astype(jnp.int8), peaks)
