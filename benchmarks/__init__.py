"""Benchmarks and compile checks. They run from a checkout and are not installed."""
