"""Represents sets of characters as sorted, disjoint and inclusive ranges of code points."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
UNICODE: Ranges = ((0, 0xD7FF), (0xE000, LAST))  # UTF-8 cannot hold the surrogates.


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sorts ranges, and merges those that overlap or touch."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def of(characters: Iterable[str]) -> Ranges:
    return union((ord(c), ord(c)) for c in characters)


def complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), LAST]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    return complement(union(complement(ranges) + removed))


def common(first: Ranges, second: Ranges) -> Ranges:
    return without(first, complement(second))


def holds(ranges: Ranges, point: int) -> bool:
    return any(low <= point <= high for low, high in ranges)
