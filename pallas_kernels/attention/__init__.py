"""Causal attention of a ragged batch over a paged KV cache."""

from pallas_kernels.attention.base import (
    AttentionSpec,
    HeadNorms,
    PagedAttention,
    Projection,
    Queries,
)

__all__ = ["AttentionSpec", "HeadNorms", "PagedAttention", "Projection", "Queries"]
