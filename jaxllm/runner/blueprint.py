"""Lists an engine's programs and their argument types, so that they compile while weights load."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxllm.models.base import Model
from jaxllm.models.loader.places import numbered
from jaxllm.models.placement import SAME, Placement
from jaxllm.runner import step
from jaxllm.runner.interventions import ExtraInputs
from jaxllm.runner.kv_cache import KVCache, block_table_types
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.runner.packing import DRAW_WORDS, Packing
from jaxllm.runner.precompiler import Lowering
from jaxllm.runner.programs import Programs
from jaxllm.runner.prompt_outputs import chunk_rows
from jaxllm.runner.selection import Kernels
from jaxllm.sampling import settings
from jaxllm.sampling.settings import Mode


class Blueprint:
    """Holds everything about a model runner that is known before the weights are read."""

    def __init__(
        self, model: Model, placement: Placement, kernels: Kernels, footprint: MemoryFootprint
    ) -> None:
        """Takes one shard's model, whose weights are still only shapes."""
        self.dimensions, self._generates = model.dimensions, model.generates
        self._takes_states = model.borrows_tables
        self.placement, self.hardware = placement, footprint.hardware
        self.limits, self.layout = footprint.limits, footprint.layout
        self.fixed_order = footprint.spec.fixed_order
        self.cutoff = kernels.cutoff and placement.per_shard(kernels.cutoff, (SAME,) * 6)
        # `places` is a `Weights` tree that holds indices into `WeightStore.arrays`.
        self.structure, self.places = step.split_model(
            numbered(model)[1],
            kernels.attentions,
            footprint.kv_layout,
            kernels.product,
            placement,
            native=self.hardware.native,
            expert_product=kernels.expert_product,
            delta_net=kernels.delta_net,
            extra_draws=self.limits.extra_draws,
        )
        self.programs = Programs(self.structure, on_gpu=self.hardware.is_gpu)
        kept, draws = slice(-1 if self.fixed_order else 0, None), self.limits.max_draws
        self.row_buckets = self.hardware.buckets(draws, footprint.spec.dtype)[kept]
        self.chunk_buckets = self.hardware.buckets(chunk_rows(draws), footprint.spec.dtype)[kept]

    def packings(self) -> list[Packing]:
        """Lists each bucket's usual forward pass, then those with other forms of the backends."""
        usual = [self.structure.packing(tokens) for tokens in self.limits.token_buckets]
        others = []
        for packing in usual:
            tokens, net = packing.tokens, packing.delta_net
            decoding = dataclasses.replace(packing, delta_net=net and net.forms(tokens)[-1])
            special = tuple(each.forms(tokens)[-1] for each in packing.attentions)
            others += [decoding, dataclasses.replace(decoding, attentions=special)]
        return [*dict.fromkeys(usual + others)]

    def weight_types(self, types: list[Any]) -> step.Weights:
        """Arranges the types of one shard's weights as a step takes them, with any adapters."""
        stacked = functools.partial(jax.tree.map, self.placement.stacked_type)
        weights: step.Weights = jax.tree.map(stacked(types).__getitem__, self.places)
        return weights._replace(adapters=stacked(self.layout.types())) if self.layout else weights

    def step_types(self, packing: Packing) -> list[Any]:
        """Lists the types of a forward pass's arguments after the weights. The buffer is real."""
        placement, limits = self.placement, self.limits
        cache = KVCache(
            jax.tree.map(placement.stacked_type, self.structure.kv_cache_types(limits.total_pages)),
            jax.tree.map(placement.shared_type, block_table_types(limits)),
            jax.tree.map(placement.stacked_type, self.structure.state_types(limits.state_slots)),
        )
        arguments = [cache, self._type(limits.max_seqs), packing.blank()]
        if self._takes_states:
            states = self._type(packing.tokens, self.dimensions.hidden, dtype="float32")
            arguments.append(ExtraInputs(states=states))
        return arguments

    def lowerings(self, weight_types: list[Any], *, every: bool) -> list[Lowering]:
        """Lists programs for plain generation, smallest first, for weights of these types.

        Without `every`, it lists only those that any job of more than a few tokens needs.
        """
        if not (self.hardware.is_gpu or self.placement.is_single):
            return []  # Simulated devices' programs are not plain jitted functions.
        weights, limits = self.weight_types(weight_types), self.limits

        def forward(packing: Packing) -> list[jax.stages.Lowered]:
            return self.programs.lower_forward(packing, (), weights, *self.step_types(packing))

        packings, buckets = self.packings(), limits.token_buckets
        rows = self.row_buckets if self._generates else ()
        if not every:
            packings = [p for p in packings if p.tokens in (buckets[0], buckets[-1])]
        sized: list[tuple[float, Lowering]] = []
        for size in rows if every else rows[:1]:
            sized += [(size, each) for each in self._samplers(size, weights.head, every)]
        for packing in packings:
            usual = packing.attentions == self.structure.attentions
            sized.append((packing.tokens if usual else np.inf, functools.partial(forward, packing)))
        return [lowering for _, lowering in sorted(sized, key=lambda pair: pair[0])]

    def _samplers(self, rows: int, head: Any, every: bool) -> Iterator[Lowering]:
        """Lists the head and the samplers for a bucket of sampled rows."""
        seqs, draws, dims = self.limits.max_seqs, self.limits.max_draws, self.dimensions
        hidden, count = self._type(draws, dims.final_width, dtype="float32"), np.zeros(1, np.int32)
        logits = self._type(rows, dims.vocab, dtype="float32")
        types = logits, self._type(draws, DRAW_WORDS + settings.WORDS), self._type(seqs)
        earlier = (
            (self._type(rows), self._type(rows, dtype="float32")) if self.fixed_order else None
        )
        yield functools.partial(_lowered, self.programs.logits, rows, head, hidden, count)
        if self.hardware.native:
            yield functools.partial(_lowered, step.draw_natively, *types)
        elif every:
            for mode in Mode:
                yield functools.partial(_lowered, step.draw, mode, *types, self.cutoff, earlier)

    def _type(self, *shape: int, dtype: str = "int32") -> Any:
        return self.placement.shared_type(jax.ShapeDtypeStruct(shape, dtype))


def _lowered(program: Any, *arguments: Any) -> list[jax.stages.Lowered]:
    return [program.lower(*arguments)]
