"""Makes random quantised matrices, with their values worked out in plain NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.quantised.matrix import Code, QuantisedMatrix


class Layout(NamedTuple):
    """Holds all that a kernel is built for, apart from the matrix's shape."""

    code: Code
    group: int
    scale_dtype: str
    float8_inputs: bool = False


def random_matrix(
    code: Code, shape: tuple[int, int], group: int, scale_dtype: str
) -> tuple[QuantisedMatrix, NDArray[np.float64]]:
    """Returns a matrix whose groups need no padding, and the values that it stands for."""
    rng, (rows, inputs), table = np.random.default_rng(0), shape, code.values
    codes = rng.choice(np.flatnonzero(np.isfinite(table)).astype(np.uint8), shape)
    scales = rng.uniform(0.5, 2, (rows, inputs // group)) / np.nanmax(table)
    scales = scales.astype(jnp.dtype(scale_dtype))
    values, zeros = table[codes].astype(np.float64), None
    if code.is_integer:
        zeros = rng.integers(len(table), size=scales.shape, dtype=np.uint8)
        values -= zeros.repeat(group, axis=1)
    packed = codes if code.bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]
    matrix = QuantisedMatrix(packed, scales, zeros, None, code, group, inputs)
    return matrix, values * scales.astype(np.float64).repeat(group, axis=1)
