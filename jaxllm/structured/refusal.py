"""The error that every reader of constraints raises."""


class Refusal(ValueError):
    """A constraint that cannot be enforced. The message names the cause and the way out."""
