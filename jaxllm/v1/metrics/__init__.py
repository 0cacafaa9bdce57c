"""vLLM's import paths for statistics."""
