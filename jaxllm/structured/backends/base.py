"""The interface of a backend."""

import abc
from collections.abc import Callable
from typing import Protocol

from jaxllm.structured.language import Language
from jaxllm.structured.masks import Mask
from jaxllm.structured.terms import Term


class DeadEnd(Exception):
    """A matcher cannot go on."""


class Matcher(Protocol):
    def allowed(self, tokens: list[int]) -> Mask:
        """Reads more tokens. The mask of what may follow has the EOS bit if the text may end."""


Start = Callable[[], Matcher]


class Backend(abc.ABC):
    @abc.abstractmethod
    def compile(self, term: Term, language: Language) -> Start:
        """Its matchers may allow more than the term does, and never less."""

    def compile_lark(self, grammar: str) -> Start:
        """Only for a backend that `choose` gives for Lark."""
        raise NotImplementedError
