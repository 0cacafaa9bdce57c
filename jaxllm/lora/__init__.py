"""Reads, validates and caches LoRA adapters on the host."""
