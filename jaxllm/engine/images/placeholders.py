"""Replaces each picture's placeholder in a prompt with the tokens that the picture takes.

That happens in the text, since the newlines around some families' pictures merge with their
neighbours. A run of picture tokens is one token there, and is repeated once the text is tokenised.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxllm.errors import VLLMValidationError
from jaxllm.models.vision.processor import Layout
from jaxllm.multimodal.inputs import Picture
from jaxllm.scheduler.images import Placeholder
from jaxllm.scheduler.sequence import Ints

Planned = Sequence[tuple[Picture, Layout]]


def miscount(placeholder: str, count: int, pictures: int) -> VLLMValidationError:
    return VLLMValidationError(
        f"It has {pictures} picture(s), and {count} of the placeholder {placeholder}. Give one "
        "for each picture, and none elsewhere. In a conversation, each picture brings its own.",
        parameter="multi_modal_data",
    )


def is_expanded(count: int, planned: Planned) -> bool:
    """Says whether so many picture tokens show that the placeholders have been replaced."""
    return len(planned) < count == sum(picture.tokens for picture, _ in planned)


def in_text(text: str, placeholder: str, planned: Planned) -> str:
    first, *parts = text.split(placeholder)
    if len(parts) != len(planned):
        raise miscount(placeholder, len(parts), len(planned))
    pairs = zip(planned, parts, strict=True)
    return "".join([first, *(layout.text + part for (_, layout), part in pairs)])


def in_ids(ids: Ints, placeholder: str, planned: Planned, encode: Callable[[str], Any]) -> Ints:
    first, *parts = np.split(ids, np.flatnonzero(ids == encode(placeholder)[0]))
    if len(parts) != len(planned):
        raise miscount(placeholder, len(parts), len(planned))
    pairs = ((encode(its.text), part[1:]) for (_, its), part in zip(planned, parts, strict=True))
    return np.concatenate([first, *itertools.chain(*pairs)], dtype=np.int32)


def repeated(ids: Ints, token: int, planned: Planned) -> tuple[Ints, list[Placeholder]] | None:
    """Returns the ids with every picture token, and where the views lie. None means a mismatch."""
    views = [(p, n, grid, its) for p, its in planned for n, grid in enumerate(p.grids)]
    runs = [n for *_, g, its in views for n in ([g.columns] * g.rows if its.by_rows else [g.size])]
    if np.count_nonzero(is_own := ids == token) == len(runs):
        counts = np.ones(len(ids), np.int32)
        counts[is_own] = runs
        ids = np.repeat(ids, counts)
    if len(places := np.flatnonzero(ids == token)) != sum(runs):
        return None
    found, first = [], 0
    for picture, view, grid, layout in views:
        own = Placeholder(picture, view, int(places[first]), grid.columns + layout.by_rows)
        if own.stop != places[(first := first + grid.size) - 1] + 1:
            return None
        found.append(own)
    return ids, found
