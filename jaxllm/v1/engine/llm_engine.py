"""vLLM's import path for the engine."""

from jaxllm.engine.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
