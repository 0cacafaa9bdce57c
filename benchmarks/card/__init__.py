"""Checks and benchmarks for a GPU. Run them with `python -m benchmarks.card`."""
