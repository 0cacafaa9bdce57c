"""Follows text through a term, and finds the shortest way to end it.

What may follow a byte is again a term, its derivative. So a term is also the state of an output.
"""

import contextlib
import functools
import heapq
import math
import operator
import string
from typing import Any, cast

from jaxllm._utils.memo import Memo
from jaxllm.structured.grammar import charsets, terms
from jaxllm.structured.grammar.terms import (
    BLANK,
    NOTHING,
    Alt,
    Chars,
    Checked,
    Meet,
    Repeat,
    Rule,
    Seq,
    Term,
    Text,
    Unordered,
    Wrapper,
)
from jaxllm.structured.refusal import Refusal

_TAILS = 32
_ALL = 1 << 256  # This bit follows those of all bytes.
# A search spends the first number of steps on a shortest string, and then the second on any string.
_EXACT_STEPS, _SEARCH_STEPS = 2000, 200_000
_COMPILATION_STEPS = 1_000_000  # The limit for all searches together; each part of a meet counts.
_READABLE = (string.ascii_letters + string.digits + " -_" + string.punctuation).encode()
_BYTES_BY_PREFERENCE = bytes(dict.fromkeys(_READABLE + bytes(range(256))))
_LEAST_POINT = (0, 0x80, 0x800, 0x10000)  # The least code point, by continuation bytes.


