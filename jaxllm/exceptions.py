"""vLLM's import path for its errors."""

from jaxllm.errors import VLLMValidationError

__all__ = ["VLLMValidationError"]
