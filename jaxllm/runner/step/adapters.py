"""Keeps LoRA adapters in slots on the device, as a pair of matrices for each linear layer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.lora.adapter import Adapter, Targets
from jaxllm.models.base import Model
from jaxllm.models.layers.common import linears
from jaxllm.models.loader.places import numbered
from jaxllm.models.loader.sharding import Sharded
from jaxllm.models.parallel.placement import OWN, SAME, Placement
from jaxllm.models.parallel.splits import INPUTS, Split
from jaxllm.runner.kv_cache.arrays import zeros_on
from pallas_kernels.compiling import jit
from pallas_kernels.lora.base import RANK_MULTIPLE

# One transformer layer's slots: `GroupedProduct`'s a and b for each of its linear layers.
Slots = list[tuple[Any, Any]]


def _modules(prefix: str, module: Any) -> Iterator[tuple[Any, dict[str, int]]]:
    """Yields each linear layer's weight, with the full names and widths of its parts."""
    for linear in linears(module):
        parts = {prefix + name.removesuffix(".weight"): n for name, n in linear.weight.parts}
        yield linear.weight.get_value(), parts


def targets_of(
    model: Model,
    max_rank: int,
    holds: Callable[[str, Any], bool] = lambda *_: False,
    dtype: str = "float32",
) -> Targets:
    """Returns the names and shapes of the modules that an adapter may change in this model.

    `holds(name, tensor)` says whether the model already has that very tensor.
    """
    owners: list[tuple[str, Any]] = [
        (model.layer_prefix.format(n), layer) for n, layer in enumerate(model.layers)
    ]
    heads: dict[str, tuple[int, ...]] = {}
    last = None
    if model.classifier:
        owners.append(("", model.classifier))
        for name, outputs, inputs, bias in model.classifier.specs():
            heads[f"{name}.weight"], last = (outputs, inputs), name
            heads |= {f"{name}.bias": (outputs,)} if bias else {}
    shapes = {
        name: (width, weight.shape[1])
        for prefix, owner in owners
        for weight, parts in _modules(prefix, owner)
        for name, width in parts.items()
    }
    return Targets(
        shapes, heads, last, model.base_prefix, max_rank, holds, model.is_needless, dtype
    )


class _Target(NamedTuple):
    """Describes one linear layer that adapters may change."""

    parts: dict[str, int]  # The full name and the width of each fused part.
    inputs: int
    split: Split | None
    own_shape: tuple[int, ...]  # The shape of one shard's part of the matrix.


@dataclasses.dataclass(frozen=True)
class SlotLayout:
    """Lays out, allocates and fills the adapters' slots. Its sizes are those of one shard."""

    layers: list[list[_Target]]
    slots: int
    rank: int
    dtype: str

    @classmethod
    def of(
        cls, model: Sharded, slots: int, rank: int, dtype: str, *, on_gpu: bool = False
    ) -> "SlotLayout":
        if on_gpu and dtype != "float32":  # The kernels would otherwise pad the slots in each step.
            rank += -rank % RANK_MULTIPLE
        (whole, indices), (own, _) = numbered(model.whole), numbered(model.part)
        layers = [
            [
                _Target(parts, whole[leaf].shape[1], model.splits[leaf], own[leaf].shape)
                for leaf, parts in _modules(indices.layer_prefix.format(n), layer)
            ]
            for n, layer in enumerate(indices.layers)
        ]
        return cls(layers, slots, rank, dtype)

    @property
    def slot_bytes(self) -> int:
        """Returns the memory that one slot takes on one shard."""
        targets = (target for layer in self.layers for target in layer)
        rows = sum(len(t.parts) * t.own_shape[1] + t.own_shape[0] for t in targets)
        return rows * self.rank * jnp.dtype(self.dtype).itemsize

    def types(self) -> list[Slots]:
        def of(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.slots, *shape), self.dtype)

        return [
            [
                (of(len(t.parts), self.rank, t.own_shape[1]), of(t.own_shape[0], self.rank))
                for t in layer
            ]
            for layer in self.layers
        ]

    def allocate(self, placement: Placement) -> list[Slots]:
        """Allocates slots that hold zeros, and compiles the program that `load` runs."""

        def zeros(_: int, device: jax.Device) -> Any:
            return jax.tree.map(lambda t: zeros_on(t, device), self.types())

        return self.load(placement.stacked(zeros), 0, None, placement)

    def load(
        self, slots: list[Slots], slot: int, adapter: Adapter | None, placement: Placement
    ) -> list[Slots]:
        """Returns the slots with an adapter, or zeros for None, in `slot`. It donates `slots`."""
        jax.block_until_ready(slots)  # So that one adapter at most is on its way.
        loaded = []
        for arrays, layer in zip(slots, self.layers, strict=True):
            wholes = [self._factors(target, adapter) for target in layer]
            contents = placement.stacked(functools.partial(_parts, layer, wholes, placement.shards))
            loaded.append(_writer(placement)(arrays, np.int32(slot), contents))
        return loaded

    def _factors(self, target: _Target, adapter: Adapter | None) -> tuple[Any, Any]:
        """Returns an adapter's a and scaled b for one linear layer, on the host.

        They hold zeros beyond the adapter's rank, and for parts that it leaves alone.
        """
        factors, dtype = adapter.factors if adapter else {}, jnp.dtype(self.dtype)
        a = np.zeros((len(target.parts), self.rank, target.inputs), dtype)
        b, start = np.zeros((sum(target.parts.values()), self.rank), dtype), 0
        for part, (name, width) in enumerate(target.parts.items()):
            if name in factors:
                down, up, scale = factors[name]
                a[part, : len(down)] = down
                b[start : start + width, : len(down)] = up.astype(np.float32) * scale
            start += width
        return a, b


def _parts(layer: list[_Target], wholes: Slots, shards: int, shard: int, device: jax.Device) -> Any:
    """Puts one shard's part of each of a layer's pairs of matrices on its device."""
    parts = []
    for split, (a, b) in zip((target.split for target in layer), wholes, strict=True):
        if split and split.axis == INPUTS:
            a = dataclasses.replace(split, axis=2).part(a, shard, shards)
        elif split:
            b = split.part(b, shard, shards)
        parts.append((a, b))
    return jax.device_put(parts, device)


@functools.cache
def _writer(placement: Placement) -> Any:
    return jit(placement.per_shard(_write, (OWN, SAME, OWN), OWN), donate_argnums=0)


def _write(arrays: Slots, slot: jax.Array, contents: Slots) -> Slots:
    def write(array: jax.Array, content: jax.Array) -> Any:
        # As integers, because the CPU would widen, and so copy, all of a 16-bit float array.
        bits = f"uint{8 * array.dtype.itemsize}"
        updated = jax.lax.dynamic_update_index_in_dim(array.view(bits), content.view(bits), slot, 0)
        return updated.view(array.dtype)

    return jax.tree.map(write, arrays, contents)  # type: ignore[no-any-return]
