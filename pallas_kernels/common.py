"""Types and helpers that several Pallas kernels share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

Ref = Any  # Pallas has no public type for a kernel's arguments in every supported version.
Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Weighted sum, maximum, total weight.


@dataclasses.dataclass(frozen=True)
class Target:
    """Says what a Mosaic GPU kernel is built for."""

    capability: int = 90  # CUDA's compute capability.
    interpret: bool = False  # Runs on the CPU, looking for races.

    @property
    def is_turing(self) -> bool:
        """Whether it is a T4, which lacks several instructions that later cards have."""
        return self.capability < 80

    @property
    def has_float8(self) -> bool:
        """Whether it has instructions that convert 8-bit floats."""
        return self.capability >= 89 and not self.interpret

    def why_no_kernels(self) -> str | None:
        """Returns what is lacking to run any Mosaic kernel, if anything."""
        if jax.__version_info__ < (0, 11, 2):
            return f"JAX 0.11.2 or newer, not {jax.__version__}"
        return "a card from sm_75" if self.capability < 75 else None

    def why_no_products(self, dtype: str) -> str | None:
        """Returns what Mosaic lacks to multiply this type on the tensor cores, if anything."""
        if lack := self.why_no_kernels():
            return lack
        types = ("float16",) if self.is_turing else ("bfloat16", "float16")
        return None if dtype in types else f"{' or '.join(types)}, not {dtype}"


def maximum(x: jax.Array, y: ArrayLike) -> jax.Array:
    """Returns the larger of two floats in a way that a T4 has. Only a NaN in x is kept."""
    return jnp.where(x < y, y, x)


def minimum(x: jax.Array, y: ArrayLike) -> jax.Array:
    """Returns the smaller of two floats, as `maximum` does the larger."""
    return jnp.where(x > y, y, x)


def div_rem(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Returns the quotient and remainder of non-negative x, without the sign handling of `//`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def strip_for(columns: int, rows: int) -> int | None:
    """Returns the columns of the widest swizzle pattern with which a block can be copied, if any.

    A copy is made of tiles of 8 rows by such a strip, and the four warps need equal shares.
    """
    strips = (n for n in (64, 32, 16) if columns % n == 0)
    return next((n for n in strips if rows // 8 * (columns // n) % 4 == 0), None)
