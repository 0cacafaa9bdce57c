"""Defines the grammar that every constraint is translated into. A term is a set of byte strings.

Build terms with the functions here. They simplify, and return the same object for the same parts,
so terms are compared and hashed by identity.
"""

import dataclasses
import functools
import graphlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxllm.structured.grammar import charsets
from jaxllm.structured.grammar.charsets import Ranges


class Term:
    """Stands for a set of byte strings, as one node of a grammar."""

    @property
    def children(self) -> tuple["Term", ...]:
        return ()


@dataclasses.dataclass(eq=False, repr=False)
class Text(Term):
    """Matches exactly these bytes."""

    data: bytes


@dataclasses.dataclass(eq=False, repr=False)
class Chars(Term):
    """Matches one character in `ranges`.

    If `pending` is not 0, it matches a character's last `pending` UTF-8 bytes, whose six bits each
    together spell a value in `ranges`.
    """

    ranges: Ranges
    pending: int


@dataclasses.dataclass(eq=False, repr=False)
class Seq(Term):
    """Matches `head`, then `tail`."""

    head: Term  # Never a Seq.
    tail: Term

    @property
    def children(self) -> tuple[Term, ...]:
        return self.head, self.tail


@dataclasses.dataclass(eq=False, repr=False)
class Alt(Term):
    """Matches any one of `options`."""

    options: tuple[Term, ...]

    @property
    def children(self) -> tuple[Term, ...]:
        return self.options


@dataclasses.dataclass(eq=False, repr=False)
class Meet(Term):
    """Matches what all of `keep` match and none of `drop` do. No part may hold a rule."""

    keep: tuple[Term, ...]  # The first stands in for the whole where a backend cannot intersect.
    drop: tuple[Term, ...]

    @property
    def children(self) -> tuple[Term, ...]:
        return self.keep + self.drop


@dataclasses.dataclass(eq=False, repr=False)
class Wrapper(Term):
    """Serves as the base class of terms that have one child."""

    inner: Term

    @property
    def children(self) -> tuple[Term, ...]:
        return (self.inner,)


@dataclasses.dataclass(eq=False, repr=False)
class Repeat(Wrapper):
    """Matches `inner` from `low` to `high` times. A `high` of None sets no limit."""

    low: int
    high: int | None


@dataclasses.dataclass(eq=False, repr=False)
class Lexeme(Wrapper):
    """Tells a backend that `inner` holds no rule, and that its longest match is the right one."""


@dataclasses.dataclass(eq=False, repr=False)
class Checked(Wrapper):
    """Matches the strings of `inner` that a function accepts. Backends see only `inner`."""

    read: bytes  # The bytes matched so far.
    finish: Callable[[bytes], bytes | None]  # The shortest accepted ending of a prefix, if any.


@dataclasses.dataclass(eq=False, repr=False)
class Unordered(Wrapper):
    """Matches an object's members in any order, each at most once, with `comma` between them.

    Backends see only `inner`, in which a member may repeat or be missing. Written out, the term
    would need a rule for each subset of the members.
    """

    members: tuple[Term, ...]  # Those that have not been written yet.
    needed: tuple[Term, ...]  # Those of them that are required.
    extra: Term  # A member that may come any number of times.
    comma: Term
    begun: bool  # If not, at least one member must come.

    @functools.cached_property
    def unfolded(self) -> Term:
        """Returns the same strings as a choice of the next member."""
        nexts = (seq(member, self._without(member)) for member in (*self.members, self.extra))
        ending = BLANK if self.begun and not self.needed else NOTHING
        return alt(ending, seq(self.comma if self.begun else BLANK, alt(*nexts)))

    def least(self, length: Callable[[Term], float]) -> Term:
        """Returns a term that has the shortest of these strings."""
        members = self.needed or (
            [] if self.begun else [min(*self.members, self.extra, key=length)]
        )
        parts = [part for member in members for part in (self.comma, member)]
        return seq(*parts[not self.begun :])

    def _without(self, member: Term) -> Term:
        members, needed = (
            tuple(each for each in old if each is not member) for old in (self.members, self.needed)
        )
        key = id(self.inner), len(members), *map(id, members + needed)
        return _one(Unordered, key, self.inner, members, needed, self.extra, self.comma, True)


@dataclasses.dataclass(eq=False, repr=False)
class Rule(Wrapper):
    """Matches `inner`, which is assigned after construction so that it can refer to the rule."""

    length: float = float("inf")  # The shortest string's length, set by `Language.settle`.


T = TypeVar("T", bound=Term)
_COMPARED_LINKS = 8
# Keys hold ids, not terms, or a recursive grammar would keep itself alive through this table.
_made: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


def _one(kind: type[T], key: tuple[Any, ...], *fields: Any) -> T:
    """Returns the one term of this kind and key, and creates it if it does not exist."""
    term: T | None = _made.get(key := (kind, *key))
    if term is None:
        term = _made[key] = kind(*fields)
    return term


def text(data: str | bytes) -> Term:
    data = data.encode() if isinstance(data, str) else data
    return _one(Text, (data,), data)


NOTHING: Term = Alt(())
BLANK = text("")


def chars(ranges: Ranges) -> Term:
    return part_of_char(charsets.common(ranges, charsets.UNICODE), 0)


def part_of_char(ranges: Ranges, pending: int) -> Term:
    return _one(Chars, (ranges, pending), ranges, pending) if ranges else NOTHING


def seq(*parts: Term) -> Term:
    if NOTHING in parts:
        return NOTHING
    tail = BLANK
    for part in reversed(parts):
        if tail is BLANK:
            tail = part
        elif part is not BLANK:
            for head in reversed(list(links(part))):
                tail = _one(Seq, (id(head), id(tail)), head, tail)
    return tail


