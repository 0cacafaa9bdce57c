"""Rounds a product's inputs to 8-bit floats, for cards from sm_89 and checkpoints that ask."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.quantised.matrix import QuantisedMatrix

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST = 448.0


def rounded(x: jax.Array, group: int) -> tuple[jax.Array, jax.Array]:
    """Maps x [tokens, in] to e4m3 of that shape, and a float32 scale for each group of a token."""
    groups = x.astype(jnp.float32).reshape(len(x), -1, group)
    scales = jnp.abs(groups).max(axis=2) / _LARGEST
    units = groups / jnp.where(scales > 0, scales, 1)[..., None]
    return units.clip(-_LARGEST, _LARGEST).astype(E4M3).reshape(x.shape), scales


def multiply(x: jax.Array, weights: QuantisedMatrix) -> jax.Array:
    """Maps x [tokens, in] to float32 [tokens, out] with cuBLAS. Each row has a single scale."""
    units, scales = rounded(x, x.shape[1])
    codes, over_inputs = weights.codes.view(E4M3), (((1,), (1,)), ((), ()))
    # The sums would overflow a float16, and as float32 they would be twice the bytes to pass on.
    sums = lax.dot_general(units, codes, over_inputs, preferred_element_type=jnp.bfloat16)
    return sums * scales * weights.scales.astype(jnp.float32).T  # type: ignore[no-any-return]
