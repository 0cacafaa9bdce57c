"""Causal attention of a ragged batch over a paged pool of keys and values."""

from pallas_kernels.attention.base import AttentionSpec, PagedAttention, Queries

__all__ = ["AttentionSpec", "PagedAttention", "Queries"]
