"""Exports the errors under vLLM's import path."""

from jaxllm.errors import VLLMValidationError

__all__ = ["VLLMValidationError"]
