"""Reads the pictures of prompts. It knows nothing of models, and never imports JAX."""
