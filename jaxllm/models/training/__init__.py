"""Runs `llm.model` over padded batches, with gradients and without a KV cache."""
