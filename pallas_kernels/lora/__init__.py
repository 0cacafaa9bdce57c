"""Low-rank updates of a linear layer, where each run of tokens has an adapter of its own."""

from pallas_kernels.lora.base import GroupedProduct

__all__ = ["GroupedProduct"]
