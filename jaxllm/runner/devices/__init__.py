"""Chooses devices, and knows their defaults and their free memory."""
