"""Times products with quantised and with gated matrices, with the Mosaic kernel and without."""

import functools
import itertools
import math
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
from pallas_kernels.compiling import jit
from pallas_kernels.experts import GroupedMatmul
from pallas_kernels.quantised import Code
from pallas_kernels.quantised.matrix import BYTE_SCALES, NVFP4_GROUP
from pallas_kernels.quantised.reference import Layout

# What the checkpoints of each kind become.
LAYOUTS = {
    "awq and gptq": Layout(Code.UINT4, 128, "float16"),
    "fp8": Layout(Code.E4M3, 128, "float32"),
    "fp8 with fp8 inputs": Layout(Code.E4M3, 128, "float32", float8_inputs=True),
    "mxfp4": Layout(Code.E2M1, 32, "bfloat16"),
    "nvfp4": Layout(Code.E2M1, NVFP4_GROUP, BYTE_SCALES),
    "nf4": Layout(Code.NF4, 64, "float32"),
    "8-bit integers": Layout(Code.UINT8, 128, "float16"),
}
_MATRICES = 4  # Together they are larger than a card's L2 cache.
# Of Llama-3.1-8B. The first has few outputs, so programs share its inputs. The second is gated.
_SHAPES = {"down": (4096, 14336), "gate_up": (28672, 4096)}
# The last two lie on both sides of the count from which the weights are decoded only once.
_TOKENS = 16, 2048, 64, 384, 512
_ROW_SCALES = Layout(Code.E4M3, 14336, "float32", float8_inputs=True)


def time_products(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds of each product beside its roofline, the usual cases first.

    "engine" is the way that an engine with the Mosaic kernels takes, and "xla" the way without.
    """
    shapes = dict.fromkeys(_SHAPES, (128, 128)) if machine.small else _SHAPES
    layouts = {"16 bits": None, **LAYOUTS, "fp8 with fp8 inputs, by row": _ROW_SCALES}
    kernel, dtype = expert_kernel(machine.hardware, machine.dtype), jnp.dtype(machine.dtype)
    kernels = {"engine": kernel, "xla": None} if kernel else {"xla": None}
    counts, some = ((4,), 2) if machine.small else (_TOKENS, None)
    cases = itertools.product(counts, list(layouts.items())[:some], shapes.items())
    for tokens, (name, layout), (matrix, shape) in cases:
        format: WeightFormat = Dense(dtype)
        if layout:
            format = Quantised(dtype, *layout._replace(group=min(layout.group, shape[1])))
        weights = [format.encode(normal(shape, dtype, seed)) for seed in range(_MATRICES)]
        arguments = matrix == "gate_up", normal((tokens, shape[1]), dtype), weights
        times = {key: seconds(_multiply, format, its, *arguments) for key, its in kernels.items()}
        operations = 2 * tokens * _MATRICES * math.prod(shape)
        times["roofline"] = machine.ceilings.floor(bytes_of(weights), operations)
        result: Result = {"layout": name, "matrix": matrix, "tokens": tokens}
        yield result | {f"{key}_us": 1e6 * taken / _MATRICES for key, taken in times.items()}


@functools.partial(jit, static_argnums=(0, 1, 2))
def _multiply(
    format: WeightFormat,
    kernel: GroupedMatmul | None,
    gated: bool,
    x: jax.Array,
    weights: list[Any],
) -> list[jax.Array]:
    ops, matrices = (
        MosaicOps(kernel=kernel) if kernel else Ops(),
        [Stored(w, format) for w in weights],
    )
    if not gated:
        return [ops.matmul(x, each, x.dtype) for each in matrices]
    fused = (ops.gated_matmul(x, each, jax.nn.silu) for each in matrices)
    return [
        ops.gated(ops.matmul(x, each, x.dtype), jax.nn.silu).astype(x.dtype) if y is None else y
        for each, y in zip(matrices, fused, strict=True)
    ]
