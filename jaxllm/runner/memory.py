"""Bounds what a model runner allocates, from shapes alone.

The factors count the arrays of each size that a program may hold at once. The tests compare them
with the compiler's own analysis of every program.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxllm._utils import request_limits
from jaxllm.models.base import ModelDims
from jaxllm.models.formats import Dense, Joined, WeightFormat
from jaxllm.models.formats.base import BYTES_AHEAD
from jaxllm.models.layers.common import Matrix, linears, modules
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.layers.experts import Experts, ExpertSizes
from jaxllm.models.loader.sharding import Sharded
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kv_cache.groups import KVCacheLayout
from jaxllm.runner.step.adapters import SlotLayout
from jaxllm.runner.step.interventions import steering_bytes
from jaxllm.runner.step.prompt_outputs import chunk_rows, waiting_bytes
from jaxllm.runner.step.routed_experts import RoutedShape
from jaxllm.runner.step.tables import UPLOAD_BYTES
from jaxllm.runner.vision.sizes import EncoderSizes
from jaxllm.sampling.logprobs import size_for
from jaxllm.sampling.threshold import BINS
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.sites import Sites
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.ordered import xla_attention
from pallas_kernels.delta_net import DeltaNet
from pallas_kernels.delta_net.native import NativeDeltaNet
from pallas_kernels.delta_net.xla import XlaDeltaNet
from pallas_kernels.experts import padded_rows
from pallas_kernels.experts import xla as xla_experts
from pallas_kernels.experts.mma import GroupedMatmul

_WORD = 4
_CARD_WORKSPACE = 2**27  # For cuBLAS, and the kernels' partial results.
_SMALL_ARRAYS = 2**20  # Work lists, indices, histograms and the like.


def bytes_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class MatrixShape(NamedTuple):
    format: WeightFormat
    shape: tuple[int, ...]  # Outputs and inputs.

    @classmethod
    def of(cls, matrix: Matrix) -> "MatrixShape":
        return cls(matrix.format, matrix.weight.get_value().shape)


@dataclasses.dataclass(frozen=True)
class ModelShapes:
    """The sizes of a shard's model that memory depends on, read once because that is slow."""

    dimensions: ModelDims
    shards: int
    depth: int
    sites: Sites  # Those of the whole model.
    generates: bool
    weight_bytes: int
    head: MatrixShape
    layers: set[tuple[MatrixShape, ...]]  # Each layer's linear modules.
    experts: set[tuple[ExpertSizes, WeightFormat, WeightFormat]]  # With both matrices' formats.

    @classmethod
    def of(cls, sharded: Sharded) -> "ModelShapes":
        model = sharded.part
        return cls(
            model.dimensions,
            sharded.shards,
            len(model.layers),
            sharded.whole.sites(),
            model.generates,
            bytes_of(model),
            MatrixShape.of(model.head.table),
            {tuple(map(MatrixShape.of, linears(layer))) for layer in model.layers},
            {(e.sizes, e.gate_up.format, e.down.format) for e in modules(model, Experts)},
        )

    @property
    def formats(self) -> set[WeightFormat]:
        """The formats of the large matrices, and those that they are joined from."""
        found = {self.head.format, *(matrix.format for layer in self.layers for matrix in layer)}
        found |= {format for _, *both in self.experts for format in both}
        return found.union(*(each.formats for each in found if isinstance(each, Joined)))


