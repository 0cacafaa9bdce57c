"""Compares the kernels for experts with plain NumPy, on random cases."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from pallas_kernels.compiling import jit
from pallas_kernels.experts.gating import ClampedGating, Gating, GeluGating
from pallas_kernels.experts.mma import GroupedMatmul
from pallas_kernels.quantised import QuantisedMatrix
from pallas_kernels.quantised.reference import Layout, random_matrix

TOLERANCE = 1e-4  # The inputs are exact, and the sums are float32.
GATINGS = Gating(), GeluGating(), ClampedGating(alpha=1.702, limit=1.5)

_EPS = 0.1  # It is large enough to show in a norm.

Floats = NDArray[np.float64]


def error(
    product: GroupedMatmul,
    tokens: int,
    dtype: str,
    experts: int = 4,
    top_k: int = 2,
    inputs: int = 320,
    outputs: int = 128,
    gating: Gating | None = None,
    *,
    renormalise: bool = True,
    layout: Layout | None = None,
) -> float:
    """Routes, multiplies and combines, and returns the worst token's relative error, or NaN.

    The last token is padding, and the second expert is never chosen. Both hold NaN. Many logits
    are tied. A gating whose rows are interleaved also gets a bias, as in gpt-oss. With a
    `layout`, the weights are quantised.
    """
    rng, count = np.random.default_rng(0), tokens - 1
    x = rng.normal(size=(tokens, inputs)).astype(jnp.dtype(dtype))
    weights = rng.normal(0, inputs**-0.5, (experts, outputs, inputs)).astype(x.dtype)
    has_bias = gating and gating.interleaved
    bias = rng.normal(size=(experts, outputs)).astype(np.float32) if has_bias else None
    logits = rng.normal(-1, 1, (tokens, experts)).round(1).astype(np.float32)
    logits[:, 1] = -100
    x = _fit_for(layout, x)
    x[count:] = logits[count:] = weights[1] = np.nan
    operand: Any = weights.reshape(-1, inputs)
    if layout:
        operand, values = _quantised(layout, operand.shape, dtype)
        floats = operand.scales if operand.global_scales is None else operand.global_scales
        floats[outputs : 2 * outputs], weights = np.nan, values.reshape(weights.shape)

    shares = np.exp(logits[:count].astype(np.float64))
    chosen = np.argsort(-shares, axis=1, kind="stable").argsort(axis=1) < top_k
    shares /= (shares * chosen if renormalise else shares).sum(axis=1, keepdims=True)
    expected = np.zeros((count, outputs // 2 if gating else outputs))
    for n in np.flatnonzero(chosen.any(axis=0)):
        own = np.flatnonzero(chosen[:, n])
        y = x[own].astype(np.float64) @ weights[n].astype(np.float64).T
        y = y if bias is None else y + bias[n]
        expected[own] += shares[own, n, None] * (_gated(y, gating) if gating else y)

    @jit
    def mixed(x: jax.Array, weights: Any, logits: jax.Array, bias: Any) -> jax.Array:
        tile, real = product.tile(tokens * top_k, experts), jnp.array([count], jnp.int32)
        rows, routes = product.route(x, logits, top_k, tile, renormalise=renormalise, count=real)
        if gating:
            y = product.multiply(rows, weights, routes, jnp.float32, gating, bias)
        else:
            y = product.multiply(rows, weights, routes, jnp.float32)
        return routes.combine(y)

    return _distance(mixed(x, operand, logits, bias)[:count], expected)


def _quantised(layout: Layout, shape: tuple[int, int], dtype: str) -> tuple[QuantisedMatrix, Any]:
    """Returns a random matrix, and its values as the product must round them."""
    matrix, values = random_matrix(layout.code, shape, layout.group, layout.scale_dtype)
    if matrix.global_scales is not None:  # No value of NVFP4 is rounded.
        return matrix, values
    scales = matrix.scales.astype(np.float64).repeat(layout.group, axis=1)
    unscaled = (values / scales).astype(np.float32).astype(jnp.dtype(dtype)).astype(np.float64)
    return dataclasses.replace(matrix, float8_inputs=layout.float8_inputs), unscaled * scales


def _fit_for(layout: Layout | None, x: NDArray[Any]) -> NDArray[Any]:
    """Returns inputs [tokens, in] near x, which no rounding that the layout asks for changes."""
    if not (layout and layout.float8_inputs):
        return x
    groups = (100 * x).clip(-448, 448).astype(jnp.float8_e4m3fn).reshape(len(x), -1, layout.group)
    groups[..., 0] = 448
    scales = 2.0 ** np.random.default_rng(1).integers(-9, -5, (*groups.shape[:2], 1))
    return np.asarray(groups.astype(np.float64) * scales, x.dtype).reshape(x.shape)


def quantised_error(
    product: GroupedMatmul,
    layout: Layout,
    tokens: int,
    dtype: str,
    inputs: int,
    outputs: int = 128,
    gating: Gating | None = None,
) -> float:
    """Returns the worst token's relative error in a product with one quantised matrix."""
    x = np.random.default_rng(0).normal(size=(tokens, inputs)).astype(jnp.dtype(dtype))
    x, (matrix, values) = _fit_for(layout, x), _quantised(layout, (outputs, inputs), dtype)
    found = jit(lambda x, matrix: product.multiply(x, matrix, None, "float32", gating))(x, matrix)
    expected = x.astype(np.float64) @ values.astype(np.float64).T
    return _distance(found, _gated(expected, gating) if gating else expected)


