"""Converts keys and values to and from the bytes of an 8-bit KV cache.

The cache holds uint8, because XLA would widen an array of 8-bit floats around a scatter on a
processor that lacks the type, and so copy the whole cache. All of this also runs inside Mosaic
kernels, on every card.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.common import maximum, minimum

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def is_finite(x: jax.Array) -> jax.Array:
    """Does what `jnp.isfinite` does, which Mosaic lacks."""
    return jnp.abs(x) < jnp.inf


def saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Clips x to the finite range of `dtype`, and returns it as float32. NaN stays NaN."""
    largest = float(jnp.finfo(dtype).max)
    return minimum(maximum(x.astype(jnp.float32), -largest), largest)


def within(dtype: DTypeLike, scaled: jax.Array, x: jax.Array) -> jax.Array:
    """Keeps a multiple of x within the range of `dtype`, so that it is finite wherever x is."""
    return jnp.where(is_finite(x), saturate(scaled, dtype), jnp.nan)


def narrow(x: jax.Array, cache_dtype: str) -> jax.Array:
    """Returns the bytes of the 8-bit floats that are nearest to x, or the even one of two.

    A plain conversion would turn a number that is too large into NaN or infinity, and cards before
    sm_89 have none.
    """
    info, x = jnp.finfo(cache_dtype), saturate(x, cache_dtype)
    dropped, size = 23 - info.nmant, jnp.abs(x)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    rounded = (bits + (bits >> dropped & 1) + (1 << dropped - 1) - 1) >> dropped
    normal = rounded - (126 + info.minexp << info.nmant)
    # The last bit of this float32 is worth the smallest 8-bit float, so adding to it rounds.
    anchor = 2.0 ** (info.minexp + dropped)
    tiny = lax.bitcast_convert_type(size + anchor, jnp.int32) & 0xFF
    code = jnp.where(size < 2.0**info.minexp, tiny, normal)
    sign = lax.bitcast_convert_type(x, jnp.int32) >> 24 & 0x80
    return jnp.where(is_finite(x), code | sign, 0x7F).astype(jnp.uint8)


def widen(
    bits: jax.Array, cache_dtype: str, dtype: DTypeLike, *, has_float8: bool = False
) -> jax.Array:
    """Returns the numbers that bytes stand for, exactly, in a float type of 16 or 32 bits.

    With `has_float8` it uses the conversion that cards have from sm_89. Otherwise it needs only
    integer arithmetic, and so serves XLA, Mosaic and Triton on every processor.
    """
    if has_float8:
        halves = lax.bitcast_convert_type(bits, cache_dtype).astype(jnp.float16)
    elif cache_dtype == E5M2:  # This type is the upper byte of a float16.
        halves = lax.bitcast_convert_type(bits.astype(jnp.int16) << 8, jnp.float16)
    else:
        # The sign, exponent and fraction make a float16 that is 256 times too small. Adding one to
        # the fraction carries into the top bit of the exponent only for NaN, which needs that bit.
        # The shift to the right keeps the sign. A cast through int8 would lose it, because Mosaic
        # ignores a bitcast between two integer types of one width.
        moved = (bits.astype(jnp.int16) << 8 >> 1) & ~0x4000
        halves = lax.bitcast_convert_type(moved | ((moved + 0x80) & 0x4000), jnp.float16) * 256
    # Mosaic has no conversion from one 16-bit float type to the other.
    return halves if halves.dtype == dtype else halves.astype(jnp.float32).astype(dtype)
