"""Chooses the batch limits and the cache's size."""

import bisect
import dataclasses
import functools

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.startup.model_config import attention_spec
from jaxllm.engine.startup.refusal import refusal
from jaxllm.errors import VLLMValidationError
from jaxllm.memory_plan import MemoryPlan
from jaxllm.models.base import Model
from jaxllm.models.config import ModelConfig
from jaxllm.models.sharding import Sharded, shard
from jaxllm.runner.adapters import SlotLayout
from jaxllm.runner.hardware import Hardware
from jaxllm.runner.memory import MemoryFootprint, ModelShapes
from jaxllm.runner.page_counts import steady_count
from jaxllm.scheduler.output import SchedulerConfig, bucket_for

_CPU_POOL_BYTES = 2**31
_DEFAULT_UTILIZATION = 0.95  # The rest absorbs fragmentation.
_FEWEST_SEQS, _FEWEST_TOKENS = 16, 128  # Unset limits shrink no further.
_PARTS = "weights", "adapters", "cache", "sampler", "steps", "temporaries"


@dataclasses.dataclass(frozen=True)
class Sizing:
    """What one engine's sizes follow from."""

    args: EngineArgs
    config: ModelConfig
    model: Model  # It may be empty.
    shards: int
    hardware: Hardware
    free: int | None  # Bytes; None if the device does not say.
    last_pages: int | None = None  # What the last engine with these settings had.

    def settle(self) -> tuple[MemoryFootprint, MemoryPlan]:
        """Raises unless it fits."""
        if self.free is None and self.hardware.is_gpu and not self.sets_cache:
            message = (
                "JAX's allocator does not report the card's memory. Pass kv_cache_memory_bytes."
            )
            raise VLLMValidationError(message, parameter="kv_cache_memory_bytes")
        footprint = self.footprint()
        if not self.fits(footprint):
            raise refusal(self, footprint)
        limits = footprint.limits
        return footprint, MemoryPlan(
            device=self.name,
            **{part: getattr(footprint, part) for part in _PARTS},
            limit=self.limit,
            cached_tokens=limits.capacity,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_seqs,
            max_num_batched_tokens=limits.token_buckets[-1],
        )

    @property
    def name(self) -> str:
        return self.hardware.name + (f" (each of {self.shards})" if self.shards > 1 else "")

    @property
    def sets_cache(self) -> bool:
        return bool(self.args.num_gpu_blocks_override or self.args.kv_cache_memory_bytes)

    @property
    def limit(self) -> int | None:
        usual = 1 if self.sets_cache else _DEFAULT_UTILIZATION
        # vLLM's setting is for cards. Scripts that lower it do not mean the host's memory.
        share = self.args.gpu_memory_utilization if self.hardware.is_gpu else None
        return None if self.free is None else int(self.free * (share or usual))

    def footprint(self) -> MemoryFootprint:
        """Unset batch limits are halved while the steps would get more memory than the cache."""
        args, hardware = self.args, self.hardware
        seqs, tokens = hardware.default_max_seqs, hardware.default_token_budget
        if args.batch_invariant:  # Every step costs as much as the largest, which rounds its way.
            return self._with_cache(hardware.invariant_batch, hardware.invariant_batch)
        while True:
            footprint = self._with_cache(seqs, tokens)
            spare = (self.limit or 2**63) - footprint.total + footprint.cache
            roomy = self.fits(footprint) and (self.sets_cache or spare >= footprint.working)
            if roomy or (seqs, tokens) == (_FEWEST_SEQS, _FEWEST_TOKENS):
                return footprint
            seqs, tokens = max(seqs // 2, _FEWEST_SEQS), max(tokens // 2, _FEWEST_TOKENS)

    def _with_cache(self, seqs: int, tokens: int) -> MemoryFootprint:
        """With as many pages as there is room and use for. The arguments are defaults."""
        args, context = self.args, self.config.max_model_len
        full = self._without_cache(seqs, tokens, context)
        limits, limit = full.limits, self.limit
        # The scheduler keeps a page back for each running sequence.
        pages = limits.max_seqs * (limits.pages_per_seq + 1)
        if limits.whole_prompts:  # An encoder's pages last for two steps.
            a_step = -(-limits.token_buckets[-1] // limits.page_size)
            pages = min(pages, 2 * (a_step + limits.max_seqs))
        if not self.hardware.is_gpu:
            pages = min(pages, max(_CPU_POOL_BYTES // full.page, limits.pages_per_seq))
        if self.sets_cache:
            pages = args.num_gpu_blocks_override or (args.kv_cache_memory_bytes or 0) // full.page
        elif limit is not None:
            most, least = (limit - full.total) // full.page, limits.pages_per_seq
            if most < least:  # A shorter context has smaller tables too.
                most, least = self._pages_for_one_request(seqs, tokens, limit, least), 0
            pages = min(pages, max(steady_count(most, full.page, self.last_pages), least))
        if args.max_model_len in (None, -1) and pages * limits.page_size < context:
            full = self._without_cache(seqs, tokens, max(max(pages, 1) * limits.page_size, 2))
        return dataclasses.replace(full, limits=dataclasses.replace(full.limits, pages=pages))

    def _pages_for_one_request(self, seqs: int, tokens: int, limit: int, most: int) -> int:
        def total(pages: int) -> int:
            footprint = self._without_cache(seqs, tokens, pages * self.args.block_size)
            return footprint.total + pages * footprint.page

        return bisect.bisect_right(range(1, most), limit, key=total)

    def _without_cache(self, seqs: int, tokens: int, context: int) -> MemoryFootprint:
        args, model, dtype = self.args, self.model, self.config.dtype
        seqs = args.max_num_seqs or seqs
        tokens = args.max_num_batched_tokens or max(tokens, seqs)
        tokens = tokens if model.causal else max(tokens, context)
        seqs = min(seqs, tokens)
        tokens = min(tokens, seqs * context)
        buckets = (tokens,) if args.batch_invariant else self.hardware.buckets(tokens, dtype)
        slots = min(args.max_loras, seqs) if args.enable_lora else 0
        limits = SchedulerConfig(
            max_seqs=seqs,
            max_model_len=context,
            pages=0,
            page_size=args.block_size,
            token_buckets=buckets,
            cheap_padding=self.hardware.cheap_padding,
            prefix_caching=args.enable_prefix_caching and model.causal,
            whole_prompts=not model.causal,
            adapter_slots=slots,
            max_captured_rows=max(2 * tokens, len(model.layers) * bucket_for(buckets, seqs)),
            short_context=model.stem.short_context,
        )
        spec = attention_spec(
            self._sharded.part, dtype, args.block_size, seqs, args.batch_invariant
        )
        spec = dataclasses.replace(spec, decode_bucket=bucket_for(buckets, seqs))
        layout = self._layout and dataclasses.replace(self._layout, slots=slots)
        return MemoryFootprint(self._shapes, spec, limits, layout, self.hardware, args.max_logprobs)

    @functools.cached_property
    def _sharded(self) -> Sharded:
        return shard(self.model, self.shards, fixed_order=self.args.batch_invariant)

    @functools.cached_property
    def _shapes(self) -> ModelShapes:
        return ModelShapes.of(self._sharded)

    @functools.cached_property
    def _layout(self) -> SlotLayout | None:
        args = self.args
        if not args.enable_lora:
            return None
        return SlotLayout.of(self._sharded, 1, args.max_lora_rank, self.config.dtype)

    def fits(self, footprint: MemoryFootprint) -> bool:
        limits, limit = footprint.limits, self.limit
        peak = max(footprint.total, footprint.weights + footprint.loading)
        return limits.capacity >= limits.max_model_len and (limit is None or peak <= limit)
