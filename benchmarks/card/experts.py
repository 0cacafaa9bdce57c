"""Times the grouped product of a mixture of experts, with the Mosaic kernel and with XLA."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.card.machine import Machine, expert_kernel
from benchmarks.card.report import Result
from benchmarks.timing import normal, seconds
from jaxllm.models.formats import Dense
from pallas_kernels.experts import ExpertProduct, Routes, route, xla


def time_products(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds of Qwen3-30B-A3B's gate and up product, beside the roofline's."""
    experts, top_k, outputs, inputs = (4, 2, 64, 64) if machine.small else (128, 8, 1536, 2048)
    weights, ceilings = normal((experts * outputs, inputs), machine.dtype), machine.ceilings
    kernels = dict.fromkeys([expert_kernel(machine.hardware, machine.dtype), None])
    for tokens in (4,) if machine.small else (64, 1, 2048):
        result: Result = {"tokens": tokens}
        for kernel in kernels:
            tile = (kernel or xla).tile(tokens * top_k, experts)
            routed = jax.jit(functools.partial(route, top_k=top_k, tile=tile, renormalise=True))
            routes = routed(normal((tokens, experts), "float32"))
            x = normal((len(routes.sources), inputs), machine.dtype)
            taken = seconds(_multiply, kernel, x, weights, routes, calls=8)
            result["mosaic_us" if kernel else "xla_us"] = 1e6 * taken
        used = int(jnp.count_nonzero(jnp.diff(routes.ends, prepend=0)))
        reading = used / experts * weights.nbytes / ceilings.bytes_per_s
        multiplying = 2 * tokens * top_k * outputs * inputs / ceilings.flops
        yield result | {"roofline_us": 1e6 * max(reading, multiplying)}


@functools.partial(jax.jit, static_argnums=0)
def _multiply(
    kernel: ExpertProduct | None, x: jax.Array, weights: jax.Array, routes: Routes
) -> jax.Array:
    if kernel:
        return kernel.multiply(x, weights, routes, x.dtype)
    return xla.multiply(functools.partial(Dense(x.dtype).matmul, dtype=x.dtype), x, weights, routes)
