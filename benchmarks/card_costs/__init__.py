"""Counts what bounds a step on a card, on the simulated one."""
