"""Defines the error that every reader of constraints raises."""


class Refusal(ValueError):
    """Reports a constraint that cannot be enforced. The message gives the cause and a remedy."""
