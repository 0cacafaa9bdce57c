"""The interface of a kernel for the grouped product, which multiplies each row by its expert."""

import abc

import jax
from jax.typing import DTypeLike

from pallas_kernels.experts.routing import Routes


class ExpertProduct(abc.ABC):
    """The base class of kernels that multiply by plain floating-point matrices."""

    @abc.abstractmethod
    def tile(self, choices: int, experts: int) -> int:
        """Returns the rows of a tile, for a step whose tokens make so many choices in all."""

    @abc.abstractmethod
    def multiply(
        self, x: jax.Array, weights: jax.Array, routes: Routes, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies x [rows, in] by weights [experts * out, in], and returns [rows, out].

        It sums in float32. Rows that no token has may hold anything, in x and in the result.
        """
