"""Times the parts of a mixture of experts, with the Mosaic kernels and with XLA."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.card.machine import Machine, expert_kernel
from benchmarks.card.report import Result
from benchmarks.timing import normal, seconds
from jaxllm.models.formats import Dense
from jaxllm.models.layers.ops import Ops
from jaxllm.models.layers.products import product
from pallas_kernels.experts import Gating, GroupedMatmul, Routes, route, xla

_EPS = 1e-6
_REPEATS = 16  # A small part runs so often in one program, or the host's time would hide its own.


def time_products(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds of Qwen3-30B-A3B's router, routing, and gated product.

    The plain keys are the product's, which stands beside its roofline.
    """
    experts, top_k, outputs, inputs = (8, 2, 128, 256) if machine.small else (128, 8, 1536, 2048)
    weights, ceilings = normal((experts * outputs, inputs), machine.dtype), machine.ceilings
    router, gain = normal((experts, inputs), machine.dtype), normal((inputs,), "float32")
    kernels = dict.fromkeys([expert_kernel(machine.hardware, machine.dtype), None])
    for tokens in (16,) if machine.small else (64, 16, 256, 2048):
        result: Result = {"tokens": tokens}
        xs = [normal((tokens, inputs), "float32", seed) for seed in range(_REPEATS)]
        for kernel in kernels:
            name = "mosaic" if kernel else "xla"
            if not kernel or kernel.can_score(tokens, experts, inputs):
                taken = seconds(_score, kernel, xs, gain, router)
                result[f"{name}_router_us"] = 1e6 * taken / _REPEATS
            if kernel and kernel.can_normalise(inputs):
                result["mosaic_norm_us"] = 1e6 * seconds(_normalise, kernel, xs, gain) / _REPEATS
            scored = _score(None, xs, gain, router)
            result[f"{name}_routing_us"] = 1e6 * seconds(_route, kernel, top_k, scored) / _REPEATS
            rows, routes = _route(kernel, top_k, scored)[0]
            result[f"{name}_us"] = 1e6 * seconds(_multiply, kernel, rows, weights, routes, calls=8)
        used = len(jnp.unique(routes.choices))
        reading = used / experts * weights.nbytes / ceilings.bytes_per_s
        multiplying = 2 * tokens * top_k * outputs * inputs / ceilings.flops
        yield result | {"roofline_us": 1e6 * max(reading, multiplying)}


@functools.partial(jax.jit, static_argnums=0)
def _normalise(kernel: GroupedMatmul, xs: list[jax.Array], gain: jax.Array) -> list[jax.Array]:
    return [kernel.normalise(x, gain, _EPS) for x in xs]


@functools.partial(jax.jit, static_argnums=0)
def _score(
    kernel: GroupedMatmul | None, xs: list[jax.Array], gain: jax.Array, router: jax.Array
) -> list[tuple[jax.Array, jax.Array]]:
    if kernel:
        return [kernel.score(x, gain, _EPS, router) for x in xs]
    normed = [Ops().rms_norm(x, gain, _EPS).astype(router.dtype) for x in xs]
    return [(x, product(x, router, Dense(router.dtype), jnp.float32)) for x in normed]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _route(
    kernel: GroupedMatmul | None, top_k: int, scored: list[tuple[jax.Array, jax.Array]]
) -> list[tuple[jax.Array, Routes]]:
    tokens, experts = scored[0][1].shape
    send, tile = kernel.route if kernel else route, (kernel or xla).tile(tokens * top_k, experts)
    return [send(x, logits, top_k, tile, renormalise=True) for x, logits in scored]


@functools.partial(jax.jit, static_argnums=0)
def _multiply(
    kernel: GroupedMatmul | None, x: jax.Array, weights: jax.Array, routes: Routes
) -> jax.Array:
    if kernel:
        return kernel.multiply(x, weights, routes, x.dtype, Gating())
    matmul = functools.partial(product, format=Dense(x.dtype), dtype=x.dtype)
    return (
        Ops()
        .gated(
            xla.multiply(matmul, x, weights, routes, weights.nbytes // routes.experts), jax.nn.silu
        )
        .astype(x.dtype)
    )
