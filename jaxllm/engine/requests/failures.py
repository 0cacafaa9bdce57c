"""Builds the outputs of requests that have an error in place of a result."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.outputs import (
    CompletionOutput,
    LoglikelihoodOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
)


def generation(name: str, index: int | None, error: str, prompt: Any) -> RequestOutput:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    text = text if isinstance(text, str) else None
    seq = CompletionOutput(0, "", [], finish_reason="error", stop_reason=error)
    return RequestOutput(name, text, [], None, [seq], True, error=error, prompt_index=index)


def pooling(name: str, index: int | None, error: str) -> PoolingRequestOutput[PoolingOutput]:
    empty = PoolingOutput(np.zeros(0, np.float32))
    return PoolingRequestOutput(name, empty, [], error=error, prompt_index=index)


def likelihood(name: str, index: int | None, error: str) -> LoglikelihoodOutput:
    return LoglikelihoodOutput(name, [], [], [], math.nan, False, error=error, prompt_index=index)
