"""Compares a grouped product with plain NumPy, on a random case."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.compiling import jit
from pallas_kernels.experts import route
from pallas_kernels.lora.base import GroupedProduct
from pallas_kernels.lora.experts import ExpertUpdate

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
EVEN_SIZES = 640, (128, 64, 64)  # Inputs and widths that a card's kernels take.


def error(
    product: GroupedProduct,
    slots: Sequence[int],
    tokens: int,
    dtype: str,
    rank: int = 16,
    inputs: int = 300,
    widths: tuple[int, ...] = (200, 40, 72),
) -> float:
    """Returns the worst token's relative error, or NaN. Padding and unused slots hold NaN."""
    rng, count = np.random.default_rng(0), len(slots)
    shapes = (
        *((tokens, sum(widths)), (tokens, inputs)),
        *((product.slots, len(widths), rank, inputs), (product.slots, sum(widths), rank)),
    )
    y, x, a, b = (
        (rng.normal(size=shape) * scale).astype(jnp.dtype(dtype))
        for shape, scale in zip(shapes, (1, 1, inputs**-0.5, rank**-0.5), strict=True)
    )
    unused = ~np.isin(np.arange(product.slots), slots)
    x[count:] = a[unused] = b[unused] = np.nan
    expected, parts = y[:count].astype(np.float64), np.repeat(np.arange(len(widths)), widths)
    for token, slot in enumerate(slots):
        if slot >= 0:
            low = a[slot].astype(np.float64) @ x[token].astype(np.float64)
            expected[token] += (b[slot].astype(np.float64) * low[parts]).sum(axis=1)
    work = product.list_work(np.array(slots, np.int32), tokens)
    out = jit(product.add, static_argnums=4)(y, x, a, b, widths, work)
    distance = np.linalg.norm(np.asarray(out, np.float64)[:count] - expected, axis=1)
    return float(np.max(distance / np.linalg.norm(expected, axis=1)))


def expert_error(
    product: GroupedProduct, slots: Sequence[int], tokens: int, dtype: str, tile: int
) -> float:
    """Does what `error` does for tokens that each choose 3 of 5 experts, in tiles of this size."""
    rng, count, experts, rank = np.random.default_rng(0), len(slots), 5, 16
    shapes = (tokens, 128), (product.slots, experts, rank, 128), (product.slots, experts, 64, rank)
    x, a, b = (rng.normal(0, 0.3, shape).astype(jnp.dtype(dtype)) for shape in shapes)
    logits = rng.normal(size=(tokens, experts)).astype(np.float32)
    unused = ~np.isin(np.arange(product.slots), slots)
    x[count:] = a[unused] = b[unused] = np.nan
    expected = np.ones((count, 3, 64))
    for token, slot in enumerate(slots):
        for n, expert in enumerate(np.argsort(-logits[token])[:3] if slot >= 0 else ()):
            down, up = (each[slot, expert].astype(np.float64) for each in (a, b))
            expected[token, n] += up @ down @ x[token].astype(np.float64)

    def updated(x: jax.Array, logits: jax.Array, *arrays: jax.Array) -> jax.Array:
        rows, routes = route(x, logits, 3, tile, renormalise=True, count=jnp.array([count]))
        y = ExpertUpdate(product, *arrays)(jnp.ones((len(rows), 64), dtype), rows, routes)
        return y[routes.places[:count]]

    work = product.list_work(np.array(slots, np.int32), tokens)
    found = jit(updated)(x, logits, work, a.reshape(-1, 1, rank, 128), b.reshape(-1, 64, rank))
    distance = np.linalg.norm(np.asarray(found, np.float64) - expected, axis=2)
    return float(np.max(distance / np.linalg.norm(expected, axis=2)))
