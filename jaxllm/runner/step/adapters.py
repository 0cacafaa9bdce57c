"""Keeps LoRA adapters in slots on the device, as a pair of matrices for each matrix of a layer."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.lora.adapter import Adapter, Targets
from jaxllm.lora.experts import ExpertTargets, Stack
from jaxllm.models.base import Model
from jaxllm.models.layers.common import linears, modules
from jaxllm.models.layers.experts import ExpertMatrix, Experts, adaptable, adapter_parts
from jaxllm.models.loader.places import numbered
from jaxllm.models.loader.sharding import Sharded
from jaxllm.models.parallel.placement import OWN, SAME, Placement
from jaxllm.models.parallel.splits import INPUTS, Split
from jaxllm.runner.kv_cache.arrays import zeros_on
from pallas_kernels.compiling import jit
from pallas_kernels.lora.base import RANK_MULTIPLE
from pallas_kernels.lora.xla import XlaProduct

# One transformer layer's slots: `GroupedProduct`'s a and b for its first `adaptable` matrices.
Slots = list[tuple[Any, Any]]


def _parts_of(prefix: str, matrix: Any) -> dict[str, int]:
    """Returns the full names and the rows of a matrix's fused parts."""
    return {prefix + name: rows for name, rows in adapter_parts(matrix).items()}


