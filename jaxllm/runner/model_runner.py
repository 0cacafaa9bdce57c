"""Runs the scheduler's steps on the device, and owns all the state that lives there."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm._utils.notices import Notices
from jaxllm.lora.adapter import Adapter
from jaxllm.memory_plan import MemoryPlan, size_text
from jaxllm.models.base import Model
from jaxllm.runner.compilation.blueprint import Blueprint
from jaxllm.runner.compilation.burst_compiler import BurstCompiler
from jaxllm.runner.compilation.precompiler import Precompiler
from jaxllm.runner.devices.free_memory import promise
from jaxllm.runner.devices.pool import is_exhausted
from jaxllm.runner.kv_cache.arrays import KVCache, allocate_kv_cache, block_table_types, share_pages
from jaxllm.runner.step import functions
from jaxllm.runner.step.adapters import SlotLayout, Slots
from jaxllm.runner.step.bursts import BurstShape
from jaxllm.runner.step.interventions import ExtraInputs, Interventions, Route
from jaxllm.runner.step.last_layer import LastLayer, last_layer
from jaxllm.runner.step.logits_edits import (
    LogitsEdit,
    LogitsEditor,
    LogitsEdits,
    LogitsOptions,
    edits_with,
    masked,
    options_of,
)
from jaxllm.runner.step.packing import DRAW_TOKEN, Packing
from jaxllm.runner.step.prompt_outputs import Floats, PromptOutput, PromptOutputReader
from jaxllm.runner.vision.encoder import ImageEncoder
from jaxllm.runner.weights import WeightStore
from jaxllm.sampling import logprobs
from jaxllm.sampling.settings import Mode, modes_of
from jaxllm.scheduler.config import bucket_for
from jaxllm.scheduler.output import SchedulerOutput
from jaxllm.scheduler.sequence import Ints, Sequence
from jaxllm.sites import Site
from pallas_kernels.delta_net import DeltaNet

_SHARED_PAGES_A_CALL = 4096
_WARMED_SEQUENCES = 16
_PLAIN = Route()


class CacheDoesNotFit(RuntimeError):
    """The device could not allocate the KV cache that was planned."""


class ForwardOutput(NamedTuple):
    """The result of `execute_model`: a step on the device that lacks only its sampling."""

    logits: jax.Array | None  # [rows, vocabulary]; None if no sequence samples.
    draws: jax.Array  # The sampler's inputs, as `packing` lays them out.
    modes: list[Mode]  # The sampler modes that the rows ask for, ascending.
    prompt_outputs: list[Callable[[], list[PromptOutput]]]
    hidden_states: dict[Site, Any]
    residuals: Any = None  # [tokens, width] for each captured site.
    routed_experts: Any = None  # As in `ForwardResult`.


class ModelRunnerOutput(NamedTuple):
    """A step's results, perhaps still on the device. Rows follow `SchedulerOutput.sampled`."""

    tokens: Any  # [rows]; None if no sequence samples.
    logprobs: logprobs.Report | None
    hidden_states: dict[Site, Any]  # [max_draws, width] for each site that a row asked for.
    # A function for each of the step's prompt spans, which waits for that span's outputs.
    prompt_outputs: list[Callable[[], list[PromptOutput]]]
    candidates: Any = None  # With `returns_candidates`, the bits of `step.candidates`.
    edits: LogitsEdits | None = None  # Those of the rows that `logprobs` is for.
    routed_experts: Any = None  # As in `ForwardResult`. Its rows are the step's tokens.


