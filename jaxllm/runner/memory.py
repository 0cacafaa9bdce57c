"""Bounds on what a runner allocates, from shapes alone.

The factors count the arrays of each size that a program may hold at once. The tests compare them
with the compiler's own analysis of every program.
"""

import dataclasses
import math
from typing import Any

import jax

from jaxllm import _limits
from jaxllm.models.base import ModelDims
from jaxllm.models.formats import Dense, WeightFormat
from jaxllm.models.layers import linears
from jaxllm.models.loader.loading import BYTES_AHEAD
from jaxllm.models.sharding import Sharded
from jaxllm.runner.adapters import SlotLayout
from jaxllm.runner.hardware import Hardware
from jaxllm.runner.prompt_outputs import chunk_rows, waiting_bytes
from jaxllm.runner.tables import UPLOAD_BYTES
from jaxllm.sampling.logprobs import size_for
from jaxllm.sampling.threshold import BINS
from jaxllm.scheduler.output import SchedulerConfig
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.ordered import xla_attention

_WORD = 4
_CARD_WORKSPACE = 2**27  # For cuBLAS, and the kernels' partial results.
_SMALL_ARRAYS = 2**20  # Work lists, indices, histograms and the like.


def bytes_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class ModelShapes:
    """What memory depends on in a shard's model. Walking its modules takes milliseconds."""

    dimensions: ModelDims
    shards: int
    depth: int
    generates: bool
    format: WeightFormat  # Of the large matrices.
    weight_bytes: int
    matrices: list[tuple[int, ...]]  # Of a layer, each (outputs, inputs).

    @classmethod
    def of(cls, sharded: Sharded) -> "ModelShapes":
        model = sharded.part
        matrices = [linear.weight.get_value() for linear in linears(model.layers[0])]
        return cls(
            model.dimensions,
            sharded.shards,
            len(model.layers),
            model.generates,
            model.stem.embedding.format,
            bytes_of(model),
            [matrix.shape for matrix in matrices],
        )


@dataclasses.dataclass(frozen=True)
class MemoryFootprint:
    """Each property is in bytes. Most are `MemoryPlan`'s fields."""

    model: ModelShapes
    spec: AttentionSpec
    limits: SchedulerConfig
    layout: SlotLayout | None
    hardware: Hardware
    max_logprobs: int

    @property
    def weights(self) -> int:
        return self.model.weight_bytes

    @property
    def adapters(self) -> int:
        """One more slot's worth is on its way while an adapter loads."""
        return self.layout.slot_bytes * (self.layout.slots + 1) if self.layout else 0

    @property
    def page(self) -> int:
        return self.spec.page_bytes * self.model.depth

    @property
    def cache(self) -> int:
        limits = self.limits
        return limits.pages * self.page + _WORD * limits.max_seqs * (limits.pages_per_seq + 1)

    @property
    def sampler(self) -> int:
        limits, columns = self.limits, self.model.dimensions.vocab + self.limits.max_model_len
        return _WORD * limits.max_seqs * columns if self.model.generates else 0

    @property
    def steps(self) -> int:
        limits, dims = self.limits, self.model.dimensions
        tokens, depth = limits.token_buckets[-1], self.model.depth
        state, chunk = _WORD * dims.hidden, chunk_rows(limits.max_seqs)
        # The residual, what layers share, the packed step, and readings on their way to the host.
        each = tokens * (state + 4 * _WORD * dims.head_dim + 32 * _WORD) + 2 * chunk * state
        each += waiting_bytes(tokens, dims.hidden) + _SMALL_ARRAYS
        if not self.model.generates:
            return 2 * each
        named = _limits.ENTRIES["logprob_token_ids"]
        # Each draw's hidden states, a mask, and the reports of the draws and of a prompt.
        each += limits.max_seqs * (depth * state + dims.vocab // 8 + _WORD)
        each += limits.max_seqs * self._report_row(2 * _limits.BEAMS, named)
        each += 2 * chunk * self._report_row(1, 0)
        # The logits as they came and as they are edited, and those of a prompt or the step before.
        return 2 * each + 3 * self._logits + limits.max_captured_rows * state + UPLOAD_BYTES

    @property
    def temporaries(self) -> int:
        limits = self.limits
        copied_pages = 2 * limits.max_seqs * self.spec.page_bytes
        histories = 4 * _WORD * limits.max_seqs * limits.max_model_len
        sampling = 7 * self._logits + histories + self._histograms
        programs = self._forward, copied_pages, sampling if self.model.generates else 0
        workspace = _CARD_WORKSPACE if self.hardware.is_gpu else _SMALL_ARRAYS
        return max(programs) + self._copied_weights + workspace

    @property
    def working(self) -> int:
        """What follows from the batch limits."""
        return self.sampler + self.steps + self.temporaries

    @property
    def total(self) -> int:
        return self.weights + self.adapters + self.cache + self.working

    @property
    def loading(self) -> int:
        """Beside the weights, and before all else: some of them as a checkpoint may store them."""
        return min(BYTES_AHEAD, _WORD * self.weights)

    @property
    def _logits(self) -> int:
        return _WORD * chunk_rows(self.limits.max_seqs) * self.model.dimensions.vocab

    @property
    def _histograms(self) -> int:
        """Counts those of top-k and top-p in XLA."""
        return 5 * _WORD * (BINS if self.hardware.is_gpu else 4097) * self.limits.max_seqs

    def _report_row(self, least: int, named: int) -> int:
        vocab = self.model.dimensions.vocab
        top = vocab if self.max_logprobs == -1 else max(self.max_logprobs, least)
        return _WORD * (2 * size_for(top, vocab) + 4 * size_for(named, vocab) + 8)

    @property
    def _forward(self) -> int:
        dims, tokens = self.model.dimensions, self.limits.token_buckets[-1]
        copies = self.model.format.product_copies
        width = (copies + bool(self.layout)) * dims.mlp_width + 6 * dims.hidden
        width += 8 * dims.heads * dims.head_dim
        width += self.model.shards * dims.hidden if self.spec.fixed_order else 0
        # Any kernel may have to give way to XLA's attention, which mostly needs more.
        needed = xla_attention(self.spec, self.hardware.is_gpu).temporary_bytes(tokens)
        if (self.hardware.capability or 0) >= 80 and not MmaAttention.why_unsupported(self.spec):
            variants = MmaAttention(self.spec, cores=self.hardware.cores).variants()
            needed = max(needed, *(each.temporary_bytes(tokens) for each in variants))
        if self.layout:  # Each tile may copy its slot, and be mostly padding.
            slots, rank = self.layout.slots, self.layout.rank
            sides = max(rows + 3 * columns for rows, columns in self.model.matrices)
            needed += _WORD * sides * (slots + 16) * rank + _WORD * sides * slots * 16
        return needed + _WORD * tokens * width

    @property
    def _copied_weights(self) -> int:
        """Counts the copies of matrices that XLA's products make in one program."""
        if self.hardware.native:
            return 0
        model, dims, on_gpu = self.model, self.model.dimensions, self.hardware.is_gpu
        programs = model.matrices, [(-(-dims.vocab // model.shards), dims.hidden)]
        widens = self.hardware.widens(self.spec.dtype) and isinstance(model.format, Dense)

        def copied(shape: tuple[int, ...]) -> int:
            widened = _WORD * math.prod(shape) if widens else 0
            return widened + model.format.temporary_bytes(shape, on_gpu=on_gpu)

        return max(sum(map(copied, shapes)) for shapes in programs)
