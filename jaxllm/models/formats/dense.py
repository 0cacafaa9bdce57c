"""Weights as plain arrays of floats."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxllm.models.formats.base import WeightFormat, padded_on_a_card


@dataclasses.dataclass(frozen=True)
class Dense(WeightFormat):
    """Stores a matrix as a plain floating-point array.

    A float32 matrix from a 16-bit checkpoint may stay in 16 bits for the native kernels. They widen
    it in registers, which gives the same results from half the bytes.
    """

    trainable = True
    product_copies = 2

    def empty(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.dtype)

    def encode(self, matrix: jax.Array) -> jax.Array:
        return matrix if matrix.dtype == self.dtype else matrix.astype(self.dtype)

    def dtype_of(self, weight: jax.Array) -> Any:
        """Returns the weight's own dtype, since a trainer may have cast its copy of the model."""
        return weight.dtype

    def can_keep(self, dtype: DTypeLike, *, narrow: bool = False) -> bool:
        narrower = self.dtype == jnp.float32 and dtype in (jnp.bfloat16, jnp.float16)
        return bool(dtype == self.dtype or (narrow and narrower))

    def widened(self, weight: jax.Array) -> jax.Array:
        return self.encode(weight)

    def dequantize(self, weight: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(weight, self.dtype)

    def rows(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        return weight.at[ids].get(mode="clip").astype(jnp.float32)

    def temporary_bytes(self, shape: tuple[int, ...], *, on_gpu: bool) -> int:
        """Returns the size of a card's padded copy, or of the CPU's float32 copy.

        A CPU without 16-bit instructions widens a 16-bit matrix to multiply it.
        """
        size: int = self.dtype.itemsize
        if on_gpu:
            return size * padded_on_a_card(shape)
        return 0 if size == 4 else 4 * math.prod(shape)
