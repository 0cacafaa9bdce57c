"""Sizes the pool, from shapes alone and before any weight is read."""

import logging

import jax

from jaxllm.errors import VLLMValidationError
from jaxllm.models.base import Dimensions

logger = logging.getLogger(__name__)

_GIB = 2**30
_CPU_POOL_BYTES = 2 * _GIB
_DEFAULT_UTILIZATION = 0.95  # The rest absorbs fragmentation.
_WORKSPACE_BYTES = _GIB // 4  # For cuBLAS and attention.


def step_bytes(dims: Dimensions, tokens: int, rows: int) -> int:
    """A generous estimate of the temporaries of the largest steps in flight."""
    per_token = 6 * dims.mlp_width + 16 * dims.hidden + 16 * dims.heads * dims.head_dim
    return _WORKSPACE_BYTES + tokens * per_token + rows * dims.vocab * 4 * 6


def pool_bytes(
    device: jax.Device, utilization: float | None, reserved: int, one_request: int
) -> int:
    """The most that the pool may take, once `reserved` bytes are set aside for other things."""
    if device.platform == "cpu":
        return max(_CPU_POOL_BYTES, one_request)
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        raise VLLMValidationError(
            "JAX's allocator does not report the card's memory. Pass kv_cache_memory_bytes.",
            parameter="kv_cache_memory_bytes",
        )
    free = stats["bytes_limit"] - stats["bytes_in_use"]
    allowed = int(free * (utilization or _DEFAULT_UTILIZATION))
    if allowed <= reserved:
        raise VLLMValidationError(
            f"The weights and the largest step need {reserved / _GIB:.1f} GiB, and "
            f"{allowed / _GIB:.1f} GiB may be used. Raise gpu_memory_utilization, lower "
            "max_num_seqs or max_num_batched_tokens, or set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 "
            "before JAX starts (it takes 75% of a card by default).",
            parameter="gpu_memory_utilization",
            value=utilization,
        )
    return allowed - reserved


def fit_context(wanted: int, capacity: int, *, may_shrink: bool) -> int:
    """The longest context, given a pool of `capacity` tokens: one request must always fit."""
    if wanted <= capacity:
        return wanted
    if may_shrink and capacity > 1:
        logger.warning("max_model_len is %d, not %d: the cache holds no more.", capacity, wanted)
        return capacity
    shorter = f"Set max_model_len to at most {capacity}, or give" if capacity > 1 else "Give"
    raise VLLMValidationError(
        f"The cache holds {capacity} tokens, fewer than max_model_len={wanted}. {shorter} the "
        "cache more (gpu_memory_utilization, kv_cache_memory_bytes, num_gpu_blocks_override).",
        parameter="max_model_len",
        value=wanted,
    )
