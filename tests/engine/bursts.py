"""Compares an engine's bursts with its own single steps."""

import contextlib
from unittest import mock

from benchmarks.card.engine import single_steps
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.runner.compilation.burst_compiler import BurstCompiler
from jaxllm.runner.model_runner import ModelRunner
from tests.support import assert_idle


def without_drafts():
    return mock.patch.object(Speculator, "_could_pay", lambda *_: False)


@contextlib.contextmanager
def compiled_bursts():
    """Compiles each burst when it is first wanted. Yields a list of the lengths of those run."""
    lengths, execute = [], ModelRunner.execute_burst

    def count(compiler, shape, steps, arguments):
        compiler.compile(shape, arguments())
        assert shape in compiler.ready, "It needs more memory than is planned."

    def execute_burst(runner, steps, edits):
        outputs = execute(runner, steps, edits) or execute(runner, steps, edits)
        lengths.extend([len(steps)] if outputs else [])
        return outputs

    with (
        mock.patch.object(BurstCompiler, "count", count),
        mock.patch.object(ModelRunner, "execute_burst", execute_burst),
    ):
        yield lengths


def samples_of(outputs):
    """Returns all that a caller can read from the samples of these outputs."""
    return [
        (s.index, s.text, s.token_ids, s.finish_reason, s.stop_reason, s.logprobs and [*s.logprobs])
        for output in outputs
        for s in output.outputs
    ]


def assert_same_bits(llm, prompts, params, **options):
    """Generates with bursts of 8 and with single steps, and returns the outputs."""

    def generate():
        assert llm.reset_prefix_cache()
        return llm.generate(prompts, params, use_tqdm=False, **options)

    with without_drafts():
        with single_steps():
            expected = generate()
        with compiled_bursts() as lengths:
            outputs = generate()
    assert 8 in lengths
    assert samples_of(outputs) == samples_of(expected)
    assert_idle(llm)
    return outputs
