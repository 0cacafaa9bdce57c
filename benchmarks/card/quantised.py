"""Times the product with a quantised matrix: with the Mosaic kernel, with XLA, and in 16 bits."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.card.machine import Machine, expert_kernel
from benchmarks.card.report import Result
from benchmarks.timing import normal, seconds
from jaxllm.models.formats import Dense, Quantised, WeightFormat
from jaxllm.models.layers.ops import Ops, Stored
from jaxllm.runner.kernels.ops import MosaicOps
from jaxllm.runner.memory import bytes_of
from pallas_kernels.experts import GroupedMatmul
from pallas_kernels.quantised import Code
from pallas_kernels.quantised.reference import Layout

# What the checkpoints of each kind become.
LAYOUTS = {
    "awq and gptq": Layout(Code.UINT4, 128, "float16"),
    "fp8": Layout(Code.E4M3, 128, "float32"),
    "fp8 with fp8 inputs": Layout(Code.E4M3, 128, "float32", float8_inputs=True),
    "mxfp4": Layout(Code.E2M1, 32, "bfloat16"),
    "nf4": Layout(Code.NF4, 64, "float32"),
    "8-bit integers": Layout(Code.UINT8, 128, "float16"),
}
_MATRICES = 4  # Together they are larger than a card's L2 cache.


def time_products(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds of Llama-3.1-8B's up projection, beside its roofline."""
    shape, dtype = (64, 128) if machine.small else (14336, 4096), jnp.dtype(machine.dtype)
    matrices = [normal(shape, machine.dtype, seed) for seed in range(_MATRICES)]
    kernels = dict.fromkeys([expert_kernel(machine.hardware, machine.dtype), None])
    for name, layout in list(LAYOUTS.items())[: 1 if machine.small else None]:
        format = Quantised(dtype, *layout)
        weights = list(map(format.encode, matrices))
        for tokens in (4,) if machine.small else (16, 64, 2048):
            x, result = (
                normal((tokens, shape[1]), machine.dtype),
                {"layout": name, "tokens": tokens},
            )
            times = {"16_bit": seconds(_multiply, Dense(dtype), None, x, matrices)}
            for kernel in kernels:
                times["mosaic" if kernel else "xla"] = seconds(
                    _multiply, format, kernel, x, weights
                )
            reading = bytes_of(weights) / machine.ceilings.bytes_per_s
            multiplying = 2 * tokens * _MATRICES * matrices[0].size / machine.ceilings.flops
            times["roofline"] = max(reading, multiplying)
            yield result | {f"{key}_us": 1e6 * taken / _MATRICES for key, taken in times.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _multiply(
    format: WeightFormat, kernel: GroupedMatmul | None, x: jax.Array, weights: list[Any]
) -> list[jax.Array]:
    ops = MosaicOps(kernel=kernel) if kernel else Ops()
    return [ops.matmul(x, Stored(each, format), x.dtype) for each in weights]
