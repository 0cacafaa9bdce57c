"""Collects the statistics and the trace spans of requests."""
