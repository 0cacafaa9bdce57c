"""Chooses the kernels that an engine runs, and checks them on first use."""
