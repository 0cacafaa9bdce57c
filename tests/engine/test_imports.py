"""vLLM's import paths, and what importing leaves alone."""

import importlib
import subprocess
import sys

import pytest

import jaxllm


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("", "LLM LLMEngine EngineArgs SamplingParams PoolingParams TextPrompt TokensPrompt"),
        ("", "RequestOutput CompletionOutput PoolingRequestOutput PoolingOutput ModelRegistry"),
        ("", "EmbeddingRequestOutput ClassificationRequestOutput ScoringRequestOutput"),
        (".v1.metrics.reader", "Counter Gauge Histogram Vector"),
        (".sampling_params", "SamplingParams RequestOutputKind StructuredOutputsParams"),
        (".sampling_params", "BeamSearchParams GuidedDecodingParams RepetitionDetectionParams"),
        (".lora.request", "LoRARequest"),
        (".v1.engine", "EngineCoreRequest"),
        (".v1.engine.llm_engine", "LLMEngine"),
        (".engine.llm_engine", "LLMEngine"),
        (".engine.arg_utils", "EngineArgs"),
        (".engine.arg_utils", "AsyncEngineArgs"),
        (".v1.engine.async_llm", "AsyncLLM"),
        (".inputs", "TextPrompt TokensPrompt"),
        (".outputs", "RequestOutput CompletionOutput"),
        (".pooling_params", "PoolingParams"),
        (".logprobs", "Logprob"),
        (".exceptions", "VLLMValidationError"),
        (".config", "ModelConfig PoolerConfig"),
    ],
)
def test_each_path_leads_to_the_one_class(module, names):
    for name in names.split():
        found = getattr(importlib.import_module("jaxllm" + module), name)
        assert found.__name__ == name
        assert getattr(jaxllm, name, found) is found


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_the_vocabulary_and_the_scheduler_import_without_jax():
    code = "import sys, jaxllm.scheduler.scheduler; print({'jax', 'torch'} & set(sys.modules))"
    assert python(code) == "set()"


def test_importing_changes_no_flag_or_variable_and_brings_no_torch_or_server():
    code = """
import os, sys, jax
state = lambda: {**jax.config.values, **os.environ}
before = state()
from jaxllm import *
after = state()
changed = {key for key in before if after.get(key) != before[key]} | os.environ.keys() - before
print(changed, {'torch', 'fastapi', 'uvicorn', 'starlette'} & set(sys.modules))
"""
    assert python(code) == "set() set()"
