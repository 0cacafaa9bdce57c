"""vLLM's deeper import paths."""
