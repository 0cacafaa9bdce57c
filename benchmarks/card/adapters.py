"""Times the adapters of one layer of Llama-3.1-8B, with the Mosaic kernels and with XLA."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.card.machine import Machine
from benchmarks.card.report import Result
from benchmarks.timing import normal, seconds
from jaxllm.runner.kernels.backends import lora_product_for
from jaxllm.runner.memory import bytes_of
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.lora.xla import XlaProduct

_SLOTS, _RANK = 8, 16
# Each linear layer's inputs, and the widths of its parts.
_LINEARS = (4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,))


def time_layer(machine: Machine) -> Iterator[Result]:
    """Yields the microseconds beside the roofline, which reads x, y and the slots, and writes y."""
    linears, dtype = ((128, (64, 64)),) if machine.small else _LINEARS, machine.dtype
    products = {lora_product_for(name, _SLOTS, machine.hardware, dtype) for name in ("auto", "xla")}
    slots = [
        (
            normal((_SLOTS, len(widths), _RANK, n), dtype),
            normal((_SLOTS, sum(widths), _RANK), dtype),
        )
        for n, widths in linears
    ]
    steps = [(16, 2)] if machine.small else [(16, 1), (16, 8), (256, 8), (2048, 1), (2048, 8)]
    for tokens, adapters in steps:
        used = (np.arange(tokens) * adapters // tokens).astype(np.int32)
        xs = [normal((tokens, n), dtype) for n, _ in linears]
        ys = [normal((tokens, sum(widths)), dtype) for _, widths in linears]
        moved = bytes_of(xs) + 2 * bytes_of(ys) + bytes_of(slots) * adapters / _SLOTS
        times = {"roofline": moved / machine.ceilings.bytes_per_s}
        for product in products:
            work = jax.device_put(product.list_work(used, tokens))
            # The first turn also copies y, so it is timed apart.
            once, more = (seconds(_add, product, linears, n, ys, xs, slots, work) for n in (1, 5))
            times["xla" if type(product) is XlaProduct else "mosaic"] = (more - once) / 4
        result: Result = {"tokens": tokens, "adapters": adapters}
        yield result | {f"{key}_us": 1e6 * taken for key, taken in times.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _add(
    product: GroupedProduct,
    linears: tuple[tuple[int, tuple[int, ...]], ...],
    turns: int,
    ys: list[jax.Array],
    xs: list[jax.Array],
    slots: list[tuple[jax.Array, jax.Array]],
    work: jax.Array,
) -> list[jax.Array]:
    for _ in range(turns):
        # Without the barrier, XLA would shrink the same x only once.
        ys, xs = jax.lax.optimization_barrier((ys, xs))
        each = zip(ys, xs, slots, linears, strict=True)
        ys = [product.add(y, x, a, b, widths, work) for y, x, (a, b), (_, widths) in each]
    return ys
