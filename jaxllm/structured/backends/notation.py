"""Writes a term as text, in what the backends' notations share."""

import collections
import math
from collections.abc import Iterator

from jaxllm.structured import terms
from jaxllm.structured.charsets import Ranges
from jaxllm.structured.language import Language
from jaxllm.structured.terms import Alt, Meet, Repeat, Seq, Term

# xgrammar and outlines pass over the vocabulary for each count of a repeat, so they are told of
# no larger ones. The guide enforces those.
SMALL_COUNT = 4


class Outline:
    """A term's parts, less those that match nothing: a backend would lead into them."""

    def __init__(self, start: Term, language: Language) -> None:
        self._language = language
        self._uses = collections.Counter(c for term in terms.walk(start) for c in term.children)

    def is_live(self, term: Term) -> bool:
        return self._language.length(term) < math.inf

    def parts(self, term: Term) -> list[Term]:
        """Of a sequence, up to a tail that others share. Of a meet, the part that stands for it."""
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
    """A term that has children, from the texts of its `Outline.parts`, which are atoms."""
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
