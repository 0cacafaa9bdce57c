"""Checks the pictures of prompts, and makes room for them among the tokens."""
