"""Finds where top-k and top-p cut a row of logits, without sorting it."""
