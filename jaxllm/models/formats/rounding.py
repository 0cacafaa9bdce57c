"""Rounds a matrix to codes and scales, with no calibration data."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.compiling import jit
from pallas_kernels.quantised import Code
from pallas_kernels.quantised.matrix import BYTE_SCALES, in_groups, pack, padded

_VALUES_AT_ONCE = 2**22  # This bounds the float32 temporaries.
# A group of integers takes the share of its range that gives the least squared error.
_SHARES = 1.0, 0.95, 0.9, 0.85


class Rounded(NamedTuple):
    """Holds the arrays of a `QuantisedMatrix`, or of some of its groups."""

    codes: jax.Array
    scales: jax.Array
    zeros: jax.Array | None = None
    global_scales: jax.Array | None = None


@functools.partial(jit, static_argnums=(1, 2, 3))
def rounded(matrix: jax.Array, code: Code, group: int, scale_dtype: Any) -> Rounded:
    """Returns the arrays of the `QuantisedMatrix` that is nearest to matrix [rows, inputs]."""

    def of_row(row: jax.Array) -> Rounded:
        groups = in_groups(row[None].astype(jnp.float32), group)[0]
        # On the CPU, a maximum may overlook NaN, which must live on in a scale.
        has_nan = jnp.isnan(groups).any(axis=1)
        if scale_dtype == BYTE_SCALES:
            own = _with_a_global_scale(groups, code, has_nan.any())
        else:
            own = (_integers if code.is_integer else _floats)(groups, code, scale_dtype)
            own = own._replace(scales=jnp.where(has_nan, jnp.nan, own.scales))
        return own._replace(codes=pack(padded(own.codes.reshape(1, -1), group), code.bits)[0])

    rows = -(-_VALUES_AT_ONCE // matrix.shape[1])
    return lax.map(of_row, matrix, batch_size=rows)  # type: ignore[no-any-return]


def _stored(scales: jax.Array, dtype: Any) -> jax.Array:
    """Rounds float32 scales as storing them will. A compiler may drop a pair of conversions."""
    kind = jnp.finfo(dtype)
    normal = lax.reduce_precision(scales, kind.nexp, kind.nmant)
    if kind.dtype != jnp.float16:
        return normal
    # That has no subnormal numbers, which small weights need in this type.
    least = float(kind.smallest_subnormal)
    return jnp.where(scales < float(kind.tiny), jnp.ceil(scales / least) * least, normal)


def _integers(groups: jax.Array, code: Code, scale_dtype: Any) -> Rounded:
    """Rounds groups [n, group] to integers, in a range that holds zero."""
    top = 2**code.bits - 1
    low, high = jnp.minimum(groups.min(axis=1), 0), jnp.maximum(groups.max(axis=1), 0)

    def within(share: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        scales = _stored((high - low) * share / top, scale_dtype)
        steps = jnp.where(scales > 0, scales, 1)
        zeros = jnp.clip(jnp.round(-low * share / steps), 0, top)
        return jnp.clip(jnp.round(groups / steps[:, None]) + zeros[:, None], 0, top), scales, zeros

    def error(share: float) -> jax.Array:
        codes, scales, zeros = within(share)
        return jnp.square((codes - zeros[:, None]) * scales[:, None] - groups).sum(axis=1)

    best = jnp.argmin(jnp.stack([error(share) for share in _SHARES]), axis=0)
    codes, scales, zeros = within(jnp.array(_SHARES)[best])
    return Rounded(codes.astype(jnp.uint8), scales.astype(scale_dtype), zeros.astype(jnp.uint8))


def _floats(groups: jax.Array, code: Code, scale_dtype: Any) -> Rounded:
    """Rounds groups [n, group] so that each one's largest weight gets the largest code."""
    scales = _stored(jnp.abs(groups).max(axis=1) / np.nanmax(code.values), scale_dtype)
    return Rounded(_nearest(groups, scales, code), scales.astype(scale_dtype))


def _with_a_global_scale(groups: jax.Array, code: Code, has_nan: jax.Array) -> Rounded:
    """Rounds a row's groups [n, group] as `_floats` does, and then their scales to e4m3 too."""
    wanted = jnp.abs(groups).max(axis=1) / np.nanmax(code.values)
    outer = jnp.where(has_nan, jnp.nan, wanted.max(keepdims=True) / np.nanmax(Code.E4M3.values))
    scales = _nearest(wanted[None], outer, Code.E4M3)[0]
    # A table gives their values, since a compiler may drop a pair of conversions.
    codes = _nearest(groups, jnp.asarray(Code.E4M3.values)[scales] * outer, code)
    return Rounded(codes, scales, global_scales=outer)


def _nearest(groups: jax.Array, scales: jax.Array, code: Code) -> jax.Array:
    """Returns the uint8 codes of the floats that are nearest to groups [n, group] / scales [n]."""
    largest = np.nanmax(code.values)
    shares = jnp.clip(groups / jnp.where(scales > 0, scales, 1)[:, None], -largest, largest)
    if code is Code.E4M3:
        return jnp.nan_to_num(shares).astype(jnp.float8_e4m3fn).view(jnp.uint8)
    ranked = np.argsort(code.values).astype(np.uint8)
    edges = (code.values[ranked[1:]] + code.values[ranked[:-1]]) / 2
    return jnp.asarray(ranked)[sum(shares > edge for edge in edges)]
