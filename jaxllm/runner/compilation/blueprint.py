"""Lists an engine's programs and their argument types, so that they compile while weights load."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxllm.models.base import Model
from jaxllm.models.loader.places import numbered
from jaxllm.models.parallel.placement import SAME, Placement
from jaxllm.models.registry import keeps_token_order
from jaxllm.runner.compilation.precompiler import Lowering
from jaxllm.runner.kernels.ops import ops_with
from jaxllm.runner.kernels.selection import Kernels
from jaxllm.runner.kv_cache.arrays import KVCache, block_table_types
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.runner.step import functions
from jaxllm.runner.step.functions import LayerKind, ModelStructure, Weights
from jaxllm.runner.step.interventions import Route
from jaxllm.runner.step.packing import DRAW_WORDS, Packing
from jaxllm.runner.step.programs import Programs
from jaxllm.runner.step.prompt_outputs import chunk_rows
from jaxllm.sampling import settings
from jaxllm.sampling.settings import Mode
from jaxllm.sites import Site
from pallas_kernels.attention import PagedAttention
from pallas_kernels.delta_net import DeltaNet


def split_model(
    model: Model, kernels: Kernels, footprint: MemoryFootprint, placement: Placement
) -> tuple[ModelStructure, Weights]:
    """Separates one shard's model into its structure and its arrays."""
    (stem, stem_def), (norm, norm_def), (head, head_def) = (
        jax.tree.flatten(part) for part in (model.stem, model.norm, model.head)
    )
    layout, backends = footprint.kv_layout, tuple(dict.fromkeys(kernels.backends.values()))
    kinds, layers, arrays = [], [], []
    for layer, spec, place in zip(model.layers, layout.specs, layout.places, strict=True):
        leaves, layer_def = jax.tree.flatten(layer)
        backend = backends.index(kernels.backends[spec]) if spec else 0
        if (kind := LayerKind(layer_def, backend, place.part, place.parts)) not in kinds:
            kinds.append(kind)
        layers.append(kinds.index(kind))
        arrays.append(leaves)
    vision = footprint.encoder and footprint.encoder.vision
    structure = ModelStructure(
        stem=stem_def,
        kinds=kinds,
        layers=layers,
        places=layout.places,
        norm=norm_def,
        head=head_def,
        backends=backends,
        kv_layout=layout,
        array_backends=[kernels.backends[spec] for spec in layout.array_specs],
        state_backends=[kernels.backends[spec] for spec in layout.state_specs],
        lora_product=kernels.lora_product,
        placement=placement,
        ops=ops_with(kernels.grouped_matmul, footprint),
        skips_padding=keeps_token_order(model),
        limits=footprint.limits,
        rope_axes=vision.rope_axes if vision else (),
        blank_id=vision.blank_id if vision else 0,
        fixed_order=footprint.spec.fixed_order,
        routed=footprint.routed,
    )
    return structure, Weights(stem, arrays, norm, head, [[] for _ in layers])


