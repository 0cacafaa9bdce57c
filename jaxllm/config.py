"""vLLM's import path for the model's description."""

from jaxllm.models.config import ModelConfig

__all__ = ["ModelConfig"]
