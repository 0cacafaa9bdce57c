"""Translates a JSON Schema into a term."""
