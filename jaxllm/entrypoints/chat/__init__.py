"""Turns conversations into prompts."""
