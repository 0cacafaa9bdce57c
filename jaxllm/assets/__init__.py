"""Provides the sample inputs that vLLM's examples import."""