class ModelRunner:
    """Dispatches each step's programs without waiting for them, so the host can work meanwhile."""

    _cache: KVCache
    _layout: SlotLayout | None
    returns_candidates = False
    latest: jax.Array  # A result of the last step or burst that has been dispatched whole.

    def __init__(
        self,
        blueprint: Blueprint,
        store: WeightStore,
        precompiler: Precompiler,
        memory_plan: MemoryPlan,
        logprobs_mode: str,
        notices: Notices,
        is_drafter: bool = False,
        images: ImageEncoder | None = None,
    ) -> None:
        self.images = images
        self._notices, self._is_drafter, self.hardware = notices, is_drafter, blueprint.hardware
        self.store, self.precompiler, self.memory_plan = store, precompiler, memory_plan
        self.limits, self.placement = blueprint.limits, blueprint.placement
        self.row_buckets, self._layout = blueprint.row_buckets, blueprint.layout
        self._structure, self._places = blueprint.structure, blueprint.places
        self._programs, self._cutoff = blueprint.programs, blueprint.cutoff
        self._native, self._fixed_order = blueprint.hardware.native, blueprint.fixed_order
        self._vocab, self._all_packings = blueprint.dimensions.vocab, blueprint.packings()
        self._sites, self.head_layers = blueprint.sites, blueprint.head_layers
        self.routed_shape = blueprint.structure.routed
        self._reports_raw = logprobs_mode.startswith("raw")
        self._slots: list[Slots] = self._places.adapters
        self._arranged: tuple[int, functions.Weights] | None = None  # With its store version.
        self._editor = LogitsEditor(
            self.limits, self._vocab, self.placement.everywhere, self._fixed_order
        )
        self._packings = {n: self._structure.packing(n) for n in self.limits.token_buckets}
        chunks = blueprint.chunk_buckets
        self._reader = PromptOutputReader(self._programs, chunks, self.limits, blueprint.dimensions)
        self._bursts = BurstCompiler(self._programs, precompiler, memory_plan.temporaries)
        self.reset()

    @property
    def _weights(self) -> functions.Weights:
        if self._arranged is None or self._arranged[0] != self.store.version:
            weights = jax.tree.map(self.store.arrays.__getitem__, self._places)
            self._arranged = self.store.version, weights._replace(adapters=self._slots)
        return self._arranged[1]

    def weight_arrays(self) -> list[Any]:
        """Returns the array of each weight that steps read, in the order of `places.numbered`."""
        return self.store.arrays

    def final_states(self, residual: jax.Array) -> jax.Array:
        """Maps a step's residual [tokens, hidden] to its final hidden states."""
        every = np.arange(len(residual), dtype=np.int32)
        states: jax.Array = self._programs.states(self._weights.norm, residual, every)
        return states

    def logprobs_of_states(self, states: Floats, *, normed: bool) -> Iterator[Floats]:
        """Yields logprobs [some rows, vocabulary] for hidden states [rows, hidden], in chunks."""
        return self._reader.logprobs_of_states(self._weights, states, normed=normed)

    def forget_weights(self) -> None:
        """Drops its references to the weights, so that those which are replaced are freed."""
        self._arranged = None

    def lend_model(self) -> Model:
        """Returns what `llm.model` gives. The store may replace its arrays for that."""
        self.forget_weights()
        return self.store.lend()

    def release(self) -> None:
        """Frees everything but the weights, until `reset`."""
        state = [vars(self).pop(name, None) for name in ("_cache", "_last_sampled")]
        vars(self).pop("latest", None)
        for array in jax.tree.leaves((state, self._slots)):
            array.delete()  # A traceback may keep them alive, and two KV caches need not fit.
        self._slots, self._arranged = self._places.adapters, None
        self._editor.release()
        if self.images:
            self.images.release()
        self._interventions = Interventions(self.limits, self._sites, self.placement.everywhere)
        promise(self, self.placement.devices, 0)

    def close(self) -> None:
        self.precompiler.stop()
        self.release()
        self._editor.close()
        self.store.close()
        if self.images:
            self.images.close()

    def reset(self) -> None:
        """Allocates an empty KV cache. An interrupted step may have consumed the old one."""
        self.release()
        if self._layout:
            self._slots = self._layout.allocate(self.placement)
        limits, plan = self.limits, self.memory_plan
        tables = [np.zeros(each.shape, each.dtype) for each in block_table_types(limits)]
        tables, self._last_sampled = self._upload((tables, np.zeros(limits.max_seqs, "i4")))
        allocate = functools.partial(allocate_kv_cache, native=self._native)
        pages = self._structure.kv_cache_types(limits.total_pages)
        types = pages, self._structure.state_types(limits.state_slots)
        try:
            arrays, states = self.placement.stacked(
                lambda _, device: jax.tree.map(lambda each: allocate(each, device), types)
            )
        except jax.errors.JaxRuntimeError as error:
            if not is_exhausted(error):
                raise
            raise CacheDoesNotFit(
                f"{plan.device} has no room for a KV cache of {size_text(plan.cache)}: its memory "
                "is taken, or is free only in small pieces. Delete other arrays, or start an "
                "engine with a lower gpu_memory_utilization or kv_cache_memory_bytes."
            ) from error
        self._cache = KVCache(arrays, tables, states)
        # A native KV cache takes memory only as it is written, and weights may yet be widened.
        held = sum(array.nbytes for array in jax.tree.leaves(self.store.arrays))
        growth = max(plan.weights - held // self.placement.shards, 0)
        untouched = plan.cache + growth if self._native else 0
        passing = plan.sampler + plan.steps + plan.temporaries + plan.vision
        total = 0 if self._is_drafter else plan.total  # The target's plan includes its drafter.
        promise(self, self.placement.devices, untouched + passing, total)

    def execute_model(self, scheduled: SchedulerOutput[Any]) -> ForwardOutput:
        """Starts a step's forward pass and logits. `sample_tokens` must follow before the next."""
        self._prepare_device(scheduled)
        bucket = bucket_for(self.limits.token_buckets, len(scheduled.rows))
        packing = self._packings[bucket].for_step(scheduled)
        images = self.images.for_step(scheduled, bucket) if self.images else None
        route, extras = self._interventions.for_step(scheduled, bucket, images)
        form = packing, route.captures, route.is_usual, extras and jax.tree.structure(extras)
        with self._compiling(form, "the step for {} tokens", bucket):
            buffer = packing.pack(scheduled)
            last = None if images else self._last_layer(scheduled, packing)
            result = self._forward(packing, buffer, route, extras, last)
        _, residuals, hidden, draws, routed = result
        if routed is not None:
            routed.copy_to_host_async()
        prompt_outputs = self._reader.read(self._weights, residuals, scheduled.prompt_spans)
        if not scheduled.sampled:
            return ForwardOutput(None, draws, [], prompt_outputs, {}, residuals, routed)
        logits, modes = self._logits(len(scheduled.sampled), hidden), modes_of(scheduled.sampling)
        sites = {site for seq in scheduled.sampled if seq is not None for site in seq.sampled_sites}
        states, final = {}, Site(self._sites.depth)
        # The memory plan has room for a residual of each layer. More than that goes to the host.
        waits = sum(map(self._sites.cost, sites - {final})) > self._sites.depth
        for site in sites:
            rows = (
                functions.rows_at(residuals[site], draws[:, DRAW_TOKEN])
                if site != final
                else hidden
            )
            states[site] = np.array(rows) if waits else rows
        return ForwardOutput(logits, draws, modes, prompt_outputs, states, residuals, routed)

    def _last_layer(self, scheduled: SchedulerOutput[Any], packing: Packing) -> LastLayer | None:
        bucket = self._programs.last_layer_bucket(packing.tokens)
        if bucket is None or self.head_layers or len(scheduled.sampled) > bucket:
            return None
        smaller = dataclasses.replace(packing, tokens=bucket)
        return last_layer(scheduled, smaller, causal=not self.limits.whole_prompts)

    def _prepare_device(self, scheduled: SchedulerOutput[Any]) -> None:
        """Applies the step's prefix-cache hits, and loads the adapters that it needs."""
        for group, entries in scheduled.shared_pages.items():
            for start in range(0, entries.shape[1], _SHARED_PAGES_A_CALL):
                self._share_pages(group, entries[:, start : start + _SHARED_PAGES_A_CALL])
        if scheduled.copied_pages:
            self._copy_pages(scheduled.copied_pages)
        for slot, adapter in scheduled.adapter_loads.items():
            assert self._layout and isinstance(adapter, Adapter)
            self._arranged = None
            self._slots = self._layout.load(self._slots, slot, adapter, self.placement)

    def sample_tokens(self, forward: ForwardOutput, edits: LogitsEdits) -> ModelRunnerOutput:
        """Edits the logits, samples, and starts copying the tokens and logprobs to the host."""
        routed, self.latest = forward.routed_experts, forward.draws
        if (logits := forward.logits) is None:
            return ModelRunnerOutput(None, None, {}, forward.prompt_outputs, routed_experts=routed)
        kinds = options_of(edits)
        reported = edits_with(edits, kinds, lambda each: each.top is not None)
        raw = report = None
        changes = any(each.changes_logits for each in kinds) or any(
            e.mask is not None for e in edits.values()
        )
        if reported and self._reports_raw:
            grammars = {i: e.grammar for i, e in reported.items() if e.grammar is not None}
            raw = masked(logits, grammars)
            logits = raw.copy() if changes else raw
        if changes:
            logits = self._editor.edited(logits, edits)
        with self._compiling((len(logits), *forward.modes), "the sampler for {} rows", len(logits)):
            tokens, floor = self._draw(logits, forward)
        tokens.copy_to_host_async()
        self.latest = tokens
        candidates = functions.candidates(logits, floor) if self.returns_candidates else None
        if reported:
            source = functions.as_sampled(logits, forward.draws, floor) if raw is None else raw
            report = self._report(source, tokens, reported)
        read = forward.hidden_states, forward.prompt_outputs
        return ModelRunnerOutput(tokens, report, *read, candidates, reported, routed)

    def runs_bursts_of(self, sequences: int) -> bool:
        """Says whether decode steps of so many sequences can run as a burst."""
        whole = self._programs.runs_whole(bucket_for(self.limits.token_buckets, sequences))
        return whole and self.limits.max_burst > 1 and not self.returns_candidates

    def execute_burst(
        self, steps: list[SchedulerOutput[Any]], edits: LogitsEdits
    ) -> Iterator[ModelRunnerOutput] | None:
        """Starts a burst with one dispatch, or returns None if it has no program for that yet.

        `edits` are the first step's, and ask only for logprobs. Advancing the result waits.
        """
        first = steps[0]
        usual = self._packings[bucket_for(self.limits.token_buckets, len(first.rows))]
        packing = usual.for_step(first)
        last_of_each_size = {len(each.rows): each for each in steps[1:]}
        if any(usual.for_step(each) != packing for each in last_of_each_size.values()):
            return None  # Single steps would change to a form of attention that rounds differently.
        tops = [each.top for each in options_of(edits) if each.top is not None]
        mode, top = modes_of(first.sampling)[-1], max(tops, default=None)
        shape = self._burst_shape(packing, len(first.rows), len(steps), mode, top)
        if shape not in self._bursts.ready:
            self._bursts.count(shape, len(steps), lambda: self._burst_arguments(shape, []))
            return None
        self._prepare_device(first)
        self.latest = buffers = self._burst(shape, steps)
        buffers.copy_to_host_async()
        return (
            ModelRunnerOutput(tokens, report, {}, [], routed_experts=routed)
            for tokens, report, routed in shape.results(buffers, len(steps))
        )

    def _burst(self, shape: BurstShape, steps: list[SchedulerOutput[Any]]) -> jax.Array:
        arguments = self._burst_arguments(shape, steps)
        self._cache, self._last_sampled, buffers = self._programs.burst(shape, *arguments)
        return buffers

    def _burst_shape(
        self, packing: Packing, rows: int, steps: int, mode: Mode, top: int | None = None
    ) -> BurstShape:
        return BurstShape(
            packing,
            bucket_for(self.row_buckets, rows),
            steps if self.hardware.is_gpu else self.limits.max_burst,
            None if self._native else mode,
            self._cutoff,
            None if top is None else logprobs.size_for(top, self._vocab),
            self._reports_raw,
            self.routed_shape,
        )

    def _burst_arguments(self, shape: BurstShape, steps: list[SchedulerOutput[Any]]) -> Any:
        return self._weights, self._cache, self._last_sampled, shape.pack(steps)

    def _compiling(self, key: object, what: str, size: int) -> AbstractContextManager[None]:
        """Tells the user if a program's first call is slow, which means that it is compiling."""
        return self._notices.if_first_is_slow(key, f"Compiling {what.format(size)}")

    def _draw(self, logits: jax.Array, forward: ForwardOutput) -> tuple[jax.Array, jax.Array]:
        """Samples in the batch's most general mode, or once a mode under `batch_invariant`."""
        if self._native:
            tokens, floor, self._last_sampled = functions.draw_natively(
                logits, forward.draws, self._last_sampled
            )
            return tokens, floor
        modes, earlier = forward.modes[-1:], None
        if self._fixed_order:
            blank = np.zeros(len(logits), "i4"), np.zeros(len(logits), "f4")
            modes, earlier = forward.modes, self._upload(blank)
        for mode in modes:
            tokens, floors, self._last_sampled = functions.draw(
                mode, logits, forward.draws, self._last_sampled, self._cutoff, earlier
            )
            earlier = tokens, floors
        return tokens, floors

    def _report(self, logits: jax.Array, tokens: jax.Array, edits: LogitsEdits) -> logprobs.Report:
        kinds = options_of(edits)
        top, count = max(each.top or 0 for each in kinds), max(len(each.named) for each in kinds)
        named = np.zeros((len(logits), count and logprobs.size_for(count, self._vocab)), np.int32)
        for row, edit in edits.items() if count else ():
            named[row, : len(edit.logits_options.named)] = edit.logits_options.named
        top, entropy = logprobs.size_for(top, self._vocab), any(each.entropy for each in kinds)
        report = functions.report(top, logits, tokens, named, entropy=entropy)
        for array in jax.tree.leaves(report):
            array.copy_to_host_async()
        return report

    def warmup_tasks(self, *, generates: bool) -> list[Callable[[], object]]:
        """Lists tasks that each run padding through a usual program. They change no cached page."""
        nobody = Sequence(prompt=np.zeros(1, np.int32), limit=1, queue_order=(0, 0, -1))
        bias = np.zeros(1, np.int32), np.zeros(1, np.float32)
        edits = {0: LogitsEdit(nobody, LogitsOptions(bias), np.array([255], np.uint8))}

        def run(packing: Packing, rows: int | None = None, mode: Mode = Mode.GREEDY) -> None:
            _, _, hidden, draws, _ = self._forward(packing, packing.blank())
            if not rows and (bucket := self._programs.last_layer_bucket(packing.tokens)):
                smaller = dataclasses.replace(packing, tokens=bucket)
                last = LastLayer(smaller.blank(), np.zeros(bucket, np.int32))
                self._forward(packing, packing.blank(), last=last)
            logits = self._logits(rows, hidden) if rows else None
            jax.block_until_ready(
                (hidden, self.sample_tokens(ForwardOutput(logits, draws, [mode], [], {}), edits))
            )

        packings, rows = self._all_packings, self.row_buckets if generates else ()
        modes = [Mode.GREEDY] if self._native else Mode  # One native program serves them all.
        nowhere = [(self.limits.total_pages,) * 2] * len(self.limits.windows)
        return [
            functools.partial(self._share_pages, 0, np.zeros((3, 0), np.int32)),
            *(functools.partial(run, packing) for packing in packings),
            *(functools.partial(run, packings[0], size, mode) for size in rows for mode in modes),
            *(functools.partial(self._copy_pages, nowhere * size) for size in rows),
        ]

    def burst_warmup_tasks(self, lengths: list[int]) -> list[Callable[[], object]]:
        """Lists tasks that each run padding through a burst of one of these lengths.

        They cover a few sequences, where bursts save the most, and no logprobs.
        """

        def run(shape: BurstShape) -> None:
            self._bursts.compile(shape, self._burst_arguments(shape, []))
            if shape in self._bursts.ready:
                self._burst(shape, []).block_until_ready()

        counts = range(1, min(self.limits.max_seqs, _WARMED_SEQUENCES) + 1)
        shapes = (
            self._burst_shape(self._decode_packing(count), count, steps, mode)
            for count in filter(self.runs_bursts_of, counts)
            for steps in lengths
            for mode in Mode
        )
        return [functools.partial(run, shape) for shape in dict.fromkeys(shapes)]

    def _decode_packing(self, sequences: int) -> Packing:
        """Returns the layout of a step in which so many sequences decode, and share no prefix."""
        packing = self._packings[bucket_for(self.limits.token_buckets, sequences)]
        return packing.with_last_forms(DeltaNet)

    def _upload(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self.placement.everywhere)

    def _share_pages(self, group: int, entries: Ints) -> None:
        padded = np.full((3, _SHARED_PAGES_A_CALL), self.limits.max_seqs, np.int32)
        padded[:, : entries.shape[1]] = entries
        self._cache.block_tables[group] = share_pages(self._cache.block_tables[group], padded)

    def _copy_pages(self, copies: list[Any]) -> None:
        """Copies (source, target) pairs of pages: one in each group for each new sequence."""
        pages, groups = self.limits.total_pages, len(self.limits.windows)
        rows = bucket_for(self.row_buckets, len(copies) // groups)
        padded = np.full((rows * groups, 2), pages, np.int32)
        padded[: len(copies)] = copies
        sources, targets = self._upload(tuple(padded.T))
        # Several arrays are copied at once, within the memory that is planned for `max_seqs` rows.
        arrays, together = self._cache.arrays, max(self.limits.max_seqs // rows, 1)
        for first in range(0, len(arrays), together):
            some = slice(first, first + together)
            contents = self._programs.read_pages(pages, arrays[some], sources)
            arrays[some] = self._programs.write_pages(arrays[some], targets, contents)

    def _forward(
        self,
        packing: Packing,
        buffer: Ints,
        route: Route = _PLAIN,
        extras: ExtraInputs | None = None,
        last: LastLayer | None = None,
    ) -> functions.ForwardResult:
        inputs = self._cache, self._last_sampled, buffer, *([extras] if extras else [])
        if self.head_layers:  # A head that drafts reads every token's residuals.
            captures = tuple(sorted({*route.captures, *map(Site, self.head_layers)}))
            route = route._replace(captures=captures, first=0, depth=None)
        result = self._programs.forward(packing, route, self._weights, *inputs, last=last)
        self._cache = result.kv_cache
        return result

    def _logits(self, count: int, hidden: jax.Array) -> jax.Array:
        rows, real = bucket_for(self.row_buckets, count), np.array([count], np.int32)
        logits: jax.Array = self._programs.logits(rows, self._weights.head, hidden, real)
        return logits
