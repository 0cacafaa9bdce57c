"""Refuses a model that does not fit, and suggests settings under which it would."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from jaxllm.engine.startup.model_config import describe_model
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.errors import VLLMValidationError
from jaxllm.memory_plan import MemoryPlan, size_text
from jaxllm.models.loader.sharding import sizes_that_divide
from jaxllm.runner.devices.free_memory import live_engines
from jaxllm.runner.devices.hardware import SHARE_VARIABLE, allocator_share, idle_card_offer
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.scheduler.config import SchedulerConfig

_LARGEST_SHARE = 0.95  # The most of a card that the advice gives to JAX's allocator.
_MOST_CARDS, _FEW_SEQS, _MOST_CHANGES = 8, 32, 3
_FEW_STATES = 4  # Each running sequence holds the large states of any recurrent layers.


def plan_or_refuse(sizing: Sizing) -> tuple[MemoryFootprint, MemoryPlan]:
    """Returns an engine's sizes if they fit, and otherwise raises."""
    if sizing.free is None and sizing.hardware.is_gpu and not sizing.sets_cache:
        message = "JAX's allocator does not report the card's memory. Pass kv_cache_memory_bytes."
        raise VLLMValidationError(message, parameter="kv_cache_memory_bytes")
    if not sizing.fits(footprint := sizing.footprint()):
        raise _refusal(sizing, footprint)
    return footprint, sizing.memory_plan(footprint)


def _refusal(sizing: Sizing, footprint: MemoryFootprint) -> VLLMValidationError:
    limits, model = footprint.limits, sizing.args.model
    capacity, context = limits.longest_sequence, limits.max_model_len
    states = f"the recurrent states of max_num_seqs={limits.max_seqs} {size_text(footprint.states)}"
    if sizing.sets_cache and capacity < context:
        problem = (
            f"fewer than max_model_len={context}. Set max_model_len to at most {capacity}, or give"
            if capacity > 1
            else f"too few for any request: a page takes {footprint.page:,} bytes. Give"
        )
        return VLLMValidationError(
            f"The cache holds {capacity} tokens of a request, {problem} the cache more "
            "(kv_cache_memory_bytes, num_gpu_blocks_override)."
            + (f" Of kv_cache_memory_bytes, it gives {states}." if footprint.states else ""),
            parameter="max_model_len",
            value=context,
        )
    pages = limits.pages_per_group if sizing.sets_cache else limits.pages_for_one(context)
    cache = pages * footprint.page
    adapters = f"its adapter slots {size_text(footprint.adapters)}, " if footprint.adapters else ""
    adapters += f"{states}, " if footprint.states else ""
    ways = "; ".join(_ways_out(sizing, capacity))
    needed = footprint.weights + footprint.adapters + footprint.working + footprint.states + cache
    others = other_engines()
    alone_fits = others and needed <= (sizing.limit or 0) + sum(live_engines())
    last_resort = "" if alone_fits else "Choose a smaller model."
    too_long = capacity > 1 and not sizing.sets_cache
    chosen = sizing.sets_cache or sizing.args.max_model_len not in (None, -1)
    which = (
        _cache_text(dataclasses.replace(limits, pages_per_group=pages))
        if chosen
        else "the smallest cache"
    )
    return VLLMValidationError(
        f"{model} does not fit {sizing.name}, where {size_text(sizing.limit or 0)} may be used. "
        f"Its weights need {size_text(footprint.weights)}, {adapters}its steps "
        f"{size_text(max(footprint.working, footprint.loading - cache))}, and {which} "
        f"{size_text(cache)}. "
        + others
        + (f"Any of these would fit: {ways}." if ways else last_resort),
        parameter="max_model_len" if too_long else "model",
        value=context if too_long else model,
    )


def other_engines() -> str:
    """Describes this process's other engines, such as one from a notebook cell's last run."""
    if not (sizes := live_engines()):
        return ""
    who = "Another engine" if len(sizes) == 1 else f"{len(sizes)} other engines"
    return (
        f"{who} of this process, perhaps from an earlier run of the same cell, still "
        f"hold{'s' * (len(sizes) == 1)} {size_text(sum(sizes))}: call llm.close() first. "
    )


