"""A simulated CUDA card, on which JAX's real CUDA plugin runs. See docs/simulator.md."""
