"""Builds the terms for a schema's strings, and for their quoted form in JSON."""

import functools
import json

from jaxllm.structured.grammar import charsets, terms
from jaxllm.structured.grammar.terms import (
    Alt,
    Chars,
    Meet,
    Repeat,
    Seq,
    Term,
    Text,
    alt,
    seq,
    text,
)
from jaxllm.structured.readers import regex
from jaxllm.structured.readers.json.formats import FORMATS
from jaxllm.structured.readers.json.logic import Case
from jaxllm.structured.readers.json.schema import refusal
from jaxllm.structured.readers.regex import Reading
from jaxllm.structured.refusal import Refusal

_ESCAPED = {chr(point): json.dumps(chr(point))[1:-1] for point in (*range(32), *b'"\\')}
_ESCAPED_RANGES = charsets.of(_ESCAPED)


def pattern(keyword: str, path: str, source: str, reading: Reading) -> Term:
    """Returns the term for a schema's pattern. A refusal names the keyword and its path.

    Validators read patterns as Python or as JavaScript does, and a string must suit both.
    """
    try:
        return regex.search(source, reading)
    except Refusal as error:
        raise refusal(keyword, path, f"cannot be enforced. {error}") from None


def contents(case: Case, *, formats: bool = True) -> Term:
    """Returns the term for the case's strings before escaping, ignoring any `enum`."""
    keep, drop = [], []
    for node in case.nodes:
        if "pattern" in node.keywords:
            keep.append(pattern("pattern", node.path, node.get("pattern"), Reading.BOTH))
        if "notPattern" in node.keywords:
            drop.append(pattern("pattern", node.path, node.get("notPattern"), Reading.EITHER))
        if node.get("format") == "regex":
            raise refusal("format", node.path, "is 'regex', which cannot be enforced. Remove it.")
        if formats and node.get("format") in FORMATS:
            keep.append(regex.full_match(FORMATS[node.get("format")]))
        drop.append(alt(*map(text, node.get("notEnum", ()))))
    (low, high), each = case.bounds("Length"), terms.ANY_CHAR
    if len(keep) == 1 and isinstance(only := keep[0], Repeat) and isinstance(only.inner, Chars):
        # The commonest pattern needs no intersection, which is slow to search.
        highs = [count for count in (high, only.high) if count is not None]
        keep, each, low, high = [], only.inner, max(low, only.low), min(highs, default=None)
    return terms.meet((*keep, terms.repeat(each, low, high)), tuple(drop))


def quoted(unescaped: Term) -> Term:
    """Returns the term for these strings as JSON writes them, escaped and in quotes.

    Each character gets one spelling, so lengths and exclusions carry over.
    """
    done: dict[Term, Term] = {}

    def escaped(term: Term) -> Term:
        if term not in done:
            match term:
                case Text():
                    done[term] = text(json.dumps(term.data.decode(), ensure_ascii=False)[1:-1])
                case Chars():
                    done[term] = _escaped_character(term.ranges)
                case Seq():
                    done[term] = seq(*map(escaped, terms.links(term)))
                case Alt():
                    done[term] = alt(*map(escaped, term.options))
                case Repeat():
                    done[term] = terms.repeat(escaped(term.inner), term.low, term.high)
                case Meet():
                    keep, drop = (tuple(map(escaped, side)) for side in (term.keep, term.drop))
                    done[term] = terms.meet(keep, drop)
        return done[term]

    return terms.lexeme(seq(text('"'), escaped(unescaped), text('"')))


@functools.lru_cache(maxsize=256)
def _escaped_character(ranges: charsets.Ranges) -> Term:
    endings: dict[str, str] = {}
    for character, spelling in _ESCAPED.items():
        if charsets.holds(ranges, ord(character)):
            endings[spelling[:-1]] = endings.get(spelling[:-1], "") + spelling[-1]
    escapes = (seq(text(start), terms.chars(charsets.of(ends))) for start, ends in endings.items())
    return alt(terms.chars(charsets.without(ranges, _ESCAPED_RANGES)), *escapes)
