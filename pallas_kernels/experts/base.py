"""The interface of a card's kernels for experts, which route tokens and multiply their rows."""

import abc

import jax
from jax.typing import DTypeLike

from pallas_kernels.experts.gating import Gating
from pallas_kernels.experts.routing import Routes
from pallas_kernels.quantised import QuantisedMatrix

Weights = jax.Array | QuantisedMatrix


class GroupedMatmul(abc.ABC):
    """The base class of kernels that multiply by plain or quantised matrices.

    A quantised matrix with no experts is the case of a single expert.
    """

    @abc.abstractmethod
    def can_multiply(self, weights: object, experts: int = 1) -> bool:
        """Returns whether it can multiply by these weights, whose arrays may be only shapes."""

    @abc.abstractmethod
    def tile(self, choices: int, experts: int) -> int:
        """Returns the rows of a tile, for a step whose tokens make so many choices in all."""

    @abc.abstractmethod
    def can_score(self, tokens: int, experts: int, hidden: int) -> bool:
        """Returns whether `score` serves these sizes. Otherwise XLA normalises and multiplies."""

    @abc.abstractmethod
    def score(
        self, x: jax.Array, gain: jax.Array, eps: float, router: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Applies an RMS norm to float32 x [tokens, hidden], and then the router [experts, hidden].

        Returns the normalised x in the router's dtype, and float32 logits [tokens, experts].
        """

    @abc.abstractmethod
    def route(
        self,
        x: jax.Array,
        logits: jax.Array,
        top_k: int,
        tile: int,
        *,
        renormalise: bool,
        count: jax.Array | None = None,
    ) -> tuple[jax.Array, Routes]:
        """Does what `routing.route` does, for any tile and whatever will multiply the rows."""

    @abc.abstractmethod
    def multiply(
        self, x: jax.Array, weights: Weights, routes: Routes | None, dtype: DTypeLike
    ) -> jax.Array:
        """Multiplies x [rows, in] by weights [experts * out, in], and returns [rows, out].

        x has the 16-bit type of the product, and is arranged as a quantised matrix needs. The sums
        are float32. Rows that no token has may hold anything, in x and in the result.
        """

    @abc.abstractmethod
    def multiply_gated(
        self,
        x: jax.Array,
        weights: Weights,
        routes: Routes,
        dtype: DTypeLike,
        gating: Gating,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Multiplies as `multiply` does, and returns the gating's result [rows, out / 2].

        Any float32 bias [experts, out] is added before the gating.
        """
