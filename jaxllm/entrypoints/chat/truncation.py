"""Shortens a conversation's texts, and leaves what the chat template writes around them."""

import bisect
from collections.abc import Callable

from jaxllm.entrypoints.chat.forms import SYSTEM_ROLES
from jaxllm.entrypoints.chat.messages import Turn
from jaxllm.errors import VLLMValidationError


def truncated(turns: list[Turn], side: str, fits: Callable[[list[Turn]], bool]) -> list[Turn]:
    """Keeps about as many characters as fit, from the end that `side` does not name."""
    own = (turn for turn in turns if turn["role"] not in SYSTEM_ROLES)
    total = sum(len(text) for turn in own for text in turn["content"])
    most = 256  # Trials grow from here, so that a huge text is never rendered whole.
    while most < total and fits(_kept(turns, most, side)):
        most *= 4
    if most >= total and fits(turns):
        return turns
    counts = range(1, min(most, total) + 1)
    if not (count := bisect.bisect(counts, False, key=lambda n: not fits(_kept(turns, n, side)))):
        raise VLLMValidationError(
            "truncate_prompt_tokens leaves no room for any text beside the system message, the "
            "tools and what the chat template adds. Raise it.",
            parameter="truncate_prompt_tokens",
        )
    return _kept(turns, count, side)


def _kept(turns: list[Turn], characters: int, side: str) -> list[Turn]:
    """Returns the turns with only so many characters outside the system messages.

    Turns that are cut whole are left out, except that the first to remain is a user's.
    """
    from_end, found, has_user = side == "left", [], False
    for turn in reversed(turns) if from_end else turns:
        if turn["role"] not in SYSTEM_ROLES:
            if not characters and (has_user or not from_end):
                continue
            texts = []
            for text in reversed(turn["content"]) if from_end else turn["content"]:
                size = min(len(text), characters)
                texts.append(type(text)(text[len(text) - size :] if from_end else text[:size]))
                characters -= size
            turn = turn | {"content": texts[::-1] if from_end else texts}
            has_user = turn["role"] == "user"
        found.append(turn)
    return found[::-1] if from_end else found
