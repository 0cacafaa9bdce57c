"""Times an engine's start with its default limits, and its decode steps against their roofline."""

import collections
import contextlib
import logging
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.card.machine import Machine
from benchmarks.card.report import Result
from benchmarks.shapes import write_config
from jaxllm import EngineArgs, LLMEngine, SamplingParams
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.engine.startup import build, model_config
from jaxllm.models.loader import loading
from jaxllm.runner.compilation.burst_compiler import STEPS_BEFORE_COMPILING
from jaxllm.runner.memory import bytes_of
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import RequestOutputKind

_TIMED_STEPS, _SETTLING_STEPS = 64, 24
_DRAFT = 7
_PHASES = {
    "describe_s": (model_config, "describe_model"),
    "kernel_checks_s": (build, "choose_kernels"),
    "weights_s": (loading, "random_weights"),
    "kv_cache_s": (build, "ModelRunner"),
}


def start(machine: Machine, backend: str, imports_s: float, *, steps: bool) -> Iterator[Result]:
    """Starts an engine and yields its timings, and with `steps` those of its decode steps.

    It logs each phase as it ends, so that a start that hangs shows where.
    """
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    logging.getLogger("jaxllm").setLevel(logging.DEBUG)
    events: collections.Counter[str] = collections.Counter()
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
    begun = time.perf_counter()
    jax.devices()
    times = {"imports_s": imports_s, "device_s": time.perf_counter() - begun}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for phase, (owner, name) in _PHASES.items():
            stack.enter_context(_timed(owner, name, phase, times))
        model = write_config(machine.shape, folder)
        options: dict[str, Any] = {"dtype": machine.dtype, "attention_backend": backend}
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": _DRAFT}
        args = EngineArgs(model, load_format="dummy", skip_tokenizer_init=True, **options)
        engine = LLMEngine(args)
    yield {"shape": machine.shape, "backend": backend, **times}
    ready = time.perf_counter()
    engine.add_request("first", [20, 21, 22], SamplingParams(temperature=0.6, max_tokens=1))
    while engine.has_unfinished_requests():
        engine.step()
    yield {
        "first_step_s": time.perf_counter() - ready,
        "to_first_token_s": imports_s + time.perf_counter() - begun,
        **{name: events[name] for name in ("cache_hits", "cache_misses")},
    }
    _finish_compiling(engine)
    yield {"to_all_compiled_s": imports_s + time.perf_counter() - begun}
    if steps:
        yield _memory(engine)
        with _without_drafts():
            yield from _decode_steps(engine, machine)
            yield _shared_prefix(engine, machine)
        yield from _drafts(engine, machine)
        yield _memory(engine)


def _timed(owner: Any, name: str, phase: str, times: dict[str, float]) -> Any:
    """Returns a context in which the seconds of a function's calls are added to `times`."""
    function, times[phase] = getattr(owner, name), 0.0

    def call(*args: Any, **options: Any) -> Any:
        begun = time.perf_counter()
        result = jax.block_until_ready(function(*args, **options))
        times[phase] += time.perf_counter() - begun
        logging.getLogger("jaxllm").debug("%s is %.2f so far.", phase, times[phase])
        return result

    return mock.patch.object(owner, name, call)


def _memory(engine: LLMEngine) -> Result:
    """Returns the planned device memory and the peak, which is None on the CPU."""
    plan, stats = engine.memory_plan, jax.devices()[0].memory_stats() or {}
    peak = stats.get("peak_bytes_in_use")
    return {
        "cached_tokens": plan.cached_tokens,
        "planned_gib": plan.total / 2**30,
        "peak_gib": peak and peak / 2**30,
    }