def links(term: Term) -> Iterator[Term]:
    """Yields the parts of a sequence in order, or the term itself if it is not a sequence."""
    while isinstance(term, Seq):
        yield term.head
        term = term.tail
    yield term


def alt(*options: Term) -> Term:
    flat = tuple({t: 0 for o in options for t in (o.options if isinstance(o, Alt) else (o,))})
    if len(flat) < 2:
        return flat[0] if flat else NOTHING
    return _one(Alt, tuple(map(id, flat)), flat)


def merged(options: list[Term]) -> Term:
    """Returns the union of the options, joining those that differ only in early repeat counts.

    Nested counts would otherwise leave one option for each way to divide the text read so far.
    """
    if not isinstance(union := alt(*options), Alt):
        return union
    groups: dict[tuple[Any, ...], list[list[Term]]] = {}
    for option in union.options:
        parts: list[Term] = []
        while isinstance(option, Seq) and len(parts) < _COMPARED_LINKS:
            parts.append(option.head)
            option = option.tail
        parts.append(option)
        shape = tuple((part.inner,) if isinstance(part, Repeat) else part for part in parts)
        others = groups.setdefault(shape, [])
        for other in list(others):
            if joined := _joined(other, parts):
                parts = joined
                others.remove(other)
        others.append(parts)
    kept = [parts for group in groups.values() for parts in group]
    return union if len(kept) == len(union.options) else alt(*(seq(*parts) for parts in kept))


def _joined(first: list[Term], second: list[Term]) -> list[Term] | None:
    """Returns a sequence that is the union of two of the same shape, if there is one."""
    pairs = [
        (index, _counts(a), _counts(b))
        for index, (a, b) in enumerate(zip(first, second, strict=True))
        if a is not b
    ]
    if all(a[0] <= b[0] and b[1] <= a[1] for _, a, b in pairs):
        return first
    if all(b[0] <= a[0] and a[1] <= b[1] for _, a, b in pairs):
        return second
    [(index, a, b), *more] = pairs
    if more or max(a[0], b[0]) > min(a[1], b[1]) + 1:
        return None
    low, high = int(min(a[0], b[0])), max(a[1], b[1])
    wider = repeat(first[index].children[0], low, None if high == math.inf else int(high))
    return [*first[:index], wider, *first[index + 1 :]]


def _counts(term: Term) -> tuple[float, float]:
    assert isinstance(term, Repeat)
    return term.low, math.inf if term.high is None else term.high


def repeat(inner: Term, low: int = 0, high: int | None = None) -> Term:
    if high is not None and high < low:
        return NOTHING
    if high == 0 or inner is BLANK or inner is NOTHING:
        return inner if low else BLANK
    return inner if low == high == 1 else _one(Repeat, (id(inner), low, high), inner, low, high)


def optional(*parts: Term) -> Term:
    return repeat(seq(*parts), 0, 1)


ANY_CHAR = chars(charsets.UNICODE)
ANYTHING = repeat(ANY_CHAR)


def meet(keep: tuple[Term, ...], drop: tuple[Term, ...] = ()) -> Term:
    """Returns the term for what all of `keep` match and none of `drop` do."""
    # Meets within meets would each need a search of their own.
    drop += tuple(part for term in keep if isinstance(term, Meet) for part in term.drop)
    keep = tuple(p for term in keep for p in (term.keep if isinstance(term, Meet) else (term,)))
    keep = tuple({term: 0 for term in keep if term is not ANYTHING}) or (ANYTHING,)
    drop = tuple({term: 0 for term in drop if term is not NOTHING})
    if NOTHING in keep or ANYTHING in drop or any(term in drop for term in keep):
        return NOTHING
    if len(keep) == 1 and not drop:
        return keep[0]
    return _one(Meet, (len(keep), *map(id, keep + drop)), keep, drop)


def lexeme(inner: Term) -> Term:
    return inner if inner is NOTHING or inner is BLANK else _one(Lexeme, (id(inner),), inner)


def without(term: Term, marker: Term) -> Term:
    """Returns the term for the strings of `term` that hold no marker."""
    return meet((term,), (seq(ANYTHING, marker, ANYTHING),))


def up_to(marker: Term, any_marker: Term) -> Term:
    """Returns the term for text that ends with `marker`, and has no marker before that."""
    too_far = seq(ANYTHING, any_marker, ANY_CHAR, ANYTHING)
    return lexeme(meet((seq(ANYTHING, marker),), (too_far,)))


def checked(inner: Term, finish: Callable[[bytes], bytes | None], read: bytes = b"") -> Term:
    if inner is NOTHING:
        return NOTHING
    return _one(Checked, (id(inner), read, id(finish)), inner, read, finish)


def unordered(members: list[tuple[Term, bool]], extra: Term, comma: Term) -> Term:
    """Returns the term for one or more of the (member, required) pairs and extras, in any order."""
    live = tuple(member for member, _ in members if member is not NOTHING)
    needed = tuple(member for member, required in members if required)
    if NOTHING in needed:
        return NOTHING
    one = Rule(alt(*live, extra))
    loose = seq(one, repeat(seq(comma, one)))
    return Unordered(loose, live, needed, extra, comma, False) if live else loose


def unfolded_size(start: Term) -> int:
    """Counts a term's parts as if none were shared. It must not be recursive."""
    sizes: dict[Term, int] = {}
    graph = {term: term.children for term in walk(start)}
    for term in graphlib.TopologicalSorter(graph).static_order():
        sizes[term] = 1 + sum(map(sizes.__getitem__, term.children))
    return sizes[start]


def walk(*roots: Term) -> list[Term]:
    """Returns every term that the roots reach, once each, in breadth-first order."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for term in found:
        for child in term.children:
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found
