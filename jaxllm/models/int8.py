"""Matrices in 8 bits, and products that read them as they are."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

_LARGEST = 127
_RADIX = 2 * _LARGEST  # The second digit of an input spans half a step of the first, each way.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantised:
    """Stands for the matrix values / 127 * peaks, of `dtype`."""

    values: Any  # int8 [rows, columns]
    peaks: Any  # float32 [rows]: the largest magnitude in each.
    dtype: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def like(cls, matrix: jax.ShapeDtypeStruct) -> "Quantised":
        """Empty, as a model's weights are at first."""
        peaks = jax.ShapeDtypeStruct(matrix.shape[:1], jnp.float32)
        return cls(jax.ShapeDtypeStruct(matrix.shape, jnp.int8), peaks, matrix.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def rows(self, ids: jax.Array) -> jax.Array:
        """ids [tokens] to float32 [tokens, columns]."""
        values, peaks = (part.at[ids].get(mode="clip") for part in (self.values, self.peaks))
        return jnp.multiply(values.astype(jnp.float32), peaks[:, None] / _LARGEST)

    def project(self, x: jax.Array) -> jax.Array:
        """x [tokens, columns] to float32 [tokens, rows].

        Widening the matrix would copy it. So each input becomes two 8-bit digits, whose rounding
        is 254 times finer than the matrix's, and one integer product takes both.
        """
        x = x.astype(jnp.float32)
        step = jnp.abs(x).max(axis=1, keepdims=True) / _LARGEST
        steps = x / jnp.where(step > 0, step, 1)
        high = jnp.round(steps)
        digits = jnp.concatenate([high, jnp.round((steps - high) * _RADIX)]).astype(jnp.int8)
        sums = lax.dot_general(
            digits, self.values, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32
        )
        first, second = jnp.split(sums.astype(jnp.float32), 2)
        return jnp.multiply(first + second / _RADIX, step * (self.peaks / _LARGEST))

    def widened(self) -> NDArray[Any]:
        """On the host. Quantising the result gives these values and peaks again."""
        matrix: NDArray[Any] = np.asarray(self.values) / np.float32(_LARGEST)
        matrix *= np.asarray(self.peaks)[:, None]
        return matrix.astype(self.dtype, copy=False)


def is_quantised(value: object) -> bool:
    return isinstance(value, Quantised)


@functools.partial(jax.jit, static_argnums=1)
def quantise(matrix: jax.Array, dtype: Any) -> Quantised:
    """Of matrix [rows, columns], as `dtype` holds it."""
    bits = jnp.finfo(dtype)
    matrix = lax.reduce_precision(matrix.astype(jnp.float32), 8, bits.nmant)
    peaks = jnp.abs(matrix).max(axis=1)
    shares = matrix / jnp.where(peaks > 0, peaks, 1)[:, None]
    return Quantised(jnp.round(shares * _LARGEST).astype(jnp.int8), peaks, dtype)
