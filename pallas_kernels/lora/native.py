"""The grouped product on the CPU, through the C++ kernels in `pallas_kernels/native`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.lora.base import GroupedProduct
from pallas_kernels.native.calls import call, floats


@dataclasses.dataclass(frozen=True)
class NativeProduct(GroupedProduct):
    """Applies LoRA adapters in the C++ kernel, which updates its float32 sums in place."""

    def tile(self, tokens: int) -> int:
        return min(tokens, 16)  # The kernel takes no more.

    def add(
        self,
        y: jax.Array,
        x: jax.Array,
        a: jax.Array,
        b: jax.Array,
        widths: tuple[int, ...],
        work: jax.Array,
    ) -> jax.Array:
        sums: jax.Array = call(
            "add_adapters",
            floats(*y.shape),
            *(y.astype(jnp.float32), x.astype(jnp.float32), a, b),
            *(work.reshape(3, -1), np.array(widths, np.int32)),
            updates=True,
        )
        return sums.astype(y.dtype)
