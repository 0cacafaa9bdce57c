"""Times the engine's decode step against its roofline, and the sampler."""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.shapes import write_config
from benchmarks.timing import Ceilings, normal, seconds
from jaxllm import EngineArgs, LLMEngine, SamplingParams
from jaxllm.engine.description import describe_model
from jaxllm.runner.backends import cutoff_for
from jaxllm.runner.hardware import Hardware
from jaxllm.runner.memory import bytes_of
from jaxllm.sampling.sampler import sample
from jaxllm.sampling.settings import Settings, modes_of, to_words
from jaxllm.sampling_params import RequestOutputKind

_TIMED_STEPS = 64


def decode_steps(shape: str, dtype: str, ceilings: Ceilings, *, small: bool) -> Iterator[str]:
    """Whole steps through `LLMEngine.step`, host included, at temperature 0.6."""
    with tempfile.TemporaryDirectory() as folder:
        args = EngineArgs(
            write_config(shape, folder),
            dtype=dtype,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=2048,
        )
        engine, (_, model) = LLMEngine(args), describe_model(args)
    dims, itemsize = model.dimensions, jax.numpy.dtype(dtype).itemsize
    # An untied embedding is looked up, not read whole.
    read = bytes_of(model) - (0 if model.lm_head is None else dims.vocab * dims.hidden * itemsize)
    token_bytes = 2 * dims.kv_heads * dims.head_dim * itemsize * len(model.layers)
    for batch, context in [(4, 32)] if small else [(1, 1024), (64, 1024), (256, 512)]:
        # The first request goes on decoding while the later prompts are read.
        plan = engine.memory_plan
        longest = context + 2 * (batch * context // plan.max_num_batched_tokens + _TIMED_STEPS)
        if batch > plan.max_num_seqs or batch * longest > plan.cached_tokens:
            yield f"{shape:13} {batch:3} x {context:4} tokens: more than the cache holds"
            continue
        taken, length = steady_step(engine, batch, context)
        floor = ceilings.floor(read, 2 * batch * read / itemsize)
        floor += batch * length * token_bytes / ceilings.bytes_per_s
        yield (
            f"{shape:13} {batch:3} x {length:4.0f} tokens: {taken * 1e3:6.2f} ms a step, "
            f"{taken / floor:.2f} x its roofline of {floor * 1e3:.2f} ms"
        )


def steady_step(engine: LLMEngine, batch: int, context: int) -> tuple[float, float]:
    """Returns the seconds of a step once every request decodes, and the mean context then."""
    rng, names = np.random.default_rng(batch), [str(i) for i in range(batch)]
    kind = RequestOutputKind.FINAL_ONLY
    params = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True, output_kind=kind)
    for name in names:
        engine.add_request(name, rng.integers(20, 500, context).tolist(), params)
    samples = [engine._core.requests[name].samples[0] for name in names]
    while min(len(sample.output) for sample in samples) < 8:
        engine.step()
    begun = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        engine.step()
    taken = (time.perf_counter() - begun) / _TIMED_STEPS
    if any(sample.preemptions or sample.removed for sample in samples):
        raise RuntimeError("Some requests did not run in every timed step.")
    engine.abort_request(names)
    return taken, sum(map(len, samples)) / batch - _TIMED_STEPS / 2


def sampler(hardware: Hardware, ceilings: Ceilings, *, small: bool) -> Iterator[str]:
    """Each sampler program, with the default backend's kernel and, on a card, without."""
    vocab = 1000 if small else 151936
    filters: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "temperature": {},
        "top-p": {"top_p": 0.9},
        "top-k and top-p": {"top_p": 0.9, "top_k": 50},
    }
    cutoffs = dict.fromkeys(cutoff_for(name, hardware) for name in ("auto", "xla"))
    for rows, cutoff in itertools.product((4,) if small else (16, 256), cutoffs):
        logits, cells = 3 * normal((rows, vocab), "float32"), []
        for label, options in filters.items():
            params = SamplingParams(**{"temperature": 0.7, **options})
            words = np.array([to_words(params, 0, 0, vocab)] * rows, np.int32)
            draw = jax.jit(functools.partial(sample, mode=modes_of(words)[-1], cutoff=cutoff))
            settings = Settings.from_words(jax.numpy.array(words))
            taken = seconds(draw, logits, settings, jax.numpy.arange(rows), calls=16)
            cells.append(f"{label} {taken * 1e6:.0f} us")
        cells.append(f"one read {logits.nbytes / ceilings.bytes_per_s * 1e6:.0f} us")
        yield f"{rows:3} x {vocab} {'kernel' if cutoff else 'xla':6} {', '.join(cells)}"
