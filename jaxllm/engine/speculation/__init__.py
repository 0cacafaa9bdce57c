"""Speculation that changes no token: who guesses a draft, and how long it should be."""
