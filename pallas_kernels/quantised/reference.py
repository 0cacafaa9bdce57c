"""Makes random quantised matrices, with their values worked out in plain NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.quantised.matrix import BYTE_SCALES, Code, QuantisedMatrix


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
    scales, global_scales = scales.astype(jnp.dtype(scale_dtype)), None
    factors = scales.astype(np.float64)
    if scale_dtype == BYTE_SCALES:  # They take every positive value, the subnormal ones too.
        scales = rng.integers(1, 0x7F, scales.shape, np.uint8)
        global_scales = (rng.uniform(0.5, 2, (rows, 1)) / (128 * table.max())).astype(np.float32)
        factors = scales.view(jnp.float8_e4m3fn).astype(np.float64) * global_scales
    values, zeros = table[codes].astype(np.float64), None
    if code.is_integer:
        zeros = rng.integers(len(table), size=scales.shape, dtype=np.uint8)
        values -= zeros.repeat(group, axis=1)
    packed = codes if code.bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]
    matrix = QuantisedMatrix(
        packed, scales, zeros, None, code, group, inputs, global_scales=global_scales
    )
    return matrix, values * factors.repeat(group, axis=1)
