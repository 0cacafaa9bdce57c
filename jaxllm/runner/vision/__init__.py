"""Turns pictures into the rows that a step takes in place of their tokens."""
