"""Builds the outputs of requests that have an error in place of a result."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm._utils.columns import is_many
from jaxllm.outputs import (
    CompletionOutput,
    LoglikelihoodOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    SelectionOutput,
)


def generation(name: str, index: int | None, error: str, prompt: Any) -> RequestOutput:
    text, seq = _text(prompt), CompletionOutput(0, "", [], finish_reason="error", stop_reason=error)
    return RequestOutput(name, text, [], None, [seq], True, error=error, prompt_index=index)


def pooling(name: str, index: int | None, error: str) -> PoolingRequestOutput[PoolingOutput]:
    empty = PoolingOutput(np.zeros(0, np.float32))
    return PoolingRequestOutput(name, empty, [], error=error, prompt_index=index)


def selection(
    name: str, index: int | None, error: str, prompt: Any, labels: Any
) -> SelectionOutput:
    labels = [each for each in labels if isinstance(each, str)] if is_many(labels) else []
    probs, logprobs = ([math.nan] * len(labels) for _ in range(2))
    fields: Any = name, _text(prompt), [], labels, None, probs, logprobs
    return SelectionOutput(*fields, error=error, prompt_index=index)


def _text(prompt: Any) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def likelihood(name: str, index: int | None, error: str) -> LoglikelihoodOutput:
    return LoglikelihoodOutput(name, [], [], [], math.nan, False, error=error, prompt_index=index)
