"""Compares routing and a grouped product with plain NumPy, on a random case."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.experts.base import ExpertProduct
from pallas_kernels.experts.routing import route

TOLERANCE = 1e-4  # The inputs are exact, and the sums are float32.


def error(
    product: ExpertProduct,
    tokens: int,
    dtype: str,
    experts: int = 4,
    top_k: int = 2,
    inputs: int = 320,
    outputs: int = 128,
) -> float:
    """Returns the worst token's relative error, or NaN.

    The last token is padding, and the second expert is never chosen. Both hold NaN.
    """
    rng, count = np.random.default_rng(0), tokens - 1
    x, weights = (
        rng.normal(size=shape).astype(jnp.dtype(dtype))
        for shape in ((tokens, inputs), (experts, outputs, inputs))
    )
    logits = rng.normal(size=(tokens, experts)).astype(np.float32)
    logits[:, 1] = -100
    x[count:] = logits[count:] = weights[1] = np.nan
    shares = np.exp(logits[:count].astype(np.float64))
    shares *= shares >= np.sort(shares)[:, -top_k, None]
    shares /= shares.sum(axis=1, keepdims=True)
    expected = sum(
        shares[:, [n]] * (x[:count].astype(np.float64) @ weights[n].astype(np.float64).T)
        for n in np.flatnonzero(shares.any(axis=0))
    )

    @jax.jit
    def mixed(x: jax.Array, weights: jax.Array, logits: jax.Array) -> jax.Array:
        tile = product.tile(tokens * top_k, experts)
        routes = route(logits, top_k, tile, renormalise=True, count=jnp.array([count]))
        return routes.combine(product.multiply(x[routes.sources], weights, routes, jnp.float32))

    found = np.asarray(mixed(x, weights.reshape(-1, inputs), logits), np.float64)[:count]
    distance = np.linalg.norm(found - expected, axis=1)
    return float(np.max(distance / np.linalg.norm(expected, axis=1)))
