"""Holds the layers that the model families share, and the operations that those are made of."""

from jaxllm.models.layers.common import (
    Embedding,
    GatedMLP,
    LayerNorm,
    Linear,
    Module,
    Parameter,
    RMSNorm,
    activation,
)

__all__ = [
    "Embedding",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "Module",
    "Parameter",
    "RMSNorm",
    "activation",
]