class Blueprint:
    """Holds everything about a model runner that is known before the weights are read."""

    # Every step returns all its tokens' residuals after so many layers, for a head that drafts.
    head_layers: tuple[int, ...] = ()

    def __init__(
        self, model: Model, placement: Placement, kernels: Kernels, footprint: MemoryFootprint
    ) -> None:
        """Takes one shard's model, whose weights are still only shapes."""
        self.dimensions, self._generates = model.dimensions, model.generates
        self.placement, self.hardware = placement, footprint.hardware
        self.limits, self.layout = footprint.limits, footprint.layout
        self.fixed_order, self.sites = footprint.spec.fixed_order, footprint.model.sites
        self.cutoff = kernels.cutoff and placement.per_shard(kernels.cutoff, (SAME,) * 6)
        # `places` is a `Weights` tree that holds indices into `WeightStore.arrays`.
        indices = numbered(model)[1]
        self.structure, self.places = split_model(indices, kernels, footprint, placement)
        self.programs = Programs(self.structure, self.hardware, self.fixed_order)
        kept, draws = slice(-1 if self.fixed_order else 0, None), self.limits.max_draws
        self.row_buckets = self.hardware.buckets(draws, footprint.spec.dtype)[kept]
        # On a CPU, larger arrays of logits come fresh from the system, at three times the cost.
        rows = chunk_rows(draws if self.hardware.is_gpu or self.fixed_order else 0)
        self.chunk_buckets = self.hardware.buckets(rows, footprint.spec.dtype)[kept]

    def on(self, placement: Placement) -> Self:
        """Returns the blueprint of a replica. It shares the programs, so each is traced once."""
        replica = copy.copy(self)
        replica.placement = placement
        return replica

    def packings(self) -> list[Packing]:
        """Lists each bucket's usual forward pass, then those with other forms of the backends."""
        usual = [self.structure.packing(tokens) for tokens in self.limits.token_buckets]
        others: list[Packing] = []
        for packing in usual:
            # A step that suits attention's special form suits that of recurrent layers too.
            decoding = packing.with_last_forms(DeltaNet)
            others += decoding, decoding.with_last_forms(PagedAttention)
        return [*dict.fromkeys(usual + others)]

    def weight_types(self, types: list[Any]) -> Weights:
        """Arranges the types of one shard's weights as a step takes them, with any adapters."""
        stacked = functools.partial(jax.tree.map, self.placement.stacked_type)
        weights: Weights = jax.tree.map(stacked(types).__getitem__, self.places)
        return weights._replace(adapters=stacked(self.layout.types())) if self.layout else weights

    def step_types(self, packing: Packing) -> list[Any]:
        """Lists the types of a forward pass's arguments after the weights. The buffer is real."""
        placement, limits = self.placement, self.limits
        cache = KVCache(
            jax.tree.map(placement.stacked_type, self.structure.kv_cache_types(limits.total_pages)),
            jax.tree.map(placement.shared_type, block_table_types(limits)),
            jax.tree.map(placement.stacked_type, self.structure.state_types(limits.state_slots)),
        )
        return [cache, self._type(limits.max_seqs), packing.blank()]

    def lowerings(self, weight_types: list[Any], *, every: bool) -> list[Lowering]:
        """Lists programs for plain generation, smallest first, for weights of these types.

        Without `every`, it lists only those that any job of more than a few tokens needs.
        """
        if not (self.hardware.is_gpu or self.placement.is_single):
            return []  # Simulated devices' programs are not plain jitted functions.
        weights, limits = self.weight_types(weight_types), self.limits

        def forward(packing: Packing) -> list[jax.stages.Lowered]:
            arguments = (
                Route(tuple(map(Site, self.head_layers))),
                weights,
                *self.step_types(packing),
            )
            return self.programs.lower_forward(self.placement, packing, *arguments)

        packings, buckets = self.packings(), limits.token_buckets
        rows = self.row_buckets if self._generates else ()
        if not every:
            packings = [p for p in packings if p.tokens in (buckets[0], buckets[-1])]
        sized: list[tuple[float, Lowering]] = []
        for size in rows if every else rows[:1]:
            sized += [(size, each) for each in self._samplers(size, weights.head, every)]
        for packing in packings:
            special = set(packing.backends) - set(self.structure.backends)
            usual = not any(isinstance(each, PagedAttention) for each in special)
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
            yield functools.partial(_lowered, functions.draw_natively, *types)
        elif every:
            for mode in Mode:
                yield functools.partial(
                    _lowered, functions.draw, mode, *types, self.cutoff, earlier
                )

    def _type(self, *shape: int, dtype: str = "int32") -> Any:
        return self.placement.shared_type(jax.ShapeDtypeStruct(shape, dtype))


def _lowered(program: Any, *arguments: Any) -> list[jax.stages.Lowered]:
    return [program.lower(*arguments)]
