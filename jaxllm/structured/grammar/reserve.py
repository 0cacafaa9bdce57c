"""Reserves tokens for the values that an output has yet to choose.

A shortest ending always takes the shortest label (an enum value) and a one-digit number. So free
text, meaning a string or a list that could already end, is cut while there is still room for the
longest label, a whole number and a short string in each later place.
"""

import functools
import math
import operator
from typing import NamedTuple

from jaxllm._utils.memo import Memo
from jaxllm.structured.grammar import charsets, recursion, terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import (
    BLANK,
    NOTHING,
    Alt,
    Chars,
    Lexeme,
    Meet,
    Repeat,
    Rule,
    Seq,
    Term,
    Text,
    Unordered,
    Wrapper,
)
from jaxllm.structured.vocabulary import Speller

NUMBER_TOKENS, STRING_TOKENS = 12, 16  # The tokens reserved for a later number and a later string.
_LOOSE_TOKENS = 4  # Slack, as a model may not spell a label and its key in the fewest tokens.
_OPTIONAL_VALUES = 12  # Optional members with up to this many choices are always worth reserving.
_DIGITS, _SPACES = frozenset("0123456789"), frozenset(" \t\n\r\v\f\x1c\x1d\x1e\x1f")
_NUMERAL = _DIGITS | frozenset("+-.eE")


class Room(NamedTuple):
    """Counts the tokens that a term needs if the model is to choose freely within it."""

    fixed: int = 0  # Tokens for keys, punctuation and the longest labels.
    digits: int = 0  # Tokens for numbers, beyond their shortest form.
    text: int = 0  # Tokens for free text.
    choices: int = 0  # Counts the places where the model chooses a value.
    recursive: int = 0  # Counts the values that may nest without end.
    lists: int = 0  # Counts lists that may grow. Only one not yet begun gets room for more items.

    @property
    def tokens(self) -> int:
        return self.fixed + self.digits + self.text

    def plus(self, other: "Room", times: int = 1) -> "Room":
        return Room(*(own + times * its for own, its in zip(self, other, strict=True)))


class Shares(NamedTuple):
    """Holds the fractions of their room that later numbers and strings get.

    A budget that is too small for all of them is shared out in proportion.
    """

    choices: int  # The `choices` of the room that was shared out.
    digits: float
    text: float

    @classmethod
    def of(cls, later: Room, budget: int) -> "Shares":
        """Divides a budget among later values. The current free text counts as one more string."""
        spare = max(budget - later.fixed, 0)
        # A number that is cut is wrong, and a string only incomplete, so numbers get more.
        digits = min(later.digits, 2 * spare / 3)
        text = min((spare - digits) / (later.text + STRING_TOKENS), 1)
        return cls(later.choices, digits / max(later.digits, 1), text)

    def tokens(self, room: Room) -> int:
        """Returns how many tokens these shares reserve for `room`."""
        return room.fixed + math.ceil(self.digits * room.digits) + int(self.text * room.text)


class _Narrow(NamedTuple):
    """Describes a term whose only ASCII characters are those of numerals and white space."""

    characters: frozenset[str]
    longest: float


