"""Chooses the batch limits and the size of the KV cache."""

import bisect
import dataclasses
import functools

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.memory_plan import MemoryPlan
from jaxllm.models.base import Model
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.sharding import Sharded, shard
from jaxllm.models.vision import Vision
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kv_cache.groups import KVCacheLayout
from jaxllm.runner.kv_cache.page_counts import steady_count
from jaxllm.runner.memory import MemoryFootprint, ModelShapes
from jaxllm.runner.step.adapters import SlotLayout
from jaxllm.runner.step.routed_experts import RoutedShape
from jaxllm.runner.vision.sizes import EncoderSizes
from jaxllm.scheduler.config import SchedulerConfig, bucket_for
from pallas_kernels.attention import AttentionSpec

_CPU_CACHE_BYTES = 2**31
_DEFAULT_UTILIZATION = 0.95  # The rest absorbs fragmentation.
_PIECE_UTILIZATION = 0.98
_MODEST_CONTEXT = 4096
_FEWEST_SEQS, _FEWEST_TOKENS = 16, 128  # Unset limits shrink no further.
# Under `batch_invariant`, attention reads whole blocks of up to so many positions, which may start
# before the window. Their pages must stay the sequence's own.
_INVARIANT_BLOCK = 256
_MOST_DRAWS = {False: 64, True: 256}  # Drafts do not pay in larger steps, on a CPU and on a card.
_PARTS = "weights", "adapters", "drafter", "vision", "cache", "sampler", "steps", "temporaries"