class Language:
    """Computes and memoises the derivatives, lengths and shortest strings of terms.

    Every result depends on the arguments alone. Only `length` accepts left-recursive rules.
    """

    def __init__(self) -> None:
        self._derived: Memo[tuple[Term, int], Term] = Memo(self._derive)
        self._ends: Memo[Term, bool] = Memo(self._may_end)
        self._lengths: Memo[Term, float] = Memo(self._measure)
        self._edges: Memo[Term, int] = Memo(self._find_edges)
        self._next: Memo[Term, int] = Memo(self._find_next)
        self._searched: Memo[Meet, bytes | None] = Memo(self._search)
        self._written: Memo[tuple[Term, str], bytes] = Memo(self._write, 2000)
        self._settled, self._steps = False, 0
        self.memos = (
            self._derived,
            self._ends,
            self._lengths,
            self._edges,
            self._next,
            self._written,
        )

    def settle(self, *roots: Term) -> None:
        """Computes the length of each rule. Call it before using any term that holds a rule."""
        everything = terms.walk(*roots)[::-1]
        rules = [term for term in everything if isinstance(term, Rule)]
        while True:
            self._lengths.clear()
            before = [rule.length for rule in rules]
            for rule in rules:
                self._lengths[rule] = rule.length = self.length(rule.inner)
            if before == [rule.length for rule in rules]:
                break
        for term in everything:
            self.length(term)  # A search that is too long refuses the constraint now.
        self._settled = True

    def after(self, term: Term, data: bytes) -> Term:
        """Returns the term for what may follow `data`, which is the term's derivative."""
        for byte in data:
            if term is NOTHING:
                break
            term = self._derived[term, byte]
        return term

    def ends(self, term: Term) -> bool:
        """Returns whether the term matches the empty string, so that an output may end here."""
        return self._ends[term]

    def matches(self, term: Term, text: str) -> bool:
        return self._ends[self.after(term, text.encode())]

    def next_bytes(self, term: Term) -> bytes:
        """Returns the bytes with which the term's strings can start."""
        return _as_bytes(self._next[term])

    def _find_next(self, term: Term) -> int:
        """Returns a bit for each first byte. States share their parts, so it asks those."""
        match term:
            case Seq():
                found = 0
                for link in terms.links(term):
                    found |= self._next[link]
                    if not self._ends[link]:
                        break
                return found
            case Alt() | Repeat():
                return functools.reduce(operator.or_, map(self._next.__getitem__, term.children), 0)
            case Unordered():
                return self._next[term.unfolded]
        edges, found = self._edges[term] | 1, 0
        while edges:  # The bytes from one edge up to the next have the same derivative.
            low, edges = edges & -edges, edges & (edges - 1)
            if low < _ALL and self._derived[term, low.bit_length() - 1] is not NOTHING:
                found |= (edges & -edges or _ALL) - low
        return found

    def length(self, term: Term) -> float:
        """Returns the length in bytes of the term's shortest string; infinity if it has none."""
        return self._lengths[term]

    def shortest(self, term: Term, filler: str) -> bytes:
        """Returns one of the term's shortest strings, using `filler` wherever it is allowed."""
        # States share their tails, so the strings of the first few tails are memoised.
        links: list[Seq] = []
        while isinstance(term, Seq) and len(links) < _TAILS and (term, filler) not in self._written:
            links.append(term)
            term = term.tail
        found = self._written[term, filler]
        for link in reversed(links):
            found = self._written[link.head, filler] + found
            self._written.keep((link, filler), found)
        return found

    def _write(self, key: tuple[Term, str]) -> bytes:
        pieces, stack, filler = [], [key[0]], key[1]
        while stack:
            match term := stack.pop():
                case Text():
                    pieces.append(term.data)
                case Seq():
                    stack += term.tail, term.head
                case Chars():
                    pieces.append(_example(term.ranges, term.pending, filler))
                case Alt():
                    stack.append(min(term.options, key=self.length))
                case Repeat():
                    if term.low and self.length(term):
                        pieces.append(self.shortest(term.inner, filler) * term.low)
                case Meet():
                    pieces.append(self._searched[term] or b"")
                case Checked():
                    pieces.append(term.finish(term.read) or b"")
                case Unordered():
                    stack.append(term.least(self.length))
                case Wrapper() if self.length(term):
                    stack.append(term.inner)
        return b"".join(pieces)

    def _derive(self, key: tuple[Term, int]) -> Term:
        """Returns the term for what may follow one byte."""
        (term, byte), derived = key, self._derived
        match term:
            case Text():
                return terms.text(term.data[1:]) if term.data[:1] == bytes([byte]) else NOTHING
            case Chars():
                return _rest_of_char(term, byte)
            case Seq():
                if derived[term.head, byte] is NOTHING and not self._ends[term.head]:
                    return NOTHING
                options, rest = [], cast(Term, term)
                while isinstance(rest, Seq):
                    options.append(terms.seq(derived[rest.head, byte], rest.tail))
                    rest = rest.tail if self._ends[rest.head] else NOTHING
                return terms.merged([*options, derived[rest, byte]])
            case Alt():
                rests = [derived[option, byte] for option in term.options]
                return terms.merged([rest for rest in rests if rest is not NOTHING])
            case Repeat():
                more = terms.repeat(term.inner, max(term.low - 1, 0), term.high and term.high - 1)
                rest = derived[term.inner, byte]
                if isinstance(rest, Alt) and term.high:  # So that `merged` sees every count.
                    return terms.alt(*(terms.seq(option, more) for option in rest.options))
                return terms.seq(rest, more)
            case Meet():
                keep = tuple(derived[part, byte] for part in term.keep)
                return terms.meet(keep, tuple(derived[part, byte] for part in term.drop))
            case Checked():
                read = term.read + bytes([byte])
                return terms.checked(derived[term.inner, byte], term.finish, read)
            case Unordered():
                return derived[term.unfolded, byte]
        assert isinstance(term, Wrapper)
        dead = isinstance(term, Rule) and term.length == math.inf
        return NOTHING if dead else derived[term.inner, byte]

    def _may_end(self, term: Term) -> bool:
        ends = self._ends.__getitem__
        match term:
            case Seq():
                return all(map(ends, terms.links(term)))
            case Meet():
                return all(map(ends, term.keep)) and not any(map(ends, term.drop))
            case Repeat() if not term.low:
                return True
            case Rule() | Checked() | Unordered():
                return self.length(term) == 0
        return term is BLANK or any(map(ends, term.children))

    def _measure(self, term: Term) -> float:
        lengths = self._lengths
        match term:
            case Text():
                return len(term.data)
            case Chars():
                return term.pending or len(chr(term.ranges[0][0]).encode())
            case Seq():
                links, rest = [], cast(Term, term)
                while isinstance(rest, Seq) and rest not in lengths:
                    links.append(rest)
                    rest = rest.tail
                total = lengths[rest]
                for link in reversed(links):
                    total = lengths.keep(link, total + lengths[link.head])
                return total
            case Repeat():
                return term.low and term.low * lengths[term.inner]
            case Meet() | Checked():
                found = self._searched[term] if isinstance(term, Meet) else term.finish(term.read)
                return math.inf if found is None else len(found)
            case Rule():
                return term.length
            case Unordered():
                return lengths[term.least(self.length)]
        return min(map(lengths.__getitem__, term.children), default=math.inf)

    def _search(self, start: Meet) -> bytes | None:
        """Finds a shortest string of an intersection, or a short one if that takes too long."""
        for exact, steps in (True, _EXACT_STEPS), (False, _SEARCH_STEPS):
            with contextlib.suppress(TimeoutError):
                return self._best_first(start, exact, steps)
        if self._settled:
            return None  # The output is kept from going this way.
        raise Refusal(
            "No string was found in time that satisfies its patterns, look-aheads and lengths "
            "together. Write them as one pattern."
        )

    def _best_first(self, start: Meet, exact: bool, most_steps: int) -> bytes | None:
        """Searches for a string of an intersection, and raises TimeoutError after `most_steps`.

        The `exact` search is A*: no string is shorter than a kept part's shortest. The other search
        takes the byte that leaves all the parts the least to do. Both go deepest first among
        equals.
        """
        queue: list[tuple[Any, ...]] = [(0, 0, 0, b"", start)]
        done, steps = set(), 0
        while queue:
            *_, read, term = heapq.heappop(queue)
            if not isinstance(term, Meet):
                return bytes(read + self.shortest(term, "a"))
            if self._ends[term]:
                return bytes(read)
            if term in done:
                continue
            done.add(term)
            for byte in _distinct_bytes(self._edges[term]):
                rest, steps = self._derived[term, byte], steps + 1
                self._steps += len(term.children)
                lengths = list(map(self.length, rest.keep if isinstance(rest, Meet) else (rest,)))
                if max(lengths) < math.inf and rest not in done:
                    path = read + bytes([byte])
                    rank = len(path) + max(lengths) if exact else sum(lengths)
                    heapq.heappush(queue, (rank, -len(path), steps, path, rest))
            if steps > most_steps or (self._steps > _COMPILATION_STEPS and not self._settled):
                raise TimeoutError
        return None

    def _find_edges(self, term: Term) -> int:
        """Returns a bit set with bit b set if bytes b and b - 1 may have different derivatives."""
        if isinstance(term, Text):
            return 3 << term.data[0] if term.data else 0
        if isinstance(term, Chars):
            return _edges_of_char(term)
        if isinstance(term, Unordered):
            return self._edges[term.unfolded]
        edges = 0
        for part in terms.links(term) if isinstance(term, Seq) else term.children:
            edges |= self._edges[part]
            if isinstance(term, Seq) and not self._ends[part]:
                break
        return edges


