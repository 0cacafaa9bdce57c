"""Decides which tokens each step computes. Pure Python and NumPy: it never imports JAX."""