def _decode_steps(engine: LLMEngine, machine: Machine) -> Iterator[Result]:
    """Times whole steps through `LLMEngine.step`, host included, at temperature 0.6.

    A step is one token for each sequence, so a burst counts as several.
    """
    model, plan = engine._core.model_runner.store.skeleton, engine.memory_plan
    dims, itemsize = model.dimensions, jnp.dtype(machine.dtype).itemsize
    # An untied embedding is looked up, not read whole.
    read = bytes_of(model) - (0 if model.lm_head is None else dims.vocab * dims.hidden * itemsize)
    token_bytes = 2 * dims.kv_heads * dims.head_dim * itemsize * len(model.layers)
    for batch, context in [(4, 32)] if machine.small else [(1, 1024), (64, 1024), (256, 512)]:
        # The first request goes on decoding while the later prompts are prefilled.
        longest = context + 2 * (batch * context // plan.max_num_batched_tokens + _TIMED_STEPS)
        longest += STEPS_BEFORE_COMPILING + _SETTLING_STEPS
        if batch > plan.max_num_seqs or batch * longest > plan.cached_tokens:
            yield {"sequences": batch, "context": context, "left_out": "the cache is too small"}
            continue
        taken, length = steady_step(engine, batch, context)
        floor = machine.ceilings.floor(read, 2 * batch * read / itemsize)
        floor += batch * length * token_bytes / machine.ceilings.bytes_per_s
        times = {"step_ms": taken * 1e3, "roofline_ms": floor * 1e3, "ratio": taken / floor}
        with single_steps():
            times["without_bursts_ms"] = steady_step(engine, batch, context)[0] * 1e3
        yield {"sequences": batch, "context": round(length), **times}


def _shared_prefix(engine: LLMEngine, machine: Machine) -> Result:
    """Times steps whose sequences all have one prompt, to set beside those with their own."""
    batch, context = (4, 80) if machine.small else (64, 1024)
    taken, length = steady_step(engine, batch, context, shared=True)
    return {"sequences": batch, "context": round(length), "shared_prefix_step_ms": taken * 1e3}


def _drafts(engine: LLMEngine, machine: Machine) -> Iterator[Result]:
    """Times requests that only repeat a token, so that every draft is right, with and without."""
    length, kind = 32 if machine.small else 256, RequestOutputKind.FINAL_ONLY
    params = SamplingParams(max_tokens=length, logit_bias={20: 100}, output_kind=kind)

    def seconds(batch: int) -> float:
        begun = time.perf_counter()
        for n in range(batch):
            engine.add_request(str(n), [21 + n] + [20] * 8, params)
        while engine.has_unfinished_requests():
            engine.step()
        return time.perf_counter() - begun

    for batch in (1,) if machine.small else (1, 8):
        drafted = min(seconds(batch) for _ in range(2))
        with _without_drafts():
            plain = min(seconds(batch) for _ in range(2))
        yield {"sequences": batch, "draft_tokens": _DRAFT, "gain_if_all_accepted": plain / drafted}


def steady_step(
    engine: LLMEngine, batch: int, context: int, *, shared: bool = False
) -> tuple[float, float]:
    """Returns the seconds of a step once every request decodes, and the mean context then."""
    with start_decoding(engine, batch, context, shared=shared) as samples:
        compile_bursts(engine, samples)
        begun = time.perf_counter()
        steps = decode(engine, samples, _TIMED_STEPS)
        return (time.perf_counter() - begun) / steps, sum(map(len, samples)) / batch - steps / 2


@contextlib.contextmanager
def start_decoding(
    engine: LLMEngine, batch: int, context: int, *, shared: bool = False
) -> Iterator[list[Any]]:
    """Adds endless requests, and yields their sequences once all decode. Leaving aborts them."""
    rng, names = np.random.default_rng(batch), [str(i) for i in range(batch)]
    kind = RequestOutputKind.FINAL_ONLY
    params = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True, output_kind=kind)
    prompts = rng.integers(20, 500, (batch, context)).tolist()
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(name, prompts[0] if shared else prompt, params)
    samples = [engine._core.requests[name].sequences[0] for name in names]
    decode(engine, samples, 8)
    yield samples
    engine.abort_request(names)


def decode(engine: LLMEngine, samples: list[Any], least: int) -> int:
    """Steps until the shortest output has grown by at least so many tokens. Returns by how many."""
    last = min(reversed(samples), key=lambda sample: len(sample.output))
    before = len(last.output)
    while len(last.output) < before + least and not last.finish_reason:
        engine.step()
    if any(sample.preemptions or sample.finish_reason for sample in samples):
        raise RuntimeError("Some requests did not run in every step.")
    return len(last.output) - before


def compile_bursts(engine: LLMEngine, samples: list[Any]) -> None:
    """Decodes until the program of these sequences' bursts is compiled, and has run."""
    decode(engine, samples, STEPS_BEFORE_COMPILING)
    _finish_compiling(engine)
    decode(engine, samples, _SETTLING_STEPS)


def _finish_compiling(engine: LLMEngine) -> None:
    """Waits for the background's compiling, which would disturb the timing of the steps."""
    while engine._core.model_runner.precompiler.remaining:
        time.sleep(0.1)


def single_steps() -> Any:
    """Returns a context in which engines run as they do with `num_scheduler_steps=1`."""
    return mock.patch.object(ModelRunner, "runs_bursts_of", lambda *_: False)


def _without_drafts() -> Any:
    return mock.patch.object(Speculator, "_could_pay", lambda *_: False)
