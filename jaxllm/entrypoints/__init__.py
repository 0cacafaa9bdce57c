"""Implements the methods of `LLM` on top of the engine."""
