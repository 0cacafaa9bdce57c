"""Defines the interface of a structured-output backend."""

import abc
from collections.abc import Callable
from typing import Protocol

from jaxllm.structured.language import Language
from jaxllm.structured.masks import Mask
from jaxllm.structured.terms import Term


class DeadEnd(Exception):
    """Signals that no token can continue an output."""


class Matcher(Protocol):
    """Tracks one sequence's position in a backend's grammar."""

    def allowed(self, tokens: list[int]) -> Mask:
        """Reads more tokens, and returns the next mask. Its EOS bit is set if the text may end."""


Start = Callable[[], Matcher]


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
