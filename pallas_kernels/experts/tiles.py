"""Says how the product kernel holds a block of weights in shared memory, and multiplies by it.

This is all that differs between plain and quantised matrices.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import mosaic
from pallas_kernels.attention import float8
from pallas_kernels.common import Ref, div_rem
from pallas_kernels.mosaic.product import Product
from pallas_kernels.quantised import Code, QuantisedMatrix

Corner = tuple[jax.Array, Any]  # The first row and the first input of a block of weights.
Factors = list[list[jax.Array]]  # For each run of inputs, its scales [rows] and any zeros [rows].


@dataclasses.dataclass(frozen=True)
class PlainTiles:
    """Multiplies by 16-bit floats, straight from shared memory."""

    product: Product
    block: int  # The inputs that a program takes at a time.

    @property
    def per_element(self) -> int:
        """The inputs that one element holds, of x and of the matrix as `operands` gives them."""
        return 1

    def operands(self, x: jax.Array, weights: Any) -> tuple[jax.Array, list[jax.Array]]:
        """Returns x, and the weights' arrays [rows, any]. The first is copied in blocks."""
        return x, [weights]

    def factors(self, arrays: list[Ref], corner: Corner, rows: int) -> Factors:
        """Reads what the other arrays hold for a block. The kernel asks before it waits for it."""
        return []

    def left(self, x: Ref) -> Any:
        """Reads a block of x [tile, block] into registers."""
        return mosaic.load(x, self.product.left)

    def add(self, sums: jax.Array, left: Any, weights: Ref, factors: Factors) -> jax.Array:
        """Adds the product with a block of weights [rows, block] to sums [tile, rows]."""
        return self.product.add(sums, left, weights, transposed=True)


@dataclasses.dataclass(frozen=True)
class QuantisedTiles(PlainTiles):
    """Copies codes, and decodes them in registers to the 16-bit floats that the product takes.

    Two 4-bit codes that share a byte stay in their thread. So the lower ones multiply the even
    inputs, and the upper ones the odd inputs, which are likewise read in pairs and parted.
    """

    code: Code
    group: int

    @property
    def per_element(self) -> int:
        return 8 // self.code.bits

    @property
    def _run(self) -> int:
        """The inputs of a block that are sure to share a scale."""
        return math.gcd(self.group, self.block)

    def operands(self, x: jax.Array, weights: QuantisedMatrix) -> tuple[jax.Array, list[jax.Array]]:
        arrays = jax.tree.leaves((weights.codes, weights.scales, weights.zeros))
        return x.view(jnp.int32) if self.per_element == 2 else x, arrays

    def factors(self, arrays: list[Ref], corner: Corner, rows: int) -> Factors:
        (row, start), layout = corner, self.product.right.reduce(0)
        groups = (div_rem(start + n, self.group)[0] for n in range(0, self.block, self._run))
        return [[mosaic.load(a.at[pl.ds(row, rows), n], layout) for a in arrays] for n in groups]

    def left(self, x: Ref) -> list[jax.Array]:
        values: jax.Array = super().left(x)
        if self.per_element == 1:
            return [values]
        halves = (half.astype(jnp.int16) for half in (values, values >> 16))
        return [lax.bitcast_convert_type(half, self.product.dtype) for half in halves]

    def add(self, sums: jax.Array, left: Any, weights: Ref, factors: Factors) -> jax.Array:
        product, length = self.product, self._run // self.per_element
        packed = mosaic.load(weights.transpose((1, 0)), product.right)
        for n, (scales, *zeros) in enumerate(factors):
            run = slice(n * length, (n + 1) * length)
            spread = functools.partial(
                mosaic.spread, shape=(length, sums.shape[1]), axis=1, layout=product.right
            )
            for x, values in zip(left, self._values(packed[run]), strict=True):
                if zeros:
                    values -= spread(_biased(zeros[0].astype(jnp.int32)))
                values *= spread(scales.astype(jnp.float32))
                sums = product.add_values(sums, x[:, run], values.astype(product.dtype))
        return sums

    def _values(self, packed: jax.Array) -> list[jax.Array]:
        """Maps bytes to the float32 value of each code in them. Integers are `_biased`."""
        if self.code is Code.E4M3:
            has_float8 = self.product.target.has_float8
            return [float8.widen(packed, float8.E4M3, jnp.float32, has_float8=has_float8)]
        codes = packed.astype(jnp.int32)
        if self.code is Code.UINT8:
            return [_biased(codes)]
        decode = {Code.UINT4: _biased, Code.E2M1: _e2m1, Code.NF4: _nf4}[self.code]
        return [decode(codes & 15), decode(codes >> 4)]


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _biased(integers: jax.Array) -> jax.Array:
    """Returns 2^23 plus each small integer, which takes a card less time than a conversion."""
    return _as_float(integers | 0x4B000000)


def _e2m1(codes: jax.Array) -> jax.Array:
    """Reads each code as a normal float. Only a subnormal one is then above the other candidate."""
    normal = ((codes & 7) << 22) + (126 << 23)
    subnormal = lax.bitcast_convert_type(2 * _as_float(normal) - 1, jnp.int32)
    # Neither is negative, so their bits are in the order of their values.
    return _as_float(jnp.minimum(normal, subnormal) | (codes >> 3 << 31))


def _nf4(codes: jax.Array) -> jax.Array:
    """Looks codes up by halving the table for each bit, as registers cannot be indexed."""
    values: list[Any] = [np.float32(value) for value in Code.NF4.values]
    for bit in 1, 2, 4, 8:
        is_set = codes & bit != 0
        values = [jnp.where(is_set, b, a) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]  # type: ignore[no-any-return]
