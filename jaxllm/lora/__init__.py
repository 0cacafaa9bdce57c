"""Adapters: their files, and which of them an engine knows."""
