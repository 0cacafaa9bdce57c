"""vLLM's older name for the engine for coroutines."""

from jaxllm.async_llm import AsyncLLM

__all__ = ["AsyncLLMEngine"]

AsyncLLMEngine = AsyncLLM
