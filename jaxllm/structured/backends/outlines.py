"""Adapts outlines-core, which builds a table of the tokens that each state of a regex allows."""

import functools

import numpy as np
import outlines_core

from jaxllm.structured import masks
from jaxllm.structured.backends import notation
from jaxllm.structured.backends.base import Backend, DeadEnd, Matcher, Start
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Chars, Term, Text
from jaxllm.structured.masks import Mask
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.vocabulary import Vocabulary

_MAX_CHARACTERS = 200_000


class _Matcher(Matcher):
    """Adapts outlines-core's guide to the `Matcher` protocol."""

    def __init__(self, index: outlines_core.Index, lead: int, size: int) -> None:
        self._guide, self._size = outlines_core.Guide(index, max_rollback=0), size
        self._guide.advance(lead, return_tokens=False)

    def allowed(self, tokens: list[int]) -> Mask:
        mask = np.zeros(masks.mask_bytes(self._size), np.uint8)
        try:
            for token in tokens:
                self._guide.advance(token, return_tokens=False)
            self._guide.write_mask_into(mask.ctypes.data, len(mask) // 4, 4)
        except ValueError as error:
            raise DeadEnd(str(error)) from None
        return mask

    def take_back(self, count: int) -> bool:
        return False  # Reading the tokens again is only a look-up for each.


class Outlines(Backend):
    """Compiles terms that are not recursive into regexes for outlines-core."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ids: dict[bytes, list[int]] = {}
        for token, piece in enumerate(vocabulary.pieces):
            if piece:
                ids.setdefault(piece, []).append(token)
        self._lead = next((piece, tokens[0]) for piece, tokens in ids.items() if piece.isalnum())
        self._size, self._tokens = vocabulary.size, outlines_core.Vocabulary(vocabulary.eos, ids)

    def compile(self, term: Term, language: Language) -> Start:
        outline = notation.Outline(term, language)

        @functools.cache
        def atom(term: Term) -> str:
            if isinstance(term, Chars):
                return notation.character_set(term.ranges)
            if isinstance(term, Text):
                return f"(?:{notation.literal(term.data)})"
            parts = list(map(atom, outline.parts(term)))
            if sum(map(len, parts)) > _MAX_CHARACTERS:
                raise Refusal("It is too large for the outlines backend. Use backend 'auto'.")
            body = notation.joined(term, parts, "", gap="")
            return body if parts == [body] else f"(?:{body})"

        # Without the anchor, an alternative would hide the longer ones that start with it. But
        # outlines takes no anchor at the very start, so a token that is never output leads.
        pattern = notation.literal(self._lead[0]) + atom(term) + r"\z"
        try:
            index = outlines_core.Index(pattern, self._tokens)
        except ValueError as error:
            raise Refusal(f"outlines says: {error!s:.500}") from None
        return lambda: _Matcher(index, self._lead[1], self._size)


BACKEND = Outlines
