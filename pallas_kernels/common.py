"""Types and helpers that several Pallas kernels share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Ref = Any  # Pallas has no public type for a kernel's arguments in every supported version.
Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Weighted sum, maximum, total weight.


def div_rem(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Returns the quotient and remainder of non-negative x, without the sign handling of `//`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))