def quantised_errors(
    product: GroupedMatmul, layout: Layout, dtype: str, *, experts: bool
) -> Iterator[tuple[str, float]]:
    """Yields what `errors` does, for one layout. Rows are long enough to use every stage twice."""
    length = math.lcm(layout.group, 64)
    odd = (1024 // length | 1) * length  # 128 divides this only where it must.
    silu, small = GATINGS[0], dataclasses.replace(product, cores=1)
    cases = {  # The card, tokens, inputs, outputs and gating.
        "divided inputs": (dataclasses.replace(product, cores=3), 16, 4 * odd, 128, None),
        "short tiles with SiLU": (small, 5, odd, 64, silu),
        "tall, wide tiles": (small, 192, odd, 256, None),
        "tall, narrow tiles with SiLU": (product, 64, 2 * odd, 128, silu),
    }
    for name, (card, tokens, inputs, outputs, gating) in cases.items():
        yield name, quantised_error(card, layout, tokens, dtype, inputs, outputs, gating)
    for tokens, gating in ((16, None), (16, GATINGS[2]), (256, GATINGS[0])) if experts else ():
        name = f"{tokens} tokens for experts, {type(gating).__name__ if gating else 'plain'}"
        yield name, error(product, tokens, dtype, 8, 2, odd, 128, gating, layout=layout)


def gated_errors(product: GroupedMatmul, dtype: str) -> Iterator[tuple[str, float]]:
    """Yields what `errors` does, for a gated product with one plain matrix, and any norm."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.04, (128, 576)).astype(jnp.dtype(dtype))
    for tokens, gating in (16, GATINGS[0]), (64, GATINGS[1]):
        x = rng.normal(size=(tokens, 576)).astype(weights.dtype)
        found = jit(product.multiply, static_argnums=(3, 4))(x, weights, None, "float32", gating)
        expected = _gated(x.astype(np.float64) @ weights.astype(np.float64).T, gating)
        yield f"{tokens} tokens", _distance(found, expected)
    for hidden in filter(product.can_normalise, (384, 1024)):
        x, gain, expected = _norm_case(3, hidden)
        found = jit(product.normalise, static_argnums=2)(x, gain, _EPS)
        yield f"a norm of {hidden}", _distance(found, expected) - float(jnp.finfo(dtype).eps) / 2


def _norm_case(tokens: int, hidden: int) -> tuple[NDArray[Any], NDArray[Any], Floats]:
    """Returns float32 tokens and a gain, and their RMS norm."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(tokens, hidden)) * rng.uniform(0.1, 3, (tokens, 1))).astype(np.float32)
    gain = rng.normal(size=hidden).astype(np.float32)
    squares = np.square(x, dtype=np.float64).mean(axis=1, keepdims=True)
    return x, gain, x / np.sqrt(squares + _EPS) * gain


def score_error(
    product: GroupedMatmul, tokens: int, dtype: str, experts: int = 16, hidden: int = 512
) -> float:
    """Returns the worst relative error of `score`, beyond its rounding of the normalised tokens."""
    x, gain, expected = _norm_case(tokens, hidden)
    router = np.random.default_rng(1).normal(size=(experts, hidden)).astype(jnp.dtype(dtype))
    found = jit(product.score, static_argnums=2)(x, gain, _EPS, router)
    normed, logits = (np.asarray(each, np.float64) for each in found)
    beyond_rounding = _distance(normed, expected) - float(jnp.finfo(dtype).eps) / 2
    # The logits must be those of the rounded tokens, as they are when XLA multiplies.
    errors = beyond_rounding, _distance(logits, normed @ router.astype(np.float64).T)
    return float(np.max(errors))


def errors(product: GroupedMatmul, dtype: str) -> Iterator[tuple[str, float]]:
    """Yields a name and an error for each of a few small cases, which take every kernel's paths."""
    silu, gelu, clamped = GATINGS
    cases = {  # Tokens, experts, outputs and gating. XLA routes where there are four experts.
        "tall, narrow tiles": (256, 4, 192, None),
        "tall, wide tiles": (256, 4, 128, None),
        "short tiles": (16, 8, 128, None),
        "short tiles with SiLU": (64, 64, 128, silu),
        "short tiles with clamps": (16, 8, 128, clamped),
        "tall tiles with GELU": (256, 8, 256, gelu),
        "tall tiles with clamps": (256, 8, 256, clamped),
    }
    for name, (tokens, experts, outputs, gating) in cases.items():
        options: dict[str, Any] = {"gating": gating, "renormalise": gating != silu}
        yield name, error(product, tokens, dtype, experts, outputs=outputs, **options)
    yield "the router's scores", score_error(product, 16, dtype)


def _gated(y: Floats, gating: Gating) -> Floats:
    """Maps y [rows, out] to [rows, out / 2], by the formulas that the models' authors give."""
    if isinstance(gating, ClampedGating):
        gate, up = np.minimum(y[:, ::2], gating.limit), y[:, 1::2].clip(-gating.limit, gating.limit)
        return np.asarray(gate / (1 + np.exp(-gating.alpha * gate)) * (up + 1))
    gate, up = np.split(y, 2, axis=1)
    if isinstance(gating, GeluGating):
        curve = np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))
        return np.asarray(gate / 2 * (1 + curve) * up)
    return np.asarray(gate / (1 + np.exp(-gate)) * up)


def _distance(found: Any, expected: Floats) -> float:
    """Returns the largest relative distance between a row of `found` and that of `expected`."""
    distance = np.linalg.norm(np.asarray(found, np.float64) - expected, axis=1)
    return float(np.max(distance / np.linalg.norm(expected, axis=1)))
