"""Defines the interface of a structured-output backend."""

import abc
from collections.abc import Callable
from typing import Protocol

from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.spelling import FixedText
from jaxllm.structured.grammar.terms import Term
from jaxllm.structured.masks import Mask


class DeadEnd(Exception):
    """Signals that no token can continue an output."""


class Matcher(Protocol):
    """Tracks one sequence's position in a backend's grammar."""

    def allowed(self, tokens: list[int]) -> Mask:
        """Reads more tokens, and returns the next mask. Its EOS bit is set if the text may end."""

    def take_back(self, count: int) -> bool:
        """Forgets the last `count` tokens, or returns False if it cannot."""

    def fixed_text(self) -> bytes:
        """Returns the bytes that must come next, if the backend can tell."""
        return b""


Start = Callable[[], Matcher]


class Reader:
    """Keeps a matcher level with a sequence's tokens, which may also have been taken back.

    The matcher lags behind, because it is needed only when a mask is not cached.
    """

    def __init__(self, start: Start) -> None:
        self._start = start
        self._last: tuple[Matcher, list[int]] | None = None  # With the tokens that it has read.

    def allowed(self, tokens: list[int]) -> Mask:
        """Returns the mask that follows these tokens. It keeps the list."""
        last, self._last = self._last, None  # An interrupted matcher is discarded.
        matcher, read = last or (self._start(), [])
        same = len(read)
        while tokens[:same] != read[:same]:
            same -= 1
        if same < len(read) and not matcher.take_back(len(read) - same):
            matcher, same = self._start(), 0
        mask = matcher.allowed(tokens[same:])
        self._last = matcher, tokens
        return mask

    def fixed_texts(self) -> tuple[FixedText, ...]:
        """Returns the text that must follow the tokens of the last `allowed`, if there is one."""
        text = self._last[0].fixed_text() if self._last else b""
        return (FixedText(text, bytes(range(256))),) if text else ()


class Backend(abc.ABC):
    """Compiles grammars with one library, for one vocabulary."""

    @abc.abstractmethod
    def compile(self, term: Term, language: Language) -> Start:
        """Returns a function that starts a matcher for the term.

        A matcher may allow more than the term does, but never less.
        """

    def compile_lark(self, grammar: str) -> Start:
        """Compiles a Lark grammar. Only backends that `choose` gives for Lark implement it."""
        raise NotImplementedError
