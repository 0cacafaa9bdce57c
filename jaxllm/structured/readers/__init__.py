"""Translates each kind of constraint that users write into a grammar."""
