"""Routing and the grouped product on Pallas's Mosaic GPU backend, for every card from the T4 on.

Pallas takes a second to import, so that waits until a kernel is traced.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common import Target
from pallas_kernels.experts.card import BLOCK
from pallas_kernels.experts.gating import Gating
from pallas_kernels.experts.routing import Routes, route
from pallas_kernels.quantised import QuantisedMatrix
from pallas_kernels.quantised.matrix import BYTE_SCALES, NVFP4_GROUP

GROUP_MULTIPLE = 32  # Four threads decode so many of a row's codes, which must share a scale.
_SHORT_TILE, _TALL_TILE = 16, 64
# Each tile decodes the weights anew. From so many tokens, XLA decodes them once for cuBLAS.
_DECODED_ONCE = 512
# Every program of the routing kernel ranks all of a bucket's logits, so XLA takes larger buckets.
_MOST_LOGITS, _MOST_TOKENS, _MOST_EXPERTS = 2**15, 512, 512
# The router's kernel has no tensor cores, and keeps a whole token in the registers of one warp.
_MOST_PRODUCTS, _MOST_HIDDEN = 2**24, 3072
_WIDEST_NORM = 8192  # A program keeps a whole token and the gain in its registers.


def takes_groups(group: int, scale_dtype: str) -> bool:
    """Returns whether the product kernel takes groups of this size, with scales of this type."""
    return group == NVFP4_GROUP if scale_dtype == BYTE_SCALES else not group % GROUP_MULTIPLE


@dataclasses.dataclass(frozen=True)
class GroupedMatmul:
    """Multiplies with the tensor cores' `mma` instruction, reading each matrix where it lies.

    A quantised matrix with no experts is the case of a single expert.
    """

    capability: int = 90
    interpret: bool = False  # Runs on the CPU, looking for races.
    cores: int = 132  # The card's multiprocessors.

    @property
    def target(self) -> Target:
        return Target(self.capability, self.interpret)

    def supports(self, dtype: str) -> bool:
        """Returns whether it can serve an engine of this dtype."""
        return not self.target.why_no_products(dtype)

    def can_multiply(self, weights: object, experts: int = 1) -> bool:
        """Returns whether it can multiply by these weights, whose arrays may be only shapes."""
        if isinstance(weights, QuantisedMatrix):
            rows, inputs = weights.shape[0], weights.scales.shape[1] * weights.group
            divides = not (inputs % BLOCK or rows // experts % BLOCK)
            return divides and takes_groups(weights.group, weights.scales.dtype.name)
        if not isinstance(weights, jax.Array | jax.ShapeDtypeStruct):
            return False
        return not (weights.shape[1] % BLOCK or weights.shape[0] // experts % BLOCK)

    def beats_cublas(self, tokens: int, weights: jax.Array | QuantisedMatrix) -> bool:
        """Returns whether it should multiply by a matrix without experts, if it can.

        For a plain matrix, the gain is the launch that a gating would take.
        """
        if not isinstance(weights, QuantisedMatrix):
            return tokens <= _TALL_TILE
        if self.is_for_cublas_in_float8(weights):
            return False
        # Hopper and the B200 reach their rate for 8-bit floats only with other instructions.
        is_twice_as_fast = self.in_float8(weights) and self.capability not in range(90, 120)
        return is_twice_as_fast or tokens < _DECODED_ONCE

    def in_float8(self, weights: QuantisedMatrix) -> bool:
        """Returns whether products with these weights round their inputs to 8-bit floats."""
        return weights.float8_inputs and self.target.has_float8

    def is_for_cublas_in_float8(self, weights: QuantisedMatrix) -> bool:
        """Returns whether cuBLAS can multiply by the codes, which needs one scale for each row."""
        return self.in_float8(weights) and weights.scales.shape[1] == 1

    def tile(self, choices: int, experts: int) -> int:
        """Returns the rows of a tile, given how many choices a step's tokens make in all."""
        return _SHORT_TILE if choices <= _SHORT_TILE * experts else _TALL_TILE

    def can_normalise(self, hidden: int) -> bool:
        """Only a T4 needs the kernel, since XLA takes two launches there."""
        return self.target.is_turing and not hidden % 128 and hidden <= _WIDEST_NORM

    def normalise(self, x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
        """Applies an RMS norm to float32 x [tokens, hidden], and returns float16."""
        from pallas_kernels.experts.norm_kernel import normalise

        return normalise(x, gain, eps, self.target)

    def can_score(self, tokens: int, experts: int, hidden: int) -> bool:
        divides = not (tokens % 4 or experts % 8 or hidden % 256)
        return divides and hidden <= _MOST_HIDDEN and tokens * experts * hidden <= _MOST_PRODUCTS

    def score(
        self, x: jax.Array, gain: jax.Array, eps: float, router: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Applies an RMS norm to float32 x [tokens, hidden], and then the router [experts, hidden].

        Returns the normalised x in the router's dtype, and float32 logits [tokens, experts].
        """
        from pallas_kernels.experts.router_kernel import score

        return score(x, gain, eps, router, self.target)

    def _lanes(self, experts: int) -> int:
        """Counts the threads of a warp among which the routing kernel divides a token's logits."""
        # Mosaic reduces integers over a whole warp with an instruction that a T4 lacks.
        return 8 if experts % 32 or self.target.is_turing else 32

    def routes_in_one_launch(self, tokens: int, experts: int) -> bool:
        """Returns whether the routing kernel serves logits [tokens, experts]."""
        lanes = self._lanes(experts)
        divides = not (tokens * lanes % 128 or experts % lanes)
        few = tokens <= _MOST_TOKENS and experts <= (_MOST_EXPERTS if lanes == 32 else 256)
        return divides and few and tokens * experts <= _MOST_LOGITS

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
        if not self.routes_in_one_launch(*logits.shape):
            return route(x, logits, top_k, tile, renormalise=renormalise, count=count)
        from pallas_kernels.experts import routing_kernel

        sizes = top_k, tile, self._lanes(logits.shape[1])
        return routing_kernel.route(
            x, logits, *sizes, renormalise=renormalise, count=count, target=self.target
        )

    def multiply(
        self,
        x: jax.Array,
        weights: jax.Array | QuantisedMatrix,
        routes: Routes | None,
        dtype: DTypeLike,
        gating: Gating | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        """Multiplies x [rows, in] by weights [experts * out, in], and returns [rows, out].

        x has the 16-bit type of the product, and is arranged as a quantised matrix needs. The sums
        are float32. Rows that no token has may hold anything, in x and in the result. A gating
        halves the outputs, after adding any float32 bias [experts, out].
        """
        from pallas_kernels.experts.mma_kernel import multiply

        rows, tile = len(x), routes.tile if routes else self.tile(len(x), 1)
        x = jnp.pad(x, ((0, -rows % tile), (0, 0)))
        return multiply(self, x, weights, routes, tile, dtype, gating, bias)[:rows]
