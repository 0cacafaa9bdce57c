"""vLLM's import path for the engine for coroutines."""

from jaxllm.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