def _stack_of(matrix: ExpertMatrix, inputs: int) -> Stack:
    (name, rows), experts = *adapter_parts(matrix).items(), matrix.weight.stacked[1]
    parts = name.rpartition(".")[2].split("_")[:-1]
    return Stack((experts, rows // experts, inputs), tuple(parts), matrix.weight.transposed)


def _expert_targets(model: Model, max_rank: int | None) -> ExpertTargets:
    stacks, routers = {}, {}
    for n, layer in enumerate(model.layers):
        for experts in modules(layer, Experts):
            prefix, router = model.layer_prefix.format(n), experts.router
            routers[prefix + router.adapter_name] = router.weight.get_value().shape
            for matrix in experts.gate_up, experts.down:
                inputs = matrix.weight.get_value().shape[1]
                stacks[prefix + matrix.adapter_name] = _stack_of(matrix, inputs)
    return ExpertTargets(stacks, routers, max_rank, model.base_prefix)


def targets_of(
    model: Model,
    max_rank: int,
    holds: Callable[[str, Any], bool] = lambda *_: False,
    dtype: str = "float32",
    max_expert_rank: int | None = None,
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
        name: (width, linear.weight.get_value().shape[1])
        for prefix, owner in owners
        for linear in linears(owner)
        for name, width in _parts_of(prefix, linear).items()
    }
    checks = max_rank, holds, model.is_needless, dtype
    experts = _expert_targets(model, max_expert_rank)
    return Targets(shapes, heads, last, model.base_prefix, *checks, experts)


class _Target(NamedTuple):
    """Describes one matrix that adapters may change."""

    parts: dict[str, int]  # The full name and the width of each fused part.
    inputs: int
    split: Split | None
    own_shape: tuple[int, ...]  # The shape of one shard's part of the matrix.
    rank: int
    experts: int  # The matrix holds so many end to end, each with its own pair in a slot.

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of a and b in one slot of one shard."""
        (rows, inputs), experts = self.own_shape, self.experts
        return (experts, len(self.parts), self.rank, inputs), (experts, rows // experts, self.rank)


@dataclasses.dataclass(frozen=True)
class SlotLayout:
    """Lays out, allocates and fills the adapters' slots. Its sizes are those of one shard."""

    layers: list[list[_Target]]
    slots: int
    rank: int
    dtype: str

    @classmethod
    def of(
        cls,
        model: Sharded,
        slots: int,
        rank: int,
        dtype: str,
        *,
        on_gpu: bool = False,
        expert_rank: int | None = None,
    ) -> "SlotLayout":
        """Without an `expert_rank`, experts and their routers get no slots."""
        # A card's kernels would otherwise pad the slots in each step.
        multiple = RANK_MULTIPLE if on_gpu and dtype != "float32" else 1
        (whole, indices), (own, _) = numbered(model.whole), numbered(model.part)

        def target(prefix: str, matrix: Any) -> _Target:
            inputs, its_rank, experts = whole[leaf := matrix.weight.get_value()].shape[1], rank, 1
            if expert_rank and isinstance(matrix, ExpertMatrix):
                stack = _stack_of(matrix, inputs)
                its_rank, experts = expert_rank * len(stack.parts), stack.shape[0]
            sizes = own[leaf].shape, its_rank + -its_rank % multiple, experts
            return _Target(_parts_of(prefix, matrix), inputs, model.splits[leaf], *sizes)

        matrices = adaptable if expert_rank else linears
        layers = [
            [target(indices.layer_prefix.format(n), matrix) for matrix in matrices(layer)]
            for n, layer in enumerate(indices.layers)
        ]
        return cls(layers, slots, rank + -rank % multiple, dtype)

    @property
    def slot_bytes(self) -> int:
        """Returns the memory that one slot takes on one shard."""
        shapes = (shape for layer in self.layers for target in layer for shape in target.shapes)
        return sum(map(math.prod, shapes)) * jnp.dtype(self.dtype).itemsize

    def expert_temporaries(self, rows: int, choices: int, *, on_gpu: bool) -> int:
        """Bounds the float32 numbers that XLA needs to update the rows of any experts' product."""

        def needed(target: _Target) -> int:
            (experts, _, rank, inputs), (_, outputs, _) = target.shapes
            product = XlaProduct(self.slots, on_gpu).for_experts(experts, choices)
            # A card computes all tiles at once, each with a copy of its slot.
            tiles = product.most_tiles(rows, choices) if on_gpu else 1
            each = product.tile(rows) * (inputs + outputs + rank) + rank * (inputs + outputs)
            return tiles * each + rows * (inputs + 2 * outputs + 8)

        stacks = (target for layer in self.layers for target in layer if target.experts > 1)
        return max(map(needed, stacks), default=0)

    def types(self) -> list[Slots]:
        def of(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.slots * shape[0], *shape[1:]), self.dtype)

        return [[(of(t.shapes[0]), of(t.shapes[1])) for t in layer] for layer in self.layers]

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
        """Returns an adapter's a and scaled b for one matrix, on the host.

        They are [experts, parts, rank, in] and [rows, rank]. They hold zeros beyond the adapter's
        rank, and for parts that it leaves alone.
        """
        factors, dtype = adapter.factors if adapter else {}, jnp.dtype(self.dtype)
        a = np.zeros((target.experts, len(target.parts), target.rank, target.inputs), dtype)
        b, start = np.zeros((sum(target.parts.values()), target.rank), dtype), 0
        for part, (name, rows) in enumerate(target.parts.items()):
            if own := factors.get(name):
                a[:, part, : own.rank] = own.a
                scaled = own.b.astype(np.float32) * own.scale
                b[start : start + rows, : own.rank] = scaled.reshape(rows, -1)
            start += rows
        return a, b


def _parts(layer: list[_Target], wholes: Slots, shards: int, shard: int, device: jax.Device) -> Any:
    """Puts one shard's part of each of a layer's pairs of matrices on its device."""
    parts = []
    for target, (a, b) in zip(layer, wholes, strict=True):
        if (split := target.split) and split.axis == INPUTS:
            a = dataclasses.replace(split, axis=3).part(a, shard, shards)
        elif split:
            b = split.part(b, shard, shards)
        parts.append((a, b.reshape(target.shapes[1])))
    return jax.device_put(parts, device)


@functools.cache
def _writer(placement: Placement) -> Any:
    return jit(placement.per_shard(_write, (OWN, SAME, OWN), OWN), donate_argnums=0)


def _write(arrays: Slots, slot: jax.Array, contents: Slots) -> Slots:
    def write(array: jax.Array, content: jax.Array) -> Any:
        # As integers, because the CPU would widen, and so copy, all of a 16-bit float array.
        bits = f"uint{8 * array.dtype.itemsize}"
        views, start = (array.view(bits), content.view(bits)), slot * len(content)
        updated = jax.lax.dynamic_update_slice_in_dim(*views, start, 0)
        return updated.view(array.dtype)

    return jax.tree.map(write, arrays, contents)  # type: ignore[no-any-return]
