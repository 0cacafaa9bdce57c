"""Writes terms as text, in the syntax that the backends' grammars have in common."""

import collections
import math
from collections.abc import Iterator

from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.charsets import Ranges
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Alt, Meet, Repeat, Seq, Term

# xgrammar and outlines pass over the vocabulary for each count of a repeat, so they are given
# no count above this. The `Guide` enforces larger counts.
SMALL_COUNT = 4


class Outline:
    """Lists the parts of terms, without those that match nothing and would be dead ends."""

    def __init__(self, start: Term, language: Language) -> None:
        self._language = language
        self._uses = collections.Counter(c for term in terms.walk(start) for c in term.children)

    def is_live(self, term: Term) -> bool:
        return self._language.length(term) < math.inf

    def parts(self, term: Term) -> list[Term]:
        """Returns the parts of a term to write for a backend.

        A sequence is split only up to a tail that other terms share. A meet gives its first kept
        part, which stands in for the whole.
        """
        if isinstance(term, Seq):
            return list(self._links(term))
        if isinstance(term, Meet):
            return [term.keep[0]]
        return [child for child in term.children if self.is_live(child)]

    def _links(self, term: Seq) -> Iterator[Term]:
        yield term.head
        while isinstance(term.tail, Seq) and self._uses[term.tail] == 1:
            term = term.tail
            yield term.head
        yield term.tail


def joined(
    term: Term, parts: list[str], blank: str, gap: str = " ", largest: int = SMALL_COUNT
) -> str:
    """Writes a term that has children, given the text of each of its `Outline.parts` as an atom."""
    if not parts:
        return blank
    if isinstance(term, Repeat):
        high = "" if term.high is None or term.high > largest else term.high
        count = f"{{{min(term.low, largest)},{high}}}"
        return parts[0] + {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(count, count)
    return (f"{gap}|{gap}" if isinstance(term, Alt) else gap).join(parts)


def escaped(point: int) -> str:
    if point < 128 and chr(point).isalnum():
        return chr(point)
    return f"\\u{point:04x}" if point < 0x10000 else f"\\U{point:08x}"


def literal(data: bytes) -> str:
    return "".join(escaped(ord(character)) for character in data.decode())


def character_set(ranges: Ranges) -> str:
    spans = (escaped(low) + (f"-{escaped(high)}" if high > low else "") for low, high in ranges)
    return f"[{''.join(spans)}]"
