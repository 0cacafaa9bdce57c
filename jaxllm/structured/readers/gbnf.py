"""Reads GBNF, the grammar format of llama.cpp and xgrammar."""

import re

from jaxllm.structured.grammar import charsets, terms
from jaxllm.structured.grammar.terms import BLANK, NOTHING, Alt, Rule, Seq, Term, alt, repeat, seq
from jaxllm.structured.refusal import Refusal

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?P<skip>\s+|\#[^\n]*) | (?P<head>[\w-]+)\s*::= | (?P<name>[\w-]+) | (?P<string>{_STRING})
    | (?P<set>\[(?:[^\]\\]|\\.)*\]) | (?P<count>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
    | (?P<sign>[|().]) | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(grammar: str) -> bool:
    """Tells GBNF from Lark, by whether `::=` occurs outside strings, regexes and comments."""
    return "::=" in re.sub(rf"{_STRING}|(?:#|//)[^\n]*|/(?:[^/\\\n]|\\.)+/", "", grammar)


def read(grammar: str, root: str = "root") -> Term:
    return _Parser(grammar).read(root)


class _Parser:
    """Parses a GBNF grammar into a term, by recursive descent."""

    def __init__(self, grammar: str) -> None:
        self._grammar = grammar
        self._tokens = [m for m in _TOKEN.finditer(grammar) if m.lastgroup != "skip"][::-1]
        self._rules = {m["head"]: Rule(NOTHING) for m in reversed(self._tokens) if m["head"]}

    def read(self, root: str) -> Term:
        if root not in self._rules:
            raise Refusal("The grammar has no rule named root. Start it with `root ::= ...`.")
        defined = set()
        while self._tokens:
            if not (name := self._tokens[-1]["head"]):
                raise self._error("unexpected text")
            if name in defined:
                raise self._error(f"a second rule named {name}")
            defined.add(name)
            self._tokens.pop()
            rule = self._rules[name]
            rule.inner = _without_direct_left_recursion(rule, self._options())
        return self._rules[root]

    def _take(self, kind: str, value: str | None = None) -> str | None:
        """Consumes and returns the next token if it has this kind and value, or returns None."""
        found = self._tokens[-1][kind] if self._tokens else None
        return self._tokens.pop()[kind] if found and value in (None, found) else None

    def _options(self) -> Term:
        options = [self._sequence()]
        while self._take("sign", "|"):
            options.append(self._sequence())
        return alt(*options)

    def _sequence(self) -> Term:
        parts = []
        while (part := self._atom()) is not None:
            while count := self._take("count"):
                low, comma, high = count.strip("{}").partition(",")
                most = int(high) if high.strip() else None
                part = repeat(part, *_COUNTS.get(count) or (int(low), most if comma else int(low)))
            parts.append(part)
        return seq(*parts)

    def _atom(self) -> Term | None:
        if self._tokens and self._tokens[-1]["name"] and self._tokens[-1][0] not in self._rules:
            raise self._error("a name that no rule defines")
        if name := self._take("name"):
            return self._rules[name]
        if string := self._take("string"):
            return terms.text("".join(map(_unescaped, re.findall(_CHARACTER, string[1:-1], re.S))))
        if members := self._take("set"):
            negated = members[1] == "^"
            pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members[1 + negated : -1])
            spans = [(ord(_unescaped(a)), ord(_unescaped(b or a))) for a, b in pairs]
            if any(low > high for low, high in spans):
                raise Refusal(f"The grammar's set {members} has a range that runs backwards.")
            ranges = charsets.union(spans)
            return terms.chars(charsets.complement(ranges) if negated else ranges)
        if self._take("sign", "."):
            return terms.ANY_CHAR
        if not self._take("sign", "("):
            return None
        group = self._options()
        if not self._take("sign", ")"):
            raise self._error("an unclosed bracket")
        return group

    def _error(self, problem: str) -> Refusal:
        place = self._tokens[-1].start() if self._tokens else len(self._grammar)
        line, near = self._grammar.count("\n", 0, place) + 1, self._grammar[place : place + 30]
        return Refusal(f"The grammar has {problem} on line {line}, at {near!r}.")


def _unescaped(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if len(character) == 2 and character[1].isalnum() and character[1] not in _ESCAPES:
        raise Refusal(f"GBNF has no escape {character}. List the characters, as in [0-9].")
    return _ESCAPES.get(character[1:], character[-1])


def _without_direct_left_recursion(rule: Rule, body: Term) -> Term:
    """Turns `a ::= a x | b` into `b x*`."""
    firsts, repeated = [], []
    for option in body.options if isinstance(body, Alt) else (body,):
        if next(terms.links(option)) is rule:
            repeated.append(option.tail if isinstance(option, Seq) else BLANK)
        else:
            firsts.append(option)
    return seq(alt(*firsts), repeat(alt(*repeated)))
