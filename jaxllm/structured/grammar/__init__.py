"""Follows bytes through a grammar, and finds how an output could end or must be spelled."""
