"""Holds the layers that the model families share, and the operations that those are made of."""

from jaxllm.models.layers.common import Embedding, LayerNorm, Linear, RMSNorm, activation

__all__ = ["Embedding", "LayerNorm", "Linear", "RMSNorm", "activation"]
