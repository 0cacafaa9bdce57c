"""Causal attention of a ragged batch over a paged KV cache."""

from pallas_kernels.attention.base import AttentionSpec, PagedAttention, Queries

__all__ = ["AttentionSpec", "PagedAttention", "Queries"]
