"""Counts the work of a product with a quantised matrix. These run on a simulated card."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.card.quantised import LAYOUTS
from jaxllm.models.formats import Quantised
from jaxllm.models.layers.ops import Stored
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kernels.ops import MosaicOps
from pallas_kernels.compiling import jit
from pallas_kernels.experts import GroupedMatmul
from tests.simulator.counters import counts

# Llama-3.1-8B's output projection is its smallest matrix, so the fixed costs weigh most there.
_SMALLEST, _LARGEST = (4096, 4096), (28672, 4096)
_NOT_WORK = "mov.", "launches", "shared passes", "ideal shared passes"


def instructions_per_kib(layout: str) -> float:
    """Counts each warp's PTX instructions but `mov`, for 16 tokens and a KiB of codes.

    Those of XLA, which adds up the programs' results, are included.
    """
    _, multiply, *types = _product(layout, 16, _SMALLEST)
    x, weights = jax.device_put(jax.tree.map(lambda of: np.zeros(of.shape, of.dtype), types))
    counts()
    jax.block_until_ready(multiply(x, weights))
    by_kernel = ((name.partition(": ")[2], count) for name, count in counts().items())
    total = sum(count for name, count in by_kernel if name and not name.startswith(_NOT_WORK))
    return total / (weights.codes.size / 1024)  # type: ignore[no-any-return]


def decodings_in_a_prefill(layout: str, tokens: int = 2048) -> float:
    """Counts how often each weight is decoded, from the compiled operations that read its code."""
    kernel, multiply, x, weights = _product(layout, tokens, _LARGEST)
    entry = multiply.lower(x, weights).compile().as_text().partition("\nENTRY")[2]
    [codes] = re.findall(r"(%\S+) = u8\[{},{}\]\S* parameter".format(*weights.codes.shape), entry)
    readers = re.findall(rf"= \(?\w+\[([\d,]+)\].* (\S+)\(.*{re.escape(codes)}[,)]", entry)
    # XLA writes out the weights that it decodes. The kernel decodes all of them for each tile.
    return sum(  # type: ignore[no-any-return]
        math.prod(map(int, shape.split(","))) / math.prod(_LARGEST)
        if operation == "fusion"
        else tokens / kernel.tile(tokens, 1)
        for shape, operation in readers
    )


def _product(
    layout: str, tokens: int, shape: tuple[int, int]
) -> tuple[GroupedMatmul, Any, Any, Any]:
    """Returns the card's kernel, the engine's product, and the types of x and of the weights."""
    card = Hardware.of(jax.devices()[0])
    kernel = GroupedMatmul(card.capability or 0, cores=card.cores)
    format = Quantised(jnp.dtype(card.fast_dtype(None)), *LAYOUTS[layout])

    def multiply(x: jax.Array, weights: Any) -> jax.Array:
        return MosaicOps(kernel=kernel).matmul(x, Stored(weights, format), x.dtype)

    x = jax.ShapeDtypeStruct((tokens, shape[1]), format.dtype)
    return kernel, jit(multiply), x, format.empty(shape)
