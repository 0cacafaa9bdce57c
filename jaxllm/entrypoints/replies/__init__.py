"""Holds a conversation's replies to its tools, and parses them."""
