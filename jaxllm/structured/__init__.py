"""Enforces structured outputs with token masks. It uses Python and NumPy, and never imports JAX.

`compiler` translates a request's constraint into a grammar made of `terms`. A backend computes the
token masks for that grammar. Each sequence has a `Guide`, which checks every sampled token and
keeps enough tokens back for the output to end within `max_tokens`.
"""
