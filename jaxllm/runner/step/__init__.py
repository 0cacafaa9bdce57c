"""Runs one step on the device: its buffer, its programs, and what joins or edits them."""
