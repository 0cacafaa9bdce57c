"""Finds stop strings in a growing text."""

from collections.abc import Iterable

# The special tokens that a text leaves out: the offset at which each stood, and its own text.
Skipped = tuple[tuple[int, str], ...]
Match = tuple[int, int, str]  # A match's start and end in the text, and its stop string.


def find_stops(
    text: str, searched: int, stops: Iterable[str], skipped: Skipped, last_special: str
) -> list[Match]:
    """Lists the matches that end after offset `searched`, in the order in which they end.

    Ties keep the order of `stops`. A match may include skipped special tokens. `last_special` is
    the newest token's text if that token was skipped, and otherwise "".
    """
    found = _matches(text, searched, stops)
    start = max(searched - max(map(len, stops)), 0) if skipped else 0
    if near := [(offset, name) for offset, name in skipped if offset >= start]:
        # Rebuild the tail with those tokens put back, and each character's offset in `text`.
        whole, offsets = "", []
        for offset, name in (*near, (len(text), "")):
            whole += text[start:offset] + name
            offsets += [*range(start, offset), *[offset] * len(name)]
            start = offset
        offsets.append(len(text))
        hidden = _matches(whole, len(whole) - (len(text) - searched) - len(last_special), stops)
        found += [(offsets[first], offsets[end], stop) for first, end, stop in hidden]
    return sorted(found, key=lambda match: match[1])


def _matches(text: str, searched: int, stops: Iterable[str]) -> list[Match]:
    found = []
    for stop in stops:
        start = max(searched - len(stop), -1)
        while (start := text.find(stop, start + 1)) >= 0:
            found.append((start, start + len(stop), stop))
    return found
