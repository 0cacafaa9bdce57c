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


def strip_for(columns: int, rows: int) -> int | None:
    """Returns the columns of the widest swizzle pattern with which a block can be copied, if any.

    A copy is made of tiles of 8 rows by such a strip, and the four warps need equal shares.
    """
    strips = (n for n in (64, 32, 16) if columns % n == 0)
    return next((n for n in strips if rows // 8 * (columns // n) % 4 == 0), None)