def _state_slots(seqs: int) -> int:
    """Counts the slots for recurrent states: one for each sequence, and some for saved ones."""
    return seqs + max(seqs // 4, 4)


@dataclasses.dataclass(frozen=True)
class Sizing:
    """Works out one engine's sizes from its settings, its model and the free memory."""

    args: EngineArgs
    config: ModelConfig
    model: Model  # Its weights may be only shapes.
    shards: int
    hardware: Hardware
    free: int | None  # Bytes; None if the device does not say.
    last_pages: int | None = None  # The pages of the last engine with these settings.
    largest_piece: int | None = None  # The most of `free` in one piece, if arrays divide it.
    draft_tokens: int = 0  # The longest draft that its steps check.
    drafter_bytes: int = 0  # What it leaves for a model that drafts.
    drafter_page: int = 0  # What it leaves for a head with each page, beside that.
    state_history: int = 0  # If set, every sequence keeps so many recurrent states.

    def memory_plan(self, footprint: MemoryFootprint) -> MemoryPlan:
        limits = footprint.limits
        return MemoryPlan(
            device=self.name,
            **{part: getattr(footprint, part) for part in _PARTS},
            limit=self.limit,
            cached_tokens=limits.capacity,
            max_concurrency=limits.max_concurrency,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_seqs,
            max_num_batched_tokens=limits.token_buckets[-1],
        )

    @property
    def name(self) -> str:
        return self.hardware.name + (f" (each of {self.shards})" if self.shards > 1 else "")

    @property
    def sets_cache(self) -> bool:
        """Whether the user has chosen the size of the KV cache."""
        return bool(self.args.num_gpu_blocks_override or self.args.kv_cache_memory_bytes)

    @property
    def limit(self) -> int | None:
        """The bytes that the engine may use on each device."""
        usual = 1 if self.sets_cache else _DEFAULT_UTILIZATION
        # vLLM's setting is for cards. Scripts that lower it do not mean the host's memory.
        share = self.args.gpu_memory_utilization if self.hardware.is_gpu else None
        return None if self.free is None else int(self.free * (share or usual))

    def footprint(self) -> MemoryFootprint:
        """Returns the best sizes. They may still not fit, which `fits` says."""
        footprints = [self._with_batch_limits()]
        if len(self._kv_layout.groups) > 1:
            # Groups waste some memory, so a small KV cache may allow more without them.
            args = dataclasses.replace(self.args, disable_hybrid_kv_cache_manager=True)
            footprints += filter(self.fits, [dataclasses.replace(self, args=args).footprint()])

        def merit(footprint: MemoryFootprint) -> tuple[int, ...]:
            limits = footprint.limits
            return self.fits(footprint), limits.max_model_len, limits.token_buckets[-1]

        best = max(footprints, key=merit)
        modest = min(self.config.max_model_len, _MODEST_CONTEXT)
        if not self._vision or (self.fits(best) and best.limits.max_model_len >= modest):
            return best
        # Text needs no tower, so the tower gives way before the engine or its context does.
        config = dataclasses.replace(self.config, _vision="")
        plain = dataclasses.replace(self, config=config).footprint()
        return plain if not self.fits(best) or merit(plain)[:2] > merit(best)[:2] else best

    @property
    def _vision(self) -> Vision | None:
        return self.config._vision if isinstance(self.config._vision, Vision) else None

    def _with_batch_limits(self) -> MemoryFootprint:
        """Halves unset batch limits while steps and states would get more memory than pages."""
        args, hardware = self.args, self.hardware
        seqs, tokens = hardware.default_max_seqs, hardware.default_token_budget
        if args.batch_invariant:  # It has one bucket, so that rounding never varies.
            return self._with_cache(hardware.invariant_batch, hardware.invariant_batch)
        footprint = self._with_cache(seqs, tokens)
        while not self._is_roomy(footprint) and (seqs, tokens) != (_FEWEST_SEQS, _FEWEST_TOKENS):
            seqs, tokens = max(seqs // 2, _FEWEST_SEQS), max(tokens // 2, _FEWEST_TOKENS)
            footprint = self._with_cache(seqs, tokens)
        # States grow with the sequences alone, so steps take back the tokens that have room.
        while footprint.states and (tokens := 2 * tokens) <= hardware.default_token_budget:
            wider = self._with_cache(seqs, tokens)
            shorter = wider.limits.max_model_len < footprint.limits.max_model_len
            if shorter or not self._is_roomy(wider):
                break
            footprint = wider
        return footprint

    def _is_roomy(self, footprint: MemoryFootprint) -> bool:
        spare = (self.limit or 2**63) - footprint.total + footprint.cache - footprint.states
        batched = footprint.working + footprint.states
        return self.fits(footprint) and (self.sets_cache or spare >= batched)

    def _with_cache(self, seqs: int, tokens: int) -> MemoryFootprint:
        """Adds as many pages as there is room and use for. The arguments are default limits."""
        args, context = self.args, self.config.max_model_len
        state = self._kv_layout.state_bytes
        if state and args.kv_cache_memory_bytes:  # States get at most half of it.
            slots = args.kv_cache_memory_bytes // 2 // state
            seqs = max(bisect.bisect_right(range(1, seqs + 1), slots, key=_state_slots), 1)
        full = self._without_cache(seqs, tokens, context)
        limits, limit = full.limits, self.limit
        # The scheduler keeps a page back for each running sequence.
        pages = limits.max_seqs * (limits.pages_per_seq + 1)
        if limits.whole_prompts:  # An encoder's pages last for two steps.
            a_step = limits.pages_of(limits.token_buckets[-1])
            pages = min(pages, 2 * (a_step + limits.max_seqs))
        least = limits.pages_for_one(context)
        if not self.hardware.is_gpu:
            pages = min(pages, max(_CPU_CACHE_BYTES // full.page, least))
        if self.sets_cache:
            for_pages = max((args.kv_cache_memory_bytes or 0) - full.states, 0)
            pages = args.num_gpu_blocks_override or for_pages // full.page
        elif limit is not None:
            limit = min(limit, self._limit_in_pieces(full, limit))
            most = (limit - full.total) // full.page_with_drafter
            if most < least:  # A shorter context has smaller block tables too.
                context = self._longest_that_fits(seqs, tokens, limit)
                most, least = limits.pages_for_one(context), 0
            pages = min(pages, max(steady_count(most, full.page, self.last_pages), least))
        context = min(context, dataclasses.replace(limits, pages_per_group=pages).longest_sequence)
        if args.max_model_len in (None, -1) and context < limits.max_model_len:
            full = self._without_cache(seqs, tokens, max(context, limits.page_size, 2))
        return dataclasses.replace(
            full, limits=dataclasses.replace(full.limits, pages_per_group=pages)
        )

    def _limit_in_pieces(self, full: MemoryFootprint, limit: int) -> int:
        """Returns what an engine can count on where the free memory is in two pieces.

        It may stay inside the larger. Or it may use both, and lose up to one of its largest arrays
        at the end of the first. That matters for a model whose KV cache is a few huge arrays.
        """
        piece, limits = self.largest_piece, full.limits
        if piece is None:
            return limit
        sizes = [full.specs[spec].page_bytes for spec in full.kv_layout.array_specs]
        array = (limit - full.total) * max(sizes) // (sum(sizes) + max(sizes))
        # A length that was asked for still gets its pages, and so does a modest one.
        asked = self.args.max_model_len not in (None, -1)
        context = limits.max_model_len if asked else min(limits.max_model_len, _MODEST_CONTEXT)
        least = full.total + limits.pages_for_one(context) * full.page_with_drafter
        return max(int(piece * _PIECE_UTILIZATION), limit - max(array, full.temporaries), least)

    def _longest_that_fits(self, seqs: int, tokens: int, limit: int) -> int:
        """Returns the longest context, in whole pages, for which one request fits in `limit`."""

        def total(context: int) -> int:
            footprint = self._without_cache(seqs, tokens, context)
            pages = footprint.limits.pages_for_one(context)
            return footprint.total + pages * footprint.page_with_drafter

        size = self.args.block_size
        contexts = range(size, self.config.max_model_len, size)
        return bisect.bisect_right(contexts, limit, key=total) * size

    def _without_cache(self, seqs: int, tokens: int, context: int) -> MemoryFootprint:
        """Returns the footprint with these limits and no pages."""
        args, model, dtype = self.args, self.model, self.config.dtype
        seqs = args.max_num_seqs or seqs
        vision = self._vision
        # A view whose tokens see each other runs in one step, beside the decodes.
        view = vision.processor.largest_view if vision and vision.tower.two_way else 0
        room = 0 if args.batch_invariant or not view else -(-(view + seqs) // 64) * 64
        usual = tokens = args.max_num_batched_tokens or max(tokens, seqs, room)
        tokens = tokens if model.causal else max(tokens, context)
        seqs = min(seqs, tokens)
        tokens = min(tokens, seqs * context)
        buckets = (tokens,) if args.batch_invariant else self.hardware.buckets(tokens, dtype)
        slots = min(args.max_loras, seqs) if args.enable_lora else 0
        margin = _INVARIANT_BLOCK + args.block_size if args.batch_invariant else 0
        draws = min(seqs * (self.draft_tokens + 1), _MOST_DRAWS[self.hardware.is_gpu], tokens)
        states = _state_slots(seqs) + self.draft_tokens + seqs * max(self.state_history - 1, 0)
        whole = bucket_for(buckets, max(seqs, min(view, tokens)))
        limits = SchedulerConfig(
            max_seqs=seqs,
            max_model_len=context,
            pages_per_group=0,
            page_size=args.block_size,
            token_buckets=buckets,
            cheap_padding=self.hardware.cheap_padding,
            prefix_caching=args.enable_prefix_caching and model.causal,
            whole_prompts=not model.causal,
            usual_tokens=tokens if args.batch_invariant else usual,  # That has only one bucket.
            adapter_slots=slots,
            max_captured_rows=max(2 * tokens, len(model.layers) * whole),
            short_context=model.stem.short_context,
            windows=tuple(g.window and g.window + margin for g in self._kv_layout.groups),
            state_slots=states if self._kv_layout.state_specs else 0,
            state_history=self.state_history or SchedulerConfig.state_history,
            mrope=bool(vision and vision.rope_axes),
            extra_draws=0 if args.batch_invariant else max(draws - seqs, 0),
            max_burst=min(args.num_scheduler_steps, tokens),
        )
        specs = {kind: self._attention_spec(kind, limits) for kind in self._kv_layout.kv_specs}
        layout = self._layout and dataclasses.replace(self._layout, slots=slots)
        tower_needs = dtype, args.batch_invariant, len(model.layers)
        return MemoryFootprint(
            self._shapes,
            self._kv_layout,
            specs,
            limits,
            layout,
            self.hardware,
            args.max_logprobs,
            self.drafter_bytes,
            args.enable_prompt_embeds,
            args.return_sampling_mask,
            self.drafter_page,
            EncoderSizes(vision, limits, self.hardware, *tower_needs) if vision else None,
            self._routed,
        )

    def _attention_spec(self, kind: KVSpec, limits: SchedulerConfig) -> AttentionSpec:
        return AttentionSpec(
            kv_heads=kind.kv_heads,
            group=kind.heads // kind.kv_heads,
            head_dim=kind.head_dim,
            page_size=limits.page_size,
            max_seqs=limits.max_seqs,
            dtype=self.config.dtype,
            scale=kind.scale,
            # A window that holds the whole context needs no work list of its own.
            window=kind.window if (kind.window or 0) < limits.max_model_len else None,
            soft_cap=kind.soft_cap,
            sinks=kind.sinks,
            bias_reach=kind.bias_reach,
            latent_dim=kind.latent_dim,
            causal=self.model.attends_causally(kind),
            fixed_order=self.args.batch_invariant,
            decode_bucket=bucket_for(limits.token_buckets, limits.max_seqs),
            cache_dtype=self.config._cache_dtype,
            two_way=bool(self._vision and self._vision.is_two_way(kind)),
        )

    @functools.cached_property
    def _kv_layout(self) -> KVCacheLayout:
        specs = self._sharded.part.cache_specs()
        if self.args.disable_hybrid_kv_cache_manager or not self.model.causal:
            return KVCacheLayout.single_group(specs)
        layout = KVCacheLayout.choose(specs, self.config.max_model_len)
        # The experts of a cached prefix are found through a group that keeps every page.
        lacks_pages = self._routed and layout.groups[0].window
        return KVCacheLayout.single_group(specs) if lacks_pages else layout

    @functools.cached_property
    def _routed(self) -> RoutedShape | None:
        return RoutedShape.of(self.model) if self.args.enable_return_routed_experts else None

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
        rank, dtype = args.max_lora_rank, self.config.dtype
        on_gpu, expert_rank = self.hardware.is_gpu, args.max_expert_lora_rank
        return SlotLayout.of(self._sharded, 1, rank, dtype, on_gpu=on_gpu, expert_rank=expert_rank)

    def fits(self, footprint: MemoryFootprint) -> bool:
        limits, limit = footprint.limits, self.limit
        peak = max(footprint.total, footprint.weights + footprint.loading)
        holds_one = limits.pages_per_group >= limits.pages_for_one(limits.max_model_len)
        return holds_one and (limit is None or peak <= limit)
