"""Reads a regular expression as Python does, with Python's own parser."""

import contextlib
import enum
import functools
import re
import warnings
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from jaxllm.structured.grammar import charsets
from jaxllm.structured.grammar.charsets import Ranges
from jaxllm.structured.grammar.terms import (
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
from jaxllm.structured.readers import dialects
from jaxllm.structured.refusal import Refusal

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
_JAVASCRIPT_CLASSES = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": charsets.of(
        [
            *"\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff",
            *map(chr, range(0x2000, 0x200B)),
        ]
    ),
}


class Reading(enum.IntEnum):
    """Selects what counts as a match where Python and JavaScript disagree.

    Negating a value swaps `BOTH` and `EITHER`, as a negative look-ahead needs.
    """

    BOTH = 1
    PYTHON = 0
    EITHER = -1


@functools.lru_cache(maxsize=64)
def full_match(pattern: str) -> Term:
    """Returns the term for the strings that `re.fullmatch` accepts."""
    parsed = _parse(pattern)
    return _Reader(pattern, parsed.state.flags).sequence(parsed, BLANK, True)


def search(pattern: str, reading: Reading = Reading.PYTHON) -> Term:
    """Returns the term for the strings that `re.search` accepts."""
    parsed = _parse(pattern)
    reader = _Reader(pattern, parsed.state.flags, reading)
    first, later = (reader.sequence(parsed, ANYTHING, start) for start in (True, False))
    return seq(ANYTHING, first) if first is later else alt(first, seq(ANY_CHAR, ANYTHING, later))


def _parse(pattern: str) -> Any:
    if len(pattern) > MAX_CHARACTERS:
        raise Refusal(f"A regex has over {MAX_CHARACTERS} characters. Shorten it.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            if "[^]" in pattern:
                with contextlib.suppress(re.error):
                    return _parser.parse(dialects.as_python(pattern))
            return _parser.parse(dialects.as_python(pattern, any_character=True))
    except (re.error, OverflowError) as error:
        raise Refusal(f"The regex {pattern!r:.200} is not valid in Python: {error}.") from None


class _Reader:
    """Translates a parsed regex into a term.

    It builds from right to left, because an anchor or a look-ahead restricts all that follows it.
    In each method, `rest` is the term that follows. `start` says whether a node is at the start of
    the string, and is None if it may or may not be.
    """

    def __init__(self, pattern: str, flags: int, reading: Reading = Reading.PYTHON) -> None:
        self._pattern, self._flags, self._reading = pattern, flags, reading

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
                if self._reading and kind.name in ("IN", "ANY"):
                    theirs = _characters(kind, value, self._flags, javascript=True)
                    both = self._reading is Reading.BOTH
                    ranges = (
                        charsets.common(ranges, theirs) if both else charsets.union(ranges + theirs)
                    )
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
            return _Reader(self._pattern, flags, self._reading).sequence(nodes, rest, start)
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
        reading = self._reading if kind == "ASSERT" else Reading(-self._reading)
        ahead = _Reader(self._pattern, self._flags, reading).sequence(nodes, ANYTHING, start)
        return meet((rest, ahead)) if kind == "ASSERT" else meet((rest,), (ahead,))

    def _anchor(self, name: str, rest: Term, start: bool | None) -> Term:
        by_line = self._flags & re.MULTILINE and not name.endswith("STRING")
        if name.startswith("AT_END"):
            ending = optional(text("\n"), ANYTHING if by_line else BLANK)
            if name == "AT_END_STRING" or (self._reading is Reading.BOTH and not by_line):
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
    """Returns whether a node is, or contains, an anchor or a look-around."""
    if kind.name == "BRANCH":
        return any(_looks_around(*node) for nodes in value[1] for node in nodes)
    if kind.name in ("SUBPATTERN", *_REPEATS):
        return any(_looks_around(*node) for node in value[-1])
    return kind.name in ("AT", "ASSERT", "ASSERT_NOT")


def _characters(kind: Any, value: Any, flags: int, *, javascript: bool = False) -> Ranges:
    """Returns the characters that a node of width one matches."""
    ranges = _ignoring_no_case(kind.name, value, flags, javascript)
    flags = flags & ~re.UNICODE | re.ASCII if javascript else flags
    if not flags & re.IGNORECASE:
        return ranges
    cased, as_ranges = _cased()
    node = _compiler.compile(_parser.SubPattern(_parser.State(), [(kind, value)]), flags)
    return charsets.union(charsets.without(ranges, as_ranges) + charsets.of(node.findall(cased)))


def _ignoring_no_case(kind: str, value: Any, flags: int, javascript: bool) -> Ranges:
    """Returns the characters that a node of width one matches when case matters."""
    match kind:
        case "LITERAL":
            return ((value, value),)
        case "NOT_LITERAL":
            return charsets.complement(((value, value),))
        case "RANGE":
            return (value,)
        case "ANY":
            line_ends = "\n\r\u2028\u2029" if javascript else "\n"
            return charsets.complement(charsets.of("" if flags & re.DOTALL else line_ends))
        case "CATEGORY":
            name = value.name.rpartition("_")[2]
            ranges = _JAVASCRIPT_CLASSES[name] if javascript else _category(name, flags & re.ASCII)
            return charsets.complement(ranges) if "NOT" in value.name else ranges
    negated = value[0][0].name == "NEGATE"
    parts = (_ignoring_no_case(k.name, v, flags, javascript) for k, v in value[negated:])
    ranges = charsets.union(span for part in parts for span in part)
    return charsets.complement(ranges) if negated else ranges


@functools.cache
def _category(name: str, flags: int) -> Ranges:
    runs = re.finditer(_CATEGORIES[name], dialects.every_character(), flags)
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.cache
def _cased() -> tuple[str, Ranges]:
    """Returns the characters that ignoring case can affect, as a string and as ranges."""
    first_planes = dialects.every_character()[:0x20000]
    cased = "".join(c for c in first_planes if c.lower() != c or c.upper() != c)
    return cased, charsets.of(cased)
