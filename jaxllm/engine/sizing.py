"""Chooses the batch limits and the cache's size, and refuses what cannot fit."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.description import attention_spec, describe_model
from jaxllm.errors import VLLMValidationError
from jaxllm.memory_plan import MemoryPlan, size_text
from jaxllm.models.base import Model
from jaxllm.models.config import ModelConfig
from jaxllm.models.sharding import Sharded, shard, sizes_that_divide
from jaxllm.runner.adapters import SlotLayout
from jaxllm.runner.hardware import SHARE_VARIABLE, Hardware, allocator_share
from jaxllm.runner.memory import Footprint, Shapes
from jaxllm.scheduler.plan import Limits, bucket_for

_CPU_POOL_BYTES = 2**31
_DEFAULT_UTILIZATION = 0.95  # The rest absorbs fragmentation.
_LARGEST_SHARE = 0.95  # Of a card, that JAX's allocator may be given.
_MOST_CARDS = 8  # That a refusal suggests.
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

    def settle(self) -> tuple[Footprint, MemoryPlan]:
        """Raises unless it fits."""
        if self.free is None and self.hardware.is_gpu and not self._sets_cache:
            message = (
                "JAX's allocator does not report the card's memory. Pass kv_cache_memory_bytes."
            )
            raise VLLMValidationError(message, parameter="kv_cache_memory_bytes")
        footprint = self._footprint()
        if not self._fits(footprint):
            raise self._refusal(footprint)
        limits = footprint.limits
        return footprint, MemoryPlan(
            device=self._name,
            **{part: getattr(footprint, part) for part in _PARTS},
            limit=self._limit,
            cached_tokens=_capacity(limits),
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_seqs,
            max_num_batched_tokens=limits.token_buckets[-1],
        )

    @property
    def _name(self) -> str:
        return self.hardware.name + (f" (each of {self.shards})" if self.shards > 1 else "")

    @property
    def _sets_cache(self) -> bool:
        return bool(self.args.num_gpu_blocks_override or self.args.kv_cache_memory_bytes)

    @property
    def _limit(self) -> int | None:
        usual = 1 if self._sets_cache else _DEFAULT_UTILIZATION
        # vLLM's setting is for cards. Scripts that lower it do not mean the host's memory.
        share = self.args.gpu_memory_utilization if self.hardware.is_gpu else None
        return None if self.free is None else int(self.free * (share or usual))

    def _footprint(self) -> Footprint:
        """Unset batch limits are halved while the steps would get more memory than the cache."""
        args, hardware = self.args, self.hardware
        seqs, tokens = hardware.default_max_seqs, hardware.default_token_budget
        if args.batch_invariant:  # Every step costs as much as the largest, which rounds its way.
            return self._with_cache(hardware.invariant_batch, hardware.invariant_batch)
        while True:
            footprint = self._with_cache(seqs, tokens)
            working = footprint.sampler + footprint.steps + footprint.temporaries
            spare = (self._limit or 2**63) - _total(footprint) + footprint.cache
            roomy = self._fits(footprint) and (self._sets_cache or spare >= working)
            if roomy or (seqs, tokens) == (_FEWEST_SEQS, _FEWEST_TOKENS):
                return footprint
            seqs, tokens = max(seqs // 2, _FEWEST_SEQS), max(tokens // 2, _FEWEST_TOKENS)

    def _with_cache(self, seqs: int, tokens: int) -> Footprint:
        """With as many pages as there is room and use for. The arguments are defaults."""
        args, context = self.args, self.config.max_model_len
        full = self._without_cache(seqs, tokens, context)
        limits, limit = full.limits, self._limit
        # The scheduler keeps a page back for each running sequence.
        pages = limits.max_seqs * (limits.pages_per_seq + 1)
        if limits.whole_prompts:  # An encoder's pages last for two steps.
            a_step = -(-limits.token_buckets[-1] // limits.page_size)
            pages = min(pages, 2 * (a_step + limits.max_seqs))
        if not self.hardware.is_gpu:
            pages = min(pages, max(_CPU_POOL_BYTES // full.page, limits.pages_per_seq))
        if self._sets_cache:
            pages = args.num_gpu_blocks_override or (args.kv_cache_memory_bytes or 0) // full.page
        elif limit is not None:
            pages = min(pages, (limit - _total(full)) // full.page)
            if pages < limits.pages_per_seq:  # A shorter context has smaller tables too.
                pages = self._pages_for_one_request(seqs, tokens, limit, limits.pages_per_seq)
        if args.max_model_len in (None, -1) and pages * limits.page_size < context:
            full = self._without_cache(seqs, tokens, max(max(pages, 1) * limits.page_size, 2))
        return dataclasses.replace(full, limits=dataclasses.replace(full.limits, pages=pages))

    def _pages_for_one_request(self, seqs: int, tokens: int, limit: int, most: int) -> int:
        def total(pages: int) -> int:
            footprint = self._without_cache(seqs, tokens, pages * self.args.block_size)
            return _total(footprint) + pages * footprint.page

        return bisect.bisect_right(range(1, most), limit, key=total)

    def _without_cache(self, seqs: int, tokens: int, context: int) -> Footprint:
        args, model, dtype = self.args, self.model, self.config.dtype
        seqs = args.max_num_seqs or seqs
        tokens = args.max_num_batched_tokens or max(tokens, seqs)
        tokens = tokens if model.causal else max(tokens, context)
        seqs = min(seqs, tokens)
        tokens = min(tokens, seqs * context)
        buckets = (tokens,) if args.batch_invariant else self.hardware.buckets(tokens, dtype)
        slots = min(args.max_loras, seqs) if args.enable_lora else 0
        limits = Limits(
            max_seqs=seqs,
            max_model_len=context,
            pages=0,
            page_size=args.block_size,
            token_buckets=buckets,
            cheap_padding=self.hardware.cheap_padding,
            prefix_caching=args.enable_prefix_caching and model.causal,
            whole_prompts=not model.causal,
            adapter_slots=slots,
            tapped_rows=max(2 * tokens, len(model.layers) * bucket_for(buckets, seqs)),
        )
        spec = attention_spec(
            self._sharded.part, dtype, args.block_size, seqs, args.batch_invariant
        )
        layout = self._layout and dataclasses.replace(self._layout, slots=slots)
        return Footprint(self._shapes, spec, limits, layout, self.hardware, args.max_logprobs)

    @functools.cached_property
    def _sharded(self) -> Sharded:
        return shard(self.model, self.shards, fixed_order=self.args.batch_invariant)

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes.of(self._sharded)

    @functools.cached_property
    def _layout(self) -> SlotLayout | None:
        args = self.args
        if not args.enable_lora:
            return None
        return SlotLayout.of(self._sharded, 1, args.max_lora_rank, self.config.dtype)

    def _fits(self, footprint: Footprint) -> bool:
        limits, limit = footprint.limits, self._limit
        peak = max(_total(footprint), footprint.weights + footprint.loading)
        return _capacity(limits) >= limits.max_model_len and (limit is None or peak <= limit)

    def _refusal(self, footprint: Footprint) -> VLLMValidationError:
        limits, limit = footprint.limits, self._limit
        capacity, context = _capacity(limits), limits.max_model_len
        if self._sets_cache and capacity < context:
            shorter = (
                f"Set max_model_len to at most {capacity}, or give" if capacity > 1 else "Give"
            )
            return VLLMValidationError(
                f"The cache holds {capacity} tokens, fewer than max_model_len={context}. {shorter} "
                "the cache more (kv_cache_memory_bytes, num_gpu_blocks_override).",
                parameter="max_model_len",
                value=context,
            )
        pages = limits.pages if self._sets_cache else limits.pages_per_seq
        working = _total(footprint) - footprint.weights - limits.pages * footprint.page
        working = max(working, footprint.loading - pages * footprint.page)
        ways = "; ".join(self._ways_out(capacity))
        return VLLMValidationError(
            f"{self.args.model} does not fit {self._name}, where {size_text(limit or 0)} "
            f"may be used. Its weights need {size_text(footprint.weights)}, its steps "
            f"{size_text(working)}, and a cache of {pages * limits.page_size} tokens "
            f"{size_text(pages * footprint.page)}. "
            + (f"Any of these would fit: {ways}." if ways else "Choose a smaller model."),
            parameter="max_model_len" if capacity > 1 and not self._sets_cache else "model",
            value=context if capacity > 1 and not self._sets_cache else self.args.model,
        )

    def _ways_out(self, capacity: int) -> Iterator[str]:
        """The smallest sets of changes that were tried and fit, then the fewest cards that do."""
        changes, found = list(self._changes(capacity)), list[str]()
        for count in range(1, len(changes) + 1):
            sets = itertools.combinations(changes, count)
            if found := list(filter(None, map(self._tried, map(dict, sets)))):
                break
        yield from found
        if self.hardware.is_gpu and self.args.mesh is None:
            sizes = (n for n in sizes_that_divide(self.model) if self.shards < n <= _MOST_CARDS)
            tried = filter(None, (self._tried({"tensor_parallel_size": n}) for n in sizes))
            yield from itertools.islice(tried, 1)

    def _tried(self, changes: dict[str, Any]) -> str | None:
        other = self._changed(changes)
        if not other._fits(footprint := other._footprint()):
            return None
        named = " with ".join(_spelled(*change) for change in changes.items())
        return f"{named} (a cache of {_capacity(footprint.limits)} tokens)"

    def _changes(self, capacity: int) -> Iterator[tuple[str, Any]]:
        args = self.args
        if args.max_model_len not in (None, -1):
            yield "max_model_len", capacity if 1 < capacity < args.max_model_len else None
        sizes = "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"
        for name in (*sizes, "kv_cache_memory_bytes", "num_gpu_blocks_override"):
            if getattr(args, name) is not None:
                yield name, None
        if self.config.dtype == "float32" and self.hardware.is_gpu:
            yield "dtype", self.hardware.fast_dtype(None)
        if args.quantization is None:
            yield "quantization", "int8"
        if self.hardware.is_gpu and allocator_share() < _LARGEST_SHARE:
            yield SHARE_VARIABLE, _LARGEST_SHARE

    def _changed(self, changes: dict[str, Any]) -> "Sizing":
        settings, free = dict(changes), self.free
        if share := settings.pop(SHARE_VARIABLE, None):
            free = free and int(free * share / allocator_share())
        args = dataclasses.replace(self.args, **settings)
        shards = settings.get("tensor_parallel_size", self.shards)
        if settings.keys().isdisjoint({"max_model_len", "dtype", "quantization"}):
            return dataclasses.replace(self, args=args, shards=shards, free=free)
        return Sizing(args, *describe_model(args, self.hardware), shards, self.hardware, free)


def _spelled(name: str, value: Any) -> str:
    if name == SHARE_VARIABLE:
        return f"{name}={value} in the environment before JAX starts"
    return f"{name} left unset" if value is None else f"{name}={value!r}"


def _total(footprint: Footprint) -> int:
    return sum(getattr(footprint, part) for part in _PARTS)


def _capacity(limits: Limits) -> int:
    return limits.pages * limits.page_size
