"""Says how the product kernel holds a block of weights in shared memory, and multiplies by it.

This is all that differs between plain and quantised matrices.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, div_rem, strip_for
from pallas_kernels.experts import decoding
from pallas_kernels.mosaic.product import Product
from pallas_kernels.quantised import Code, QuantisedMatrix, float8_inputs

# For each run of inputs: the weights' scales [rows], then any zeros [rows] or x's scales [tile].
# NVFP4 has a single run, whose scales are [rows, groups].
Factors = list[list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class PlainTiles:
    """Multiplies by 16-bit floats, straight from shared memory."""

    product: Product
    block: int  # The inputs that a program takes at a time.

    @property
    def per_element(self) -> int:
        """The inputs that one element of the matrix holds."""
        return 1

    def operands(self, x: jax.Array, weights: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns the arrays [rows, any] of x and of the weights. The first of each is copied."""
        return [x], [weights]

    def weight_buffers(self, shape: tuple[int, ...], dtype: Any, rows: int) -> Any:
        """Returns the type of shared memory [..., length] into which so many rows are copied."""
        size = jnp.dtype(dtype).itemsize
        strip = strip_for(shape[-1] * size // 2, rows)  # It counts elements of two bytes.
        return mosaic.swizzled(shape, dtype, strip and 2 * strip // size)

    def x_buffers(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.weight_buffers(shape, dtype, shape[-2])

    def factors(self, of_x: list[Ref], of_weights: list[Ref], start: jax.Array, at: int) -> Factors:
        """Reads what the other arrays [a program's rows, any] hold for the block from `start`.

        The matrix's inputs begin at `at` in the weights' rows.
        """
        return []

    def global_scales(self, of_weights: list[Ref], at: int) -> jax.Array | None:
        """Reads any factors [a program's rows] that multiply the finished sums."""
        return None

    def left(self, x: Ref) -> Any:
        """Reads a block of x [tile, block] into registers."""
        return mosaic.load(x, self.product.left)

    def add(self, sums: jax.Array, left: Any, weights: Ref, factors: Factors) -> jax.Array:
        """Adds the product with a block of weights [rows, length] to sums [tile, rows]."""
        return self.product.add(sums, left, weights, transposed=True)


@dataclasses.dataclass(frozen=True)
class QuantisedTiles(PlainTiles):
    """Copies codes, and decodes them in registers to the 16-bit floats that the product takes.

    The scales multiply the float32 sums over each run of inputs, so they round no weight.
    """

    code: Code
    group: int

    @property
    def per_element(self) -> int:
        return 8 // self.code.bits

    @property
    def _runs(self) -> list[slice]:
        """Cuts a block into runs of inputs that are sure to share a scale."""
        length = math.gcd(self.group, self.block)
        return [slice(start, start + length) for start in range(0, self.block, length)]

    def operands(self, x: jax.Array, weights: QuantisedMatrix) -> Any:
        return [x], jax.tree.leaves((weights.codes, weights.scales, weights.zeros))

    def x_buffers(self, shape: tuple[int, ...], dtype: Any) -> Any:
        # With a wider pattern, the threads' reads of 16 bytes would meet in their banks.
        return mosaic.swizzled(shape, dtype, decoding.UNIT)

    def factors(self, of_x: list[Ref], of_weights: list[Ref], start: jax.Array, at: int) -> Factors:
        result, right = self.product.result, self.product.right
        layouts = zip(of_weights, (decoding.SCALES, right.reduce(0)), strict=False)
        arrays = [(array, at // self.group, layout) for array, layout in layouts]
        arrays += [(scales, 0, result.reduce(1)) for scales in of_x]
        first, starts = div_rem(start, self.group)[0], [run.start for run in self._runs]
        if self.block % self.group:
            groups = [div_rem(start + n, self.group)[0] for n in starts]
        else:  # These offsets become part of the instructions that load.
            groups = [first + n // self.group for n in starts]
        return [[mosaic.load(a.at[:, n + at], layout) for a, at, layout in arrays] for n in groups]

    def left(self, x: Ref) -> jax.Array:
        return decoding.inputs(self.product, x)

    def add(self, sums: jax.Array, left: Any, weights: Ref, factors: Factors) -> jax.Array:
        product, packed = self.product, mosaic.load(weights, decoding.codes_layout(self.code))
        for run, (scales, *zeros) in zip(self._runs, factors, strict=True):
            codes = packed[:, run.start // self.per_element : run.stop // self.per_element]
            right = decoding.weights(product, self.code, codes, *zeros)
            own = product.add_values(product.full(sums.shape, 0), left[:, run], right)
            sums += decoding.scaled(product, own, scales)
        return sums


@dataclasses.dataclass(frozen=True)
class Nvfp4Tiles(QuantisedTiles):
    """Multiplies each weight by its e4m3 scale as it is decoded, which is exact in 16 bits.

    The tensor cores mix two such groups in each sum, so the sums could not be scaled instead.
    """

    def operands(self, x: jax.Array, weights: QuantisedMatrix) -> Any:
        return [x], [weights.codes, weights.scales, weights.global_scales]

    def factors(self, of_x: list[Ref], of_weights: list[Ref], start: jax.Array, at: int) -> Factors:
        count = self.block // self.group
        # As a multiple of their count, the place of the scales allows one load for them all.
        first = (div_rem(start, self.block)[0] + at // self.block) * count
        own = of_weights[0].at[:, pl.ds(first, count)]
        return [[mosaic.load(own, decoding.byte_scales_layout(count))]]

    def global_scales(self, of_weights: list[Ref], at: int) -> jax.Array:
        return mosaic.load(of_weights[1].at[:, int(at > 0)], decoding.SCALES)

    def add(self, sums: jax.Array, left: Any, weights: Ref, factors: Factors) -> jax.Array:
        codes, [[scales]] = mosaic.load(weights, decoding.codes_layout(self.code)), factors
        right = decoding.weights(self.product, self.code, codes, byte_scales=scales)
        return self.product.add_values(sums, left, right)


@dataclasses.dataclass(frozen=True)
class Float8Tiles(QuantisedTiles):
    """Rounds x to 8-bit floats beforehand, and multiplies them by the codes as they are."""

    def operands(self, x: jax.Array, weights: QuantisedMatrix) -> Any:
        rounded, scales = float8_inputs.rounded(x, self.group)
        return [rounded.view(jnp.uint8), scales], [weights.codes, weights.scales]

    def x_buffers(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.weight_buffers(shape, dtype, shape[-2])

    def left(self, x: Ref) -> jax.Array:
        return lax.bitcast_convert_type(mosaic.load(x, self.product.left), self.product.dtype)

    def add(self, sums: jax.Array, left: Any, weights: Ref, factors: Factors) -> jax.Array:
        product, bits = self.product, mosaic.load(weights.transpose((1, 0)), self.product.right)
        right = lax.bitcast_convert_type(bits, product.dtype)
        for run, (scales, scales_of_x) in zip(self._runs, factors, strict=True):
            own = product.add_values(product.full(sums.shape, 0), left[:, run], right[run])
            sums += decoding.scaled(product, own * product.spread(scales_of_x, own), scales)
        return sums
