"""vLLM's offline engine, rebuilt in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from jaxllm.inputs import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt
from jaxllm.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams
from jaxllm.selection_params import SelectionParams
from jaxllm.steering import SteeringVector
from jaxllm.tables import Outputs

if TYPE_CHECKING:
    from jaxllm.async_llm import AsyncLLM
    from jaxllm.engine.async_llm_engine import AsyncLLMEngine
    from jaxllm.engine.llm_engine import LLMEngine
    from jaxllm.llm import LLM
    from jaxllm.models.registry import ModelRegistry

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "LLMEngine",
    "ModelRegistry",
    "Outputs",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SelectionParams",
    "SteeringVector",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# These names are imported on first use, because JAX and transformers take seconds to import.
_ON_FIRST_USE = {
    "AsyncLLM": "jaxllm.async_llm",
    "AsyncLLMEngine": "jaxllm.engine.async_llm_engine",
    "LLM": "jaxllm.llm",
    "LLMEngine": "jaxllm.engine.llm_engine",
    "ModelRegistry": "jaxllm.models.registry",
}


def __getattr__(name: str) -> Any:
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