class Reserve:
    """Computes the room that the states of one constraint need."""

    def __init__(self, start: Term, language: Language, speller: Speller) -> None:
        self._start, self._language, self._speller = start, language, speller
        self._rooms: Memo[tuple[Term, bool], Room] = Memo(self._measure)
        self._narrow: Memo[Term, _Narrow | None] = Memo(self._describe)
        self._cut: Memo[Term, Term] = Memo(self._without_free_text)
        self.memos = self._rooms, self._narrow, self._cut

    def whole(self, budget: int) -> tuple[Room, bool]:
        """Returns the room of a whole output, and whether its optional members count in that."""
        least, most = self._whole[False], self._whole[True]
        few = most.choices - least.choices <= _OPTIONAL_VALUES
        worth = few or most.tokens - least.tokens <= budget // 2
        optional = worth and most.fixed + (most.digits + most.text) // 8 <= budget
        return self._whole[optional], optional

    def later(self, state: Term, optional: bool) -> Room:
        """Returns the room of what follows the current free text."""
        try:
            rest, ends = self._cut[state], self._language.ends
            while (
                isinstance(rest, Seq) and ends(rest.head) and _is_numeral(self._narrow[rest.head])
            ):
                rest = rest.tail  # That number is already whole.
            return self._rooms[rest, optional]
        except RecursionError:
            return Room()

    def is_free_text(self, state: Term, piece: bytes) -> bool:
        """Returns whether these bytes lengthen a string or a list that could have ended here."""
        return self._language.after(self._cut[state], piece) is NOTHING

    @functools.cached_property
    def _whole(self) -> dict[bool, Room]:
        try:
            return {optional: self._rooms[self._start, optional] for optional in (False, True)}
        except RecursionError:  # Hundreds of optional members make a deep chain.
            return dict.fromkeys((False, True), Room())

    @functools.cached_property
    def _cyclic(self) -> set[Term]:
        return recursion.on_cycles(self._start)

    def _is_free(self, term: Repeat) -> bool:
        """Returns whether a repeat is free text, and not one optional part, digits or a gap."""
        if (narrow := self._narrow[term.inner]) is None:
            return term.high != 1
        return term.high != 1 and not (
            _is_numeral(narrow) or (narrow.characters <= _SPACES and term.high is not None)
        )

    def _without_free_text(self, term: Term) -> Term:
        """Removes the repeats of free text that the next byte could continue."""
        cut = self._cut
        match term:
            case Repeat():
                return BLANK if not term.low and self._is_free(term) else term
            case Seq():
                ends = self._language.ends(term.head)
                return terms.seq(cut[term.head], cut[term.tail] if ends else term.tail)
            case Alt():
                return terms.alt(*(cut[option] for option in term.options))
            case Meet():
                return terms.meet(tuple(cut[part] for part in term.keep), term.drop)
            # GBNF can also repeat by recursion.
            case Rule() if not term.length and term in self._cyclic:
                return BLANK
            case Rule() | Lexeme() if cut[term.inner] is not term.inner:
                return cut[term.inner]
        return term

    def _measure(self, key: tuple[Term, bool]) -> Room:
        """Computes a term's room from its runs of fixed text, spelled whole, and its choices."""
        start, optional = key
        room, run, stack, tails = Room(), b"", [start], []
        while stack:
            term = stack.pop()
            if not (stack or run) and term is not start:  # States share their tails.
                if (term, optional) in self._rooms:
                    room = room.plus(self._rooms[term, optional])
                    break
                tails.append((term, room))
            if (literal := self._literal(term)) is not None:
                run += literal
            elif isinstance(term, Seq) and not _is_numeral(self._narrow[term.head]):
                stack += term.tail, term.head
            elif self._opens(term):
                stack += term.children
            else:
                if isinstance(term, Seq):
                    term, rest = self._leading_numeral(term)
                    stack.append(rest)
                room, run = room.plus(self._spelled(run)).plus(self._choice(term, optional)), b""
        room = room.plus(self._spelled(run))
        for tail, before in tails:
            self._rooms.keep((tail, optional), room.plus(before, -1))
        return room

    def _opens(self, term: Term) -> bool:
        """Returns whether a wrapper's fixed text should be spelled with that around it."""
        inner = term.inner if isinstance(term, Rule) else term
        return isinstance(inner, Lexeme) and not _is_numeral(self._narrow[term])

    def _leading_numeral(self, term: Term) -> tuple[Term, Term]:
        """Splits a sequence into the number that it starts with, and the rest."""
        parts = []
        while isinstance(term, Seq) and _is_numeral(self._narrow[term.head]):
            parts.append(term.head)
            term = term.tail
        if not isinstance(term, Seq) and _is_numeral(self._narrow[term]):
            return terms.seq(*parts, term), BLANK
        return terms.seq(*parts), term

    def _literal(self, term: Term) -> bytes | None:
        """Returns a term's fixed text, or None. Optional whitespace counts, as models write it."""
        if isinstance(term, Text):
            return term.data
        if isinstance(term, Chars) and (term.pending or term.ranges[0][0] == term.ranges[-1][1]):
            return self._language.shortest(term, "a")
        narrow = None if isinstance(term, Seq) else self._narrow[term]
        if narrow and narrow.characters and narrow.characters <= _SPACES:
            return self._language.shortest(term, " ") or b" "
        return None

    def _spelled(self, run: bytes) -> Room:
        tokens = self._speller.spell(run)
        return Room(len(run) if tokens is None else len(tokens))

    def _choice(self, term: Term, optional: bool) -> Room:
        """Returns the room of a term that is not fixed text."""
        if (narrow := self._narrow[term]) and _is_numeral(narrow):
            least = int(min(self._language.length(term), narrow.longest))
            digits = max(int(min(narrow.longest, NUMBER_TOKENS)) - least, 0)
            return Room(least, digits, choices=1)
        match term:
            case Rule() if term in self._cyclic:
                shortest = self._spelled(self._language.shortest(term, "a"))
                return shortest.plus(Room(text=STRING_TOKENS, choices=1, recursive=1))
            case Alt():
                return self._largest(term.options, optional)
            case Repeat() if term.high == 1:
                return self._largest((BLANK, term.inner), optional)
            case Repeat():
                return self._repeated(term, optional)
            case Rule():
                room = self._rooms[term.inner, optional]
                return room.plus(Room(text=STRING_TOKENS, lists=-1), room.lists)
            case Unordered():
                members = term.members if optional else term.needed
                return self._rooms[terms.seq(*members), optional]
            case Meet() | Wrapper():
                return self._rooms[term.children[0], optional]
        return Room(1, choices=1)

    def _largest(self, options: tuple[Term, ...], optional: bool) -> Room:
        """Returns the room of the largest option that is worth reserving tokens for."""
        size = operator.attrgetter("tokens")
        live = (option for option in options if not _is_dead(option))
        rooms = {option: self._rooms[option, optional] for option in live}
        least = min(rooms.values(), key=size, default=Room())
        others = [
            room
            for option, room in rooms.items()
            if room.recursive <= least.recursive and (optional or self._is_scalar(option))
        ]
        largest = max([least, *others], key=size)
        if len({least, *others}) == 1 and len(others) < 2:
            return largest
        return largest.plus(Room(0 if largest.choices else _LOOSE_TOKENS, choices=1))

    def _repeated(self, term: Repeat, optional: bool) -> Room:
        more = STRING_TOKENS if term.high is None else term.high - term.low
        if not self._is_scalar(term.inner):  # A list gets its required items, and a few more.
            room = Room(lists=bool(more))
            return room.plus(self._rooms[term.inner, optional], term.low) if term.low else room
        # A short count may be a code, with a token for each character. A long one is prose.
        fixed = min(term.low, 2 * STRING_TOKENS + term.low // 4)
        return Room(fixed, text=min(more, STRING_TOKENS), choices=1)

    def _is_scalar(self, term: Term) -> bool:
        """Returns True for labels, numbers and strings; False for objects, arrays and members."""
        if isinstance(term, Rule):
            return term not in self._cyclic and self._is_scalar(term.inner)
        if isinstance(term, Alt):
            return all(map(self._is_scalar, term.options))
        if isinstance(term, Unordered):
            return False
        links = terms.links(term) if isinstance(term, Seq) else ()
        return not any(isinstance(link, Lexeme | Rule) for link in links)

    def _describe(self, term: Term) -> _Narrow | None:
        """Returns a term's characters and greatest length, if all are of numerals or spaces."""
        if isinstance(term, Text):
            found = _Narrow(frozenset(term.data.decode("latin-1")), len(term.data))
        elif isinstance(term, Chars):
            in_ascii = () if term.pending else charsets.common(term.ranges, ((0, 127),))
            points = (point for low, high in in_ascii for point in range(low, high + 1))
            found = _Narrow(frozenset(map(chr, points)) or frozenset("\x80"), 1)
        elif isinstance(term, Meet) or (isinstance(term, Rule) and term in self._cyclic):
            return None
        else:
            parts = []
            for part in terms.links(term) if isinstance(term, Seq) else term.children:
                if (narrow := self._narrow[part]) is None:
                    return None
                parts.append(narrow)
            lengths = [part.longest for part in parts]
            longest = sum(lengths) if isinstance(term, Seq) else max(lengths, default=0)
            if isinstance(term, Repeat) and longest:
                longest *= math.inf if term.high is None else term.high
            found = _Narrow(frozenset().union(*(part.characters for part in parts)), longest)
        return found if found.characters <= _NUMERAL | _SPACES else None


def _is_numeral(narrow: _Narrow | None) -> bool:
    return bool(narrow and narrow.characters <= _NUMERAL and narrow.characters & _DIGITS)


def _is_dead(term: Term) -> bool:
    return isinstance(term, Rule) and term.length == math.inf
