"""Reads quantised checkpoints, and decides the format of each of a model's matrices."""
