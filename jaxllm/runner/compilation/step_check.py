"""Tries an engine's kernels inside its own packed step, before the weights are read."""

import dataclasses
from typing import Any

import jax

from jaxllm.models.base import Model
from jaxllm.models.loader.loading import expected_types
from jaxllm.models.parallel.placement import Placement
from jaxllm.runner.compilation.blueprint import Blueprint
from jaxllm.runner.kernels.checks import Check, Timings
from jaxllm.runner.kernels.selection import Kernels
from jaxllm.runner.kv_cache.arrays import zeros_on
from jaxllm.runner.memory import MemoryFootprint, bytes_of
from jaxllm.runner.step.functions import Weights
from jaxllm.runner.step.interventions import Route
from jaxllm.runner.step.programs import Programs

_LONG_TABLE, _SHORT_TABLE = 2**14, 64  # Rows.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StepCheck(Check):
    """Runs the smallest and the largest bucket through one layer of each kind.

    The model's sizes, the packed buffer and the compiler's options are the engine's, so this meets
    what can stop a kernel from compiling or launching there. It runs in the engine's process, which
    alone has the model. So the steps hold only padding, and kernels have passed alone before.
    """

    model: Model  # One shard's, whose weights are only shapes.
    placement: Placement
    footprint: MemoryFootprint
    kernels: Kernels

    def __repr__(self) -> str:
        model, footprint = self.model, self.footprint
        limits = footprint.limits
        weights = type(model).__name__, model.dimensions, bytes_of(model), footprint.adapters
        steps = limits.token_buckets, limits.max_draws, limits.max_model_len
        return repr((weights, steps, self.kernels))

    def run(self) -> Timings:
        limits = dataclasses.replace(self.footprint.limits, pages_per_group=2)
        limits = dataclasses.replace(limits, state_slots=min(limits.state_slots, 2))
        footprint = dataclasses.replace(self.footprint, limits=limits)
        blueprint = Blueprint(self.model, self.placement, self.kernels, footprint)
        whole, weights = blueprint.structure, blueprint.weight_types(expected_types(self.model))
        kept = [whole.layers.index(kind) for kind in range(len(whole.kinds))]
        layers, adapters = [weights.layers[n] for n in kept], [weights.adapters[n] for n in kept]
        stem = [*map(self._shortened, weights.stem)]
        weights = self._zeros(Weights(stem, layers, weights.norm, [], adapters))
        kinds, places = [whole.layers[n] for n in kept], [whole.places[n] for n in kept]
        structure = dataclasses.replace(whole, layers=kinds, places=places)
        programs = Programs(structure, blueprint.hardware, blueprint.fixed_order)
        buckets = limits.token_buckets[0], limits.token_buckets[-1]
        for packing in (each for each in blueprint.packings() if each.tokens in buckets):
            cache, last_sampled, buffer = blueprint.step_types(packing)
            inputs = *self._zeros((cache, last_sampled)), buffer
            jax.block_until_ready(programs.forward(packing, Route(), weights, *inputs))
        return []

    def _shortened(self, like: Any) -> Any:
        """Cuts a table of embeddings to a few rows. Whole, it may be larger than all the rest."""
        if like.shape[0] < max(self.model.dimensions.vocab, _LONG_TABLE):
            return like
        return like.update(shape=(_SHORT_TABLE * self.placement.shards, *like.shape[1:]))

    def _zeros(self, types: Any) -> Any:
        def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
            part = jax.ShapeDtypeStruct(like.sharding.shard_shape(like.shape), like.dtype)
            parts = [zeros_on(part, device) for device in self.placement.devices]
            return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)

        return jax.tree.map(zeros, types)