def _ways_out(sizing: Sizing, capacity: int) -> list[str]:
    """Lists the smallest sets of changes that fit, and then the fewest cards that do."""
    changes = list(_changes(sizing, capacity))
    by_size = [  # A set gives a setting only one of its values.
        [each for each in map(dict, itertools.combinations(changes, count)) if len(each) == count]
        for count in range(1, _MOST_CHANGES + 1)
    ] + [[dict(changes)]]
    fitting = (list(filter(None, (_tried(sizing, each) for each in sets))) for sets in by_size)
    found = next(filter(None, fitting), list[str]())
    if sizing.hardware.is_gpu and sizing.args.mesh is None:
        sizes = [n for n in sizes_that_divide(sizing.model) if sizing.shards < n <= _MOST_CARDS]
        sets = itertools.product([{}, *by_size[0], dict(changes)], sizes)
        tried = (_tried(sizing, {"tensor_parallel_size": n} | each) for each, n in sets)
        found += itertools.islice(filter(None, tried), 1)
    return found


def _changes(sizing: Sizing, capacity: int) -> Iterator[tuple[str, Any]]:
    """Yields each setting that might help, with the value to try. None means unset."""
    args, hardware = sizing.args, sizing.hardware
    if args.max_model_len is not None and args.max_model_len != -1:
        yield "max_model_len", capacity if 1 < capacity < args.max_model_len else None
    unset = "max_num_batched_tokens", "gpu_memory_utilization"
    for name in (*unset, "kv_cache_memory_bytes", "num_gpu_blocks_override"):
        if getattr(args, name) is not None:
            yield name, None
    if sizing.model.is_recurrent:
        yield (
            "max_num_seqs",
            None if args.max_num_seqs and not args.batch_invariant else _FEW_STATES,
        )
    elif args.max_num_seqs or args.batch_invariant:
        yield "max_num_seqs", _FEW_SEQS if args.batch_invariant else None
    if args.max_logprobs == -1:
        yield "max_logprobs", None
    if args.enable_lora and args.max_loras > 1:
        yield "max_loras", 1
    if args.enable_lora and args.max_lora_rank > 16:
        yield "max_lora_rank", None
    if sizing.config.dtype == "float32" and hardware.is_gpu:
        yield "dtype", hardware.fast_dtype(None)
    if not sizing.config._method:
        smaller = {None: ("int8", "int4"), "int4": ()}.get(args.quantization, ("int4",))
        yield from (("quantization", name) for name in smaller)
    if not sizing.config._cache_dtype:
        yield "kv_cache_dtype", "fp8"
    if hardware.is_gpu and allocator_share() < _LARGEST_SHARE:
        yield SHARE_VARIABLE, _LARGEST_SHARE


def _tried(sizing: Sizing, changes: dict[str, Any]) -> str | None:
    """Describes the changes, if they fit."""
    settings, free, described = dict(changes), sizing.free, (sizing.config, sizing.model)
    if share := settings.pop(SHARE_VARIABLE, None):
        free = free and idle_card_offer(int(free / allocator_share()), share)
    args = dataclasses.replace(sizing.args, **settings)
    if settings.keys() & {"max_model_len", "dtype", "quantization", "kv_cache_dtype"}:
        described = describe_model(args, sizing.hardware)
    shards = settings.get("tensor_parallel_size", sizing.shards)
    other = Sizing(args, *described, shards, sizing.hardware, free)
    if not other.fits(footprint := other.footprint()):
        return None
    named = " with ".join(_spelled(*change) for change in changes.items())
    return f"{named} ({_cache_text(footprint.limits)})"


def _cache_text(limits: SchedulerConfig) -> str:
    if limits.capacity < limits.max_model_len:  # Sliding windows make this possible.
        return f"a cache for a request of {limits.max_model_len} tokens"
    return f"a cache of {limits.capacity} tokens"


def _spelled(name: str, value: Any) -> str:
    if name == SHARE_VARIABLE:
        return f"{name}={value} in the environment before JAX starts"
    return f"{name} left unset" if value is None else f"{name}={value!r}"