@functools.lru_cache(maxsize=1024)
def _distinct_bytes(edges: int) -> list[int]:
    """Returns the most readable byte of each run of bytes between two edges."""
    chosen: dict[int, int] = {}
    for byte in _BYTES_BY_PREFERENCE:
        chosen.setdefault((edges >> (byte + 1)).bit_count(), byte)
    return list(chosen.values())


@functools.lru_cache(maxsize=256)
def _edges_of_char(term: Chars) -> int:
    rests = [_rest_of_char(term, byte) for byte in range(256)]
    return sum(1 << byte for byte in range(1, 256) if rests[byte] is not rests[byte - 1])


def _rest_of_char(term: Chars, byte: int) -> Term:
    """Returns what remains of a UTF-8 character after one more byte."""
    if term.pending:
        valid, pending, bits, least = byte >> 6 == 2, term.pending - 1, byte & 0x3F, 0
    else:
        pending = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
        valid, least = byte >> 6 != 2 and byte < 0xF8, _LEAST_POINT[pending]
        bits = byte & (0x3F >> pending) if pending else byte
    base = bits << 6 * pending
    first, last = max(base, least), base + 64**pending - 1
    if not valid or first > last:
        return NOTHING
    ranges = tuple(
        (max(low, first) - base, min(high, last) - base)
        for low, high in term.ranges
        if low <= last and high >= first
    )
    return BLANK if ranges and not pending else terms.part_of_char(ranges, pending)


@functools.lru_cache(maxsize=1024)
def _example(ranges: charsets.Ranges, pending: int, filler: str) -> bytes:
    """Returns a shortest character in `ranges`, or its `pending` bytes, preferring `filler`."""
    least = ranges[0][0]
    if pending:
        return bytes(0x80 | (least >> 6 * i) & 0x3F for i in reversed(range(pending)))
    readable = (point for point in filler.encode() + _READABLE if charsets.holds(ranges, point))
    return chr(next(readable, least)).encode()


@functools.lru_cache(4096)
def _as_bytes(bits: int) -> bytes:
    return bytes(byte for byte in range(256) if bits >> byte & 1)
