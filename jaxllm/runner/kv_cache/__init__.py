"""Lays out and allocates the KV cache on the device."""
