"""Reads a regular expression as Python does, with Python's own parser."""

import functools
import re
import warnings
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from jaxllm.structured import charsets
from jaxllm.structured.charsets import Ranges
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.terms import (
    ANY_CHAR,
    ANYTHING,
    BLANK,
    NOTHING,
    Term,
    alt,
    chars,
    meet,
    optional,
    repeat,
    seq,
    text,
)

MAX_CHARACTERS = 20_000

_SINGLE = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")  # Greed does not change what can match.
_CATEGORIES = {"DIGIT": r"\d+", "SPACE": r"\s+", "WORD": r"\w+"}
_REFUSED = {
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


@functools.lru_cache(maxsize=64)
def full_match(pattern: str) -> Term:
    """The strings that `re.fullmatch` accepts."""
    parsed = _parse(pattern)
    return _Reader(pattern, parsed.state.flags).sequence(parsed, BLANK, True)


def search(pattern: str, *, portable: bool = False) -> Term:
    r"""Those that `re.search` accepts.

    A `portable` one suits JavaScript too: no newline follows `$`, and \d and \w are ASCII.
    """
    parsed = _parse(pattern)
    reader = _Reader(pattern, parsed.state.flags, portable)
    first, later = (reader.sequence(parsed, ANYTHING, start) for start in (True, False))
    return seq(ANYTHING, first) if first is later else alt(first, seq(ANY_CHAR, ANYTHING, later))


def _parse(pattern: str) -> Any:
    if len(pattern) > MAX_CHARACTERS:
        raise Refusal(f"A regex has over {MAX_CHARACTERS} characters. Shorten it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return _parser.parse(pattern)
    except (re.error, OverflowError) as error:
        raise Refusal(f"The regex {pattern!r:.200} is not valid in Python: {error}.") from None


class _Reader:
    """Builds from right to left, as an anchor or a look-ahead restricts all that follows it.

    `start` says whether a node is at the start of the string; None if it may or may not be.
    """

    def __init__(self, pattern: str, flags: int, portable: bool = False) -> None:
        self._pattern, self._flags, self._portable = pattern, flags, portable

    def sequence(self, nodes: Any, rest: Term, start: bool | None) -> Term:
        placed = []
        for node in nodes:
            placed.append((node, start))
            if start is not False:
                least, most = _parser.SubPattern(nodes.state, [node]).getwidth()
                start = False if least else None if most else start
        for (kind, value), at_start in reversed(placed):
            if kind.name in _SINGLE:
                ranges = _characters(kind, value, self._flags)
                if self._portable and kind.name == "IN":
                    in_ascii = _characters(kind, value, self._flags & ~re.UNICODE | re.ASCII)
                    ranges = charsets.common(ranges, in_ascii)
                rest = seq(chars(ranges), rest)
            elif kind.name in _REFUSED:
                raise self._refusal(_REFUSED[kind.name])
            elif _looks_around(kind, value):
                rest = self._node(kind.name, value, rest, at_start)
            else:
                rest = seq(self._node(kind.name, value, BLANK, None), rest)
        return rest

    def _node(self, kind: str, value: Any, rest: Term, start: bool | None) -> Term:
        if kind == "SUBPATTERN":
            _, added, removed, nodes = value
            flags = _compiler._combine_flags(self._flags, added, removed)
            return _Reader(self._pattern, flags, self._portable).sequence(nodes, rest, start)
        if kind == "BRANCH":
            return alt(*(self.sequence(nodes, rest, start) for nodes in value[1]))
        if kind in _REPEATS:
            low, high, nodes = value
            if not any(_looks_around(*node) for node in nodes):
                most = None if high == _parser.MAXREPEAT else high
                return seq(repeat(self.sequence(nodes, BLANK, None), low, most), rest)
            if high != 1:
                raise self._refusal("an anchor or a look-ahead inside a repeat")
            return alt(self.sequence(nodes, rest, start), NOTHING if low else rest)
        if kind == "AT":
            return self._anchor(value.name, rest, start)
        if kind == "FAILURE":
            return NOTHING
        direction, nodes = value
        if direction < 0:
            raise self._refusal("a look-behind")
        ahead = _Reader(self._pattern, self._flags).sequence(nodes, ANYTHING, start)
        return meet((rest, ahead)) if kind == "ASSERT" else meet((rest,), (ahead,))

    def _anchor(self, name: str, rest: Term, start: bool | None) -> Term:
        by_line = self._flags & re.MULTILINE and not name.endswith("STRING")
        if name.startswith("AT_END"):
            ending = optional(text("\n"), ANYTHING if by_line else BLANK)
            if name == "AT_END_STRING" or (self._portable and not by_line):
                ending = BLANK
            return BLANK if rest is BLANK else meet((rest, ending))
        if not name.startswith("AT_BEGINNING"):
            raise self._refusal("a word boundary")
        if start is None or (by_line and not start):
            raise self._refusal("a ^ that text may precede")
        return rest if start else NOTHING

    def _refusal(self, what: str) -> Refusal:
        return Refusal(f"The regex {self._pattern!r:.200} has {what}. Write it without.")


def _looks_around(kind: Any, value: Any) -> bool:
    if kind.name == "BRANCH":
        return any(_looks_around(*node) for nodes in value[1] for node in nodes)
    if kind.name in ("SUBPATTERN", *_REPEATS):
        return any(_looks_around(*node) for node in value[-1])
    return kind.name in ("AT", "ASSERT", "ASSERT_NOT")


def _characters(kind: Any, value: Any, flags: int) -> Ranges:
    """Those that a node of width one matches."""
    ranges = _ignoring_no_case(kind.name, value, flags)
    if not flags & re.IGNORECASE:
        return ranges
    cased, as_ranges = _cased()
    node = _compiler.compile(_parser.SubPattern(_parser.State(), [(kind, value)]), flags)
    return charsets.union(charsets.without(ranges, as_ranges) + charsets.of(node.findall(cased)))


def _ignoring_no_case(kind: str, value: Any, flags: int) -> Ranges:
    match kind:
        case "LITERAL":
            return ((value, value),)
        case "NOT_LITERAL":
            return charsets.complement(((value, value),))
        case "RANGE":
            return (value,)
        case "ANY":
            return charsets.complement(charsets.of("" if flags & re.DOTALL else "\n"))
        case "CATEGORY":
            ranges = _category(value.name.rpartition("_")[2], flags & re.ASCII)
            return charsets.complement(ranges) if "NOT" in value.name else ranges
    negated = value[0][0].name == "NEGATE"
    parts = (_ignoring_no_case(k.name, v, flags) for k, v in value[negated:])
    ranges = charsets.union(span for part in parts for span in part)
    return charsets.complement(ranges) if negated else ranges


def _every_character() -> str:
    return np.arange(charsets.LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def _category(name: str, flags: int) -> Ranges:
    runs = re.finditer(_CATEGORIES[name], _every_character(), flags)
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.cache
def _cased() -> tuple[str, Ranges]:
    """The characters that ignoring case can affect."""
    cased = "".join(c for c in _every_character()[:0x20000] if c.lower() != c or c.upper() != c)
    return cased, charsets.of(cased)
