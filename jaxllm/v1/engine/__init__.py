"""vLLM's import path for a pre-processed request."""

from jaxllm.inputs import EngineCoreRequest

__all__ = ["EngineCoreRequest"]
