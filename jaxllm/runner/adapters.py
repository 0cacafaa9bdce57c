"""The adapters' slots on the device: a pair of matrices for each linear layer of each layer."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.lora.adapter import Adapter, Targets
from jaxllm.models.base import Model
from jaxllm.models.layers import linears

Slots = list[tuple[Any, Any]]  # Of one layer: `GroupedProduct`'s a and b for each of its linears.


def _modules(prefix: str, module: Any) -> Iterator[tuple[Any, dict[str, int]]]:
    """Each linear layer's weight, and the full names and widths of its parts."""
    for linear in linears(module):
        parts = {prefix + name.removesuffix(".weight"): n for name, n in linear.weight.parts}
        yield linear.weight.get_value(), parts


def targets_of(model: Model, max_rank: int) -> Targets:
    owners: list[tuple[str, Any]] = [
        (model.layer_prefix.format(n), layer) for n, layer in enumerate(model.layers)
    ]
    heads: dict[str, tuple[int, ...]] = {}
    if model.classifier:
        owners.append(("", model.classifier))
        for stage in model.classifier.stages:
            params = (param for param in (stage.weight, stage.bias) if param is not None)
            heads |= {param.parts[0][0]: param.get_value().shape for param in params}
    shapes = {
        name: (width, weight.shape[1])
        for prefix, owner in owners
        for weight, parts in _modules(prefix, owner)
        for name, width in parts.items()
    }
    return Targets(shapes, heads, model.base_prefix, max_rank)


@dataclasses.dataclass(frozen=True)
class SlotLayout:
    layers: list[list[tuple[int, dict[str, int]]]]  # For each linear: its inputs, and its parts.
    slots: int
    rank: int
    dtype: str

    @classmethod
    def of(cls, model: Model, slots: int, rank: int, dtype: str) -> "SlotLayout":
        layers = [
            [(w.shape[1], parts) for w, parts in _modules(model.layer_prefix.format(n), layer)]
            for n, layer in enumerate(model.layers)
        ]
        return cls(layers, slots, rank, dtype)

    @property
    def slot_bytes(self) -> int:
        linears = (linear for layer in self.layers for linear in layer)
        rows = sum(len(parts) * inputs + sum(parts.values()) for inputs, parts in linears)
        return rows * self.rank * jnp.dtype(self.dtype).itemsize

    def types(self) -> list[Slots]:
        def of(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.slots, *shape), self.dtype)

        return [
            [
                (of(len(parts), self.rank, n), of(sum(parts.values()), self.rank))
                for n, parts in layer
            ]
            for layer in self.layers
        ]

    def allocate(self, device: jax.Device) -> list[Slots]:
        """It also compiles what `load` runs."""
        zeros = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype, device=device), self.types())
        return self.load(zeros, 0, None)

    def load(self, slots: list[Slots], slot: int, adapter: Adapter | None) -> list[Slots]:
        """Consumes `slots`. Lower ranks, and layers that the adapter leaves alone, get zeros."""
        jax.block_until_ready(slots)  # So that one adapter at most is on its way.
        factors, dtype, loaded = adapter.factors if adapter else {}, jnp.dtype(self.dtype), []
        for arrays, layer in zip(slots, self.layers, strict=True):
            contents = []
            for inputs, parts in layer:
                a = np.zeros((len(parts), self.rank, inputs), dtype)
                b, start = np.zeros((sum(parts.values()), self.rank), dtype), 0
                for part, (name, width) in enumerate(parts.items()):
                    if name in factors:
                        down, up, scale = factors[name]
                        a[part, : len(down)] = down
                        b[start : start + width, : len(down)] = up.astype(np.float32) * scale
                    start += width
                contents.append((a, b))
            loaded.append(_write(arrays, np.int32(slot), contents))
        return loaded


@functools.partial(jax.jit, donate_argnums=0)
def _write(arrays: Slots, slot: jax.Array, contents: Slots) -> Slots:
    def write(array: jax.Array, content: jax.Array) -> Any:
        # As integers, because the CPU would widen, and so copy, all of a 16-bit float array.
        bits = f"uint{8 * array.dtype.itemsize}"
        updated = jax.lax.dynamic_update_index_in_dim(array.view(bits), content.view(bits), slot, 0)
        return updated.view(array.dtype)

    return jax.tree.map(write, arrays, contents)  # type: ignore[no-any-return]
