"""Tries an engine's kernels inside its own packed step, before the weights are read."""

import dataclasses
from typing import Any

import jax

from jaxllm.models.base import Model
from jaxllm.models.loader.loading import expected_types
from jaxllm.models.placement import Placement
from jaxllm.runner.blueprint import Blueprint
from jaxllm.runner.checks import Check, Timings
from jaxllm.runner.kv_cache import zeros_on
from jaxllm.runner.memory import MemoryFootprint, bytes_of
from jaxllm.runner.programs import Programs
from jaxllm.runner.selection import Kernels
from jaxllm.runner.step import ModelStructure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StepCheck(Check):
    """Runs the smallest and the largest bucket through one layer of each kind.

    The model's sizes, the packed buffer and the compiler's options are the engine's, so this meets
    what can stop a kernel from compiling or launching there. The steps hold only padding, which
    gives the kernels no work. They cannot hang or spoil the device, and so need no child process.
    """

    model: Model  # One shard's, whose weights are only shapes.
    placement: Placement
    footprint: MemoryFootprint
    kernels: Kernels

    def __repr__(self) -> str:
        model, footprint = self.model, self.footprint
        limits = footprint.limits
        sizes = model.dimensions, bytes_of(model), limits.token_buckets, limits.max_draws
        return repr((type(model).__name__, *sizes, footprint.adapters, self.kernels))

    def run(self) -> Timings:
        limits = dataclasses.replace(self.footprint.limits, pages_per_group=2)
        limits = dataclasses.replace(limits, state_slots=min(limits.state_slots, 2))
        footprint = dataclasses.replace(self.footprint, limits=limits)
        blueprint = Blueprint(self.model, self.placement, self.kernels, footprint)
        whole, weights = blueprint.structure, blueprint.weight_types(expected_types(self.model))
        kept = [whole.layers.index(kind) for kind in range(len(whole.kinds))]
        layers, adapters = [weights.layers[n] for n in kept], [weights.adapters[n] for n in kept]
        weights = self._zeros(weights._replace(layers=layers, adapters=adapters, head=[]))
        programs = Programs(_with_only(whole, kept), on_gpu=True)
        for tokens in {limits.token_buckets[0], limits.token_buckets[-1]}:
            packing = whole.packing(tokens)
            cache, last_sampled, buffer, *extras = blueprint.step_types(packing)
            inputs = *self._zeros((cache, last_sampled)), buffer, *self._zeros(extras)
            jax.block_until_ready(programs.forward(packing, (), weights, *inputs))
        return []

    def _zeros(self, types: Any) -> Any:
        def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
            part = jax.ShapeDtypeStruct(like.sharding.shard_shape(like.shape), like.dtype)
            parts = [zeros_on(part, device) for device in self.placement.devices]
            return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)

        return jax.tree.map(zeros, types)


def _with_only(structure: ModelStructure, kept: list[int]) -> ModelStructure:
    """Returns the structure of a model that has only these layers."""
    layers, places = [structure.layers[n] for n in kept], [structure.places[n] for n in kept]
    return dataclasses.replace(structure, layers=layers, places=places)
