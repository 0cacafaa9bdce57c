"""Knows how each family of models marks its thinking and its tool calls."""
