"""Finds a model's files, and loads its weights."""