@dataclasses.dataclass(frozen=True)
class MemoryFootprint:
    """Computes the bytes that an engine with these limits needs. Most are `MemoryPlan`'s fields."""

    model: ModelShapes
    kv_layout: KVCacheLayout
    specs: Mapping[KVSpec, AttentionSpec]  # What the kernels are built for, for each kind of layer.
    limits: SchedulerConfig
    layout: SlotLayout | None
    hardware: Hardware
    max_logprobs: int
    drafter_bytes: int = 0  # What a draft model or a head needs, beside `drafter_page`.
    takes_embeds: bool = False
    returns_candidates: bool = False
    drafter_page: int = 0  # A head has a page of this size for each of `total_pages`.
    encoder: EncoderSizes | None = None  # None unless the engine takes pictures.
    routed: RoutedShape | None = None  # None unless steps return the experts that tokens chose.

    @property
    def spec(self) -> AttentionSpec:
        """The first layer's attention. All layers have its dtype, page size and batch limits."""
        return self.specs[self.kv_layout.kv_specs[0]]

    @property
    def plain_delta_net(self) -> DeltaNet | None:
        """The recurrent layers' backend where no kernel of a card serves them."""
        if not (specs := self.kv_layout.state_specs):
            return None
        sizes = specs[0], self.limits.max_seqs, self.spec.fixed_order
        if self.hardware.native:
            return NativeDeltaNet(*sizes)
        return XlaDeltaNet(*sizes, self.spec.decode_tokens if self.hardware.is_gpu else 0)

    @property
    def weights(self) -> int:
        return self.model.weight_bytes

    @property
    def adapters(self) -> int:
        """The adapters' slots, and one more for the adapter that is being uploaded."""
        return self.layout.slot_bytes * (self.layout.slots + 1) if self.layout else 0

    @property
    def page(self) -> int:
        """One of `SchedulerConfig.pages_per_group`, which is a page in every KV cache group."""
        arrays = sum(self.specs[spec].page_bytes for spec in self.kv_layout.array_specs)
        return arrays * len(self.kv_layout.groups)

    @property
    def page_with_drafter(self) -> int:
        """What one more of `SchedulerConfig.pages_per_group` adds to `total`."""
        return self.page + self.drafter_page * len(self.kv_layout.groups)

    @property
    def vision(self) -> int:
        return self.encoder.bytes if self.encoder else 0

    @property
    def drafter(self) -> int:
        return self.drafter_bytes + self.drafter_page * self.limits.total_pages

    @property
    def cache(self) -> int:
        limits = self.limits
        columns = len(limits.windows) * limits.pages_per_seq + 1
        return limits.pages_per_group * self.page + _WORD * limits.max_seqs * columns + self.states

    @property
    def states(self) -> int:
        """The part of `cache` that holds the states of recurrent layers."""
        return self.limits.state_slots * self.kv_layout.state_bytes

    @property
    def sampler(self) -> int:
        limits, columns = self.limits, self.model.dimensions.vocab + self.limits.max_model_len
        tables = _WORD * limits.max_seqs * columns if self.model.generates else 0
        return tables + steering_bytes(limits, self.model.sites)

    @property
    def steps(self) -> int:
        limits, dims = self.limits, self.model.dimensions
        tokens, depth = limits.token_buckets[-1], self.model.depth
        state, chunk = _WORD * dims.hidden, chunk_rows(limits.max_draws)
        # The residual, what layers share, the packed step, and prompt outputs bound for the host.
        shared = 4 * max(spec.head_dim for spec in self.specs) + dims.per_layer_inputs
        packed = 31 + 3 * limits.mrope + len(limits.windows) + 12 * bool(limits.state_slots)
        each = tokens * (state + _WORD * (shared + packed)) + 2 * chunk * state
        each += waiting_bytes(tokens, dims.hidden) + _SMALL_ARRAYS
        each += self.takes_embeds * tokens * (state + 1)
        if not self.model.generates:
            return 2 * each
        each += self.returns_candidates * limits.max_draws * (dims.vocab // 8 + 1)
        if self.routed:  # Each layer's ids, their stack, and those of a burst's steps.
            decodes = max(self.spec.decode_bucket, limits.max_draws)
            each += _WORD * self.routed.words * (2 * tokens + limits.max_burst * decodes)
        named = request_limits.ENTRIES["logprob_token_ids"]
        # Each draw's hidden states, a mask, and the reports of the draws and of a prompt.
        # A burst has none of those, and its buffers take less.
        each += limits.max_draws * (depth * state + dims.vocab // 8 + _WORD)
        each += limits.max_draws * self._report_row(2 * request_limits.BEAMS, named)
        each += 2 * chunk * self._report_row(1, 0)
        # The logits as they came and as they are edited, and those of a prompt or the step before.
        return 2 * each + 3 * self._logits + limits.max_captured_rows * state + UPLOAD_BYTES

    @property
    def temporaries(self) -> int:
        limits = self.limits
        page = max(spec.page_bytes for spec in self.specs.values())
        copied_pages = 2 * limits.max_draws * len(limits.windows) * page
        histories = 4 * _WORD * limits.max_draws * limits.max_model_len
        copies = 5 if self.hardware.native else 7  # The native sampler makes none of the logits.
        sampling = copies * self._logits + histories + self._histograms
        programs = self._forward, copied_pages, sampling if self.model.generates else 0
        workspace = _CARD_WORKSPACE if self.hardware.is_gpu else _SMALL_ARRAYS
        return max(programs) + self._copied_weights + workspace

    @property
    def working(self) -> int:
        """The part that grows with the batch limits."""
        return self.sampler + self.steps + self.temporaries

    @property
    def total(self) -> int:
        return self.weights + self.adapters + self.drafter + self.vision + self.cache + self.working

    @property
    def loading(self) -> int:
        """What loading holds beside the weights: some of them in the checkpoint's dtype."""
        return min(BYTES_AHEAD, _WORD * self.weights)

    @property
    def _logits(self) -> int:
        return _WORD * chunk_rows(self.limits.max_draws) * self.model.dimensions.vocab

    @property
    def _histograms(self) -> int:
        """The histograms that top-k and top-p need in XLA."""
        return 5 * _WORD * (BINS if self.hardware.is_gpu else 4097) * self.limits.max_draws

    def _report_row(self, least: int, named: int) -> int:
        """Returns the bytes of one row's logprobs, with so many top tokens and named ones."""
        vocab = self.model.dimensions.vocab
        top = vocab if self.max_logprobs == -1 else max(self.max_logprobs, least)
        return _WORD * (2 * size_for(top, vocab) + 4 * size_for(named, vocab) + 8)

    @property
    def _forward(self) -> int:
        """The temporaries of the largest forward pass."""
        dims, tokens = self.model.dimensions, self.limits.token_buckets[-1]
        copies = max(format.product_copies for format in self.model.formats)
        width = (copies + bool(self.layout)) * dims.mlp_width + 6 * dims.hidden
        width += 8 * max(spec.heads * spec.head_dim for spec in self.specs)
        width += self.model.shards * dims.hidden if self.spec.fixed_order else 0
        width += 3 * dims.per_layer_inputs
        needed = max(self._attention(spec, tokens) for spec in self.specs.values())
        if net := self.plain_delta_net:  # Any kernel may have to give way to this one.
            needed += net.temporary_bytes(tokens)
            width += 6 * net.spec.channels
        needed += max((self._experts(tokens, *each) for each in self.model.experts), default=0)
        if self.layout:  # Each tile may copy its slot, and be mostly padding.
            slots, rank = self.layout.slots, self.layout.rank
            sides = max(
                rows + 3 * columns for layer in self.model.layers for _, (rows, columns) in layer
            )
            needed += _WORD * sides * (slots + 16) * rank + _WORD * sides * slots * 16
        needed += max(self._latent_products(spec, tokens) for spec in self.specs)
        return needed + _WORD * tokens * width

    def _latent_products(self, spec: KVSpec, tokens: int) -> int:
        """Counts the copies of `kv_b_proj`, and those of its adapters for each tile of tokens."""
        if not spec.latent_dim:
            return 0
        rows, copies = 2 * spec.heads * spec.head_dim, spec.latent_dim
        if self.layout:  # Each slot may end in a tile of up to 128 tokens that is mostly padding.
            tiles = self.layout.slots + 32 + tokens // (64 if self.hardware.is_gpu else 16)
            copies += tiles * self.layout.rank + self.layout.slots * min(tokens, 128)
        return _WORD * rows * copies

    def _experts(self, tokens: int, sizes: ExpertSizes, *formats: WeightFormat) -> int:
        """Counts the routing, the rows that are sorted by expert, and XLA's copies of matrices."""
        experts, top_k, hidden, inner = sizes
        on_gpu, choices = self.hardware.is_gpu, tokens * top_k
        tiles, copied = [1], 0
        if not self.hardware.native:  # Any kernel may have to give way to XLA.
            tiles = [xla_experts.tile(choices, experts), GroupedMatmul().tile(choices, experts)]
            count = padded_rows(choices, experts, tiles[0]) // tiles[0]
            for format, shape in zip(formats, [(2 * inner, hidden), (hidden, inner)], strict=True):
                size = bytes_of(format.empty(shape))
                each = size + self._copy_of(format, shape) + (0 if on_gpu else size)
                at_once = xla_experts.COPIED_BYTES // format.expert_bytes(shape) + 1
                copied = max(copied, each * min(count, at_once))
        rows = max(padded_rows(choices, experts, tile) for tile in tiles)
        width = max(format.product_copies for format in formats) * (2 * inner + hidden) + hidden
        pairs = 0 if on_gpu else tokens * experts**2  # Only a card ranks without storing them.
        if self.layout:
            copied += _WORD * self.layout.expert_temporaries(rows, choices, on_gpu=on_gpu)
        return copied + _WORD * (max(rows * width, pairs) + tokens * experts * (top_k + 8))

    def _attention(self, spec: AttentionSpec, tokens: int) -> int:
        # Any kernel may have to give way to XLA's attention, which mostly needs more.
        needed = xla_attention(spec, self.hardware.is_gpu).temporary_bytes(tokens)
        if not MmaAttention.why_unsupported(spec, capability := self.hardware.capability or 0):
            variants = MmaAttention(spec, capability, self.hardware.cores).variants()
            needed = max(needed, *(each.temporary_bytes(tokens) for each in variants))
        return needed

    @property
    def _copied_weights(self) -> int:
        """Counts the copies of matrices that XLA's products make in one program."""
        if self.hardware.native:
            return 0
        programs = *self.model.layers, [self.model.head]
        return max(sum(self._copy_of(*matrix) for matrix in program) for program in programs)

    def _copy_of(self, format: WeightFormat, shape: tuple[int, ...]) -> int:
        """Returns the size of any copy that XLA's product makes of a matrix of this shape."""
        copied = format.temporary_bytes(shape, on_gpu=self.hardware.is_gpu)
        if not self.hardware.widens(self.spec.dtype):
            return copied
        # A plain matrix is widened whole, and any other after some of it has been decoded.
        return copied + (_WORD * math.prod(shape) if isinstance(format, Dense) else 2 * copied)
