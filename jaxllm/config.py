"""Exports the configuration classes under vLLM's import path."""

from jaxllm.models.loader.config import ModelConfig
from jaxllm.pooling_params import PoolerConfig
from jaxllm.structured.config import StructuredOutputsConfig

__all__ = ["ModelConfig", "PoolerConfig", "StructuredOutputsConfig"]
