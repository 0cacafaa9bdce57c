"""Constraints as token masks. Pure Python and NumPy: it never imports JAX."""
