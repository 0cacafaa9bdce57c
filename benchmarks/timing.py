"""Times device code, and measures the device's peak bandwidth and arithmetic rate."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.runner.devices.hardware import Hardware


def seconds(function: Callable[..., Any], *args: Any, calls: int = 4, repeats: int = 5) -> float:
    """Returns the median time of a call, with `calls` queued at once, after one to warm up."""
    jax.block_until_ready(function(*args))
    times = []
    for _ in range(repeats):
        begun = time.perf_counter()
        jax.block_until_ready([function(*args) for _ in range(calls)])
        times.append((time.perf_counter() - begun) / calls)
    return statistics.median(times)


def normal(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> jax.Array:
    """Returns random normal data, since zeros multiply faster than real weights do."""
    array: jax.Array = jax.jit(jax.random.normal, static_argnums=(1, 2))(
        jax.random.key(seed), shape, jnp.dtype(dtype)
    )
    return array


@dataclasses.dataclass(frozen=True)
class Ceilings:
    """Holds a device's peak memory bandwidth and peak arithmetic rate."""

    bytes_per_s: float
    flops: float

    @classmethod
    def measure(cls, dtype: str, *, small: bool = False) -> "Ceilings":
        """Measures bandwidth by the faster of a large read and a copy, and flops by a product."""
        on_gpu = Hardware.of(jax.devices()[0]).is_gpu
        side = 256 if small else 8192 if on_gpu else 2048
        block = normal((side * 4, side * 2 if on_gpu else side * 4), "float32")
        read = block.nbytes / seconds(jax.jit(lambda x: x.max(axis=1)), block)
        copy = 2 * block.nbytes / seconds(jax.jit(lambda x: x + 1), block, calls=2)
        side = (
            side if on_gpu or small else 1920
        )  # Strides that are a power of two collide in a cache.
        matrix = normal((side, side), dtype)
        result = dtype if on_gpu else "float32"
        precision = "highest" if dtype == "float32" else None
        multiply = jax.jit(
            lambda a: jnp.dot(a, a, precision=precision, preferred_element_type=result)
        )
        product = min(seconds(multiply, matrix) for _ in range(3))
        return cls(max(read, copy), 2 * side**3 / product)

    def floor(self, bytes_moved: float, operations: float) -> float:
        """Returns the roofline, which is the fewest seconds that this work can take."""
        return max(bytes_moved / self.bytes_per_s, operations / self.flops)
