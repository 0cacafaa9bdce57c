"""Counts the dispatches of plain decoding, and sets the host's time against that of single steps.

These run on a simulated card with SIMULATOR_DRY=1. It skips kernels, so all the time is the host's.
"""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax

from benchmarks.card.engine import compile_bursts, decode, single_steps, start_decoding
from benchmarks.shapes import write_config
from jaxllm import EngineArgs, LLMEngine
from jaxllm.runner.kernels import autotune
from tests.card.dry_run import passed

_CONTEXT, _TOKENS, _ROUNDS = 512, 128, 7


class Dispatches(NamedTuple):
    """Describes one call of `LLMEngine.step` while a sequence decodes."""

    calls: float
    tokens: float


@contextlib.contextmanager
def decoding_engine(shape: str = "qwen3-0.6b") -> Iterator[LLMEngine]:
    """Yields an engine that has compiled what one sequence needs."""
    with (
        tempfile.TemporaryDirectory() as folder,
        # Kernels that are skipped cannot pass their comparisons with NumPy.
        mock.patch.object(autotune, "verdicts", lambda checks, *_: list(map(passed, checks))),
    ):
        args = EngineArgs(
            write_config(shape, folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            use_tqdm_on_load=False,
            disable_log_stats=True,
            spec_method="none",  # Skipped kernels repeat one token, which would always be drafted.
            # These leave one bucket to compile, which is the one that a sequence decodes in.
            max_num_seqs=16,
            max_num_batched_tokens=16,
            max_model_len=2048,
        )
        engine = LLMEngine(args)
    with engine:
        with start_decoding(engine, 1, _CONTEXT) as samples:
            compile_bursts(engine, samples)
        yield engine


def dispatches(engine: LLMEngine) -> Dispatches:
    """Counts the calls of compiled programs that JAX's profiler sees, and the tokens they give."""
    options, steps = jax.profiler.ProfileOptions(), 8
    options.python_tracer_level = 0
    with start_decoding(engine, 1, _CONTEXT) as [sample], tempfile.TemporaryDirectory() as folder:
        before = len(sample.output)
        with _without_stderr(), jax.profiler.trace(folder, profiler_options=options):
            for _ in range(steps):
                engine.step()
        [trace] = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(trace)).planes
        names = [event.name for plane in planes for line in plane.lines for event in line.events]
        # Each call of a jitted function records this event once.
        if not (calls := names.count("ParseArguments")):
            raise RuntimeError(f"The profiler of JAX {jax.__version__} has renamed its events.")
        return Dispatches(calls / steps, (len(sample.output) - before) / steps)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Hides the profiler's complaints that it cannot trace a simulated card's kernels."""
    with open(os.dup(2), "w") as usual, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual.fileno(), 2)


def host_time_ratio(engine: LLMEngine) -> float:
    """Divides the processor's time for a token by that with single steps, which take turns."""

    def seconds() -> float:
        with start_decoding(engine, 1, _CONTEXT) as samples:
            begun = time.process_time()
            steps = decode(engine, samples, _TOKENS)
            return (time.process_time() - begun) / steps

    def ratio() -> float:
        with single_steps():
            single = seconds()
        return seconds() / single

    return statistics.median(ratio() for _ in range(_ROUNDS))
