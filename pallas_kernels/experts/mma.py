"""The grouped product on Pallas's Mosaic GPU backend, for every card from sm_80 on.

Pallas takes a second to import, so that waits until a kernel is traced.
"""

import dataclasses

import jax
from jax.typing import DTypeLike

from pallas_kernels.experts.base import ExpertProduct
from pallas_kernels.experts.routing import Routes

BLOCK = 64  # A program takes so many inputs at a time, and has so many outputs, or twice that.
_SHORT_TILE, _TALL_TILE = 16, 64


@dataclasses.dataclass(frozen=True)
class MmaExpertProduct(ExpertProduct):
    """Multiplies with the tensor cores' `mma` instruction, reading each matrix where it lies."""

    capability: int = 90
    interpret: bool = False  # Runs on the CPU, looking for races.

    @staticmethod
    def supports(dtype: str, *sides: int) -> bool:
        """Returns whether it can multiply by matrices of this type whose sides are among these."""
        fits = dtype in ("bfloat16", "float16") and not any(side % BLOCK for side in sides)
        return fits and jax.__version_info__ >= (0, 11, 2)

    def tile(self, choices: int, experts: int) -> int:
        return _SHORT_TILE if choices <= _SHORT_TILE * experts else _TALL_TILE

    def multiply(
        self, x: jax.Array, weights: jax.Array, routes: Routes, dtype: DTypeLike
    ) -> jax.Array:
        from pallas_kernels.experts.mma_kernel import multiply

        tma = self.interpret or self.capability >= 90
        x = x.astype(weights.dtype)
        return multiply(x, weights, routes, dtype, BLOCK, tma=tma, interpret=self.interpret)
