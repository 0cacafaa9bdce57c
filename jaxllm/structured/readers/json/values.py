"""Writes the values that a schema allows as a term."""

import itertools
import json
import logging
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import (
    BLANK,
    NOTHING,
    Rule,
    Term,
    alt,
    lexeme,
    repeat,
    seq,
    text,
)
from jaxllm.structured.readers.json import numbers, schema, strings
from jaxllm.structured.readers.json.logic import Case, Logic
from jaxllm.structured.readers.json.schema import NUMBERS, Node, identity, refusal, type_of
from jaxllm.structured.readers.regex import Reading

logger = logging.getLogger(__name__)

_OVERLAPPING_PATTERNS = 4  # With more patterns than this, a key may match only one.
_UNIQUE_IN_ANY_ORDER = 8  # With more values than this, unique items come in the schema's order.
_UNIQUE_VALUES = 256
_STEPS_FOR_NUMBERS = 10
_MAX_CONTAINS = 1000


class Style(NamedTuple):
    """Holds the choices about JSON output that a schema leaves open."""

    space: Term  # The whitespace just inside brackets, and after a comma or a colon.
    extra_properties: bool = True  # Whether unlisted keys are allowed where a schema does not say.
    reserved: tuple[str, ...] = ()  # No free string may hold one of these.
    # Whether these are a tool's arguments, which a model writes in its own order. An object that
    # lists no key may then have any.
    arguments: bool = False


def translate(
    source: Any, style: Style, language: Language, notation: "type[Writer] | None" = None
) -> Term:
    """Translates a JSON Schema into a term, and warns where the term allows less than it."""
    writer = (notation or Writer)(style, language)
    start = writer.root(schema.load(source))
    writer.finish()
    if writer.logic.negated_in_part:
        # What is left of a branch may be nothing, and a branch must not vanish unannounced.
        branches = [
            (k, p, writer.value([a]), writer.value([b])) for k, p, a, b in writer.logic.branches
        ]
        writer.finish()
        language.settle(*(term for branch in branches for term in branch[2:]))
        for keyword, path, before, after in branches:
            if language.length(before) < language.length(after) == math.inf:
                problem = "cannot be enforced: no value was found that fails what it excludes."
                raise refusal(
                    keyword, path, f"{problem} Use anyOf, or tell the cases apart by const."
                )
    if writer.logic.narrowed:
        logger.warning("The schema was narrowed. %.2000s.", "; ".join(writer.logic.narrowed))
    return start


class Writer:
    """Builds the terms for a schema's values, with one rule for each combination of nodes."""

    def __init__(self, style: Style, language: Language) -> None:
        self.logic, self._style, self._language = Logic(), style, language
        self._space = lexeme(style.space)
        self._comma, self._colon = (seq(lexeme(text(sign)), self._space) for sign in ",:")
        self._rules: dict[tuple[Node, ...], Rule] = {}
        self._unwritten: list[tuple[Node, ...]] = []

    def root(self, node: Node) -> Term:
        return self.value([node])

    def value(self, nodes: Iterable[Node | None]) -> Term:
        """Returns a rule for the values that satisfy all the nodes. `finish` fills it in."""
        key = tuple(
            {node: 0 for node in nodes if node and any(map(_says_something, node.keywords.items()))}
        )
        if any(node.get("type") == frozenset() for node in key):
            return NOTHING
        if key not in self._rules:
            self._rules[key] = Rule(NOTHING)
            self._unwritten.append(key)
        return self._rules[key]

    def finish(self) -> None:
        """Fills in every rule that `value` has returned."""
        while self._unwritten:
            key = self._unwritten.pop()
            self._rules[key].inner = alt(*map(self._case, list(self.logic.cases(key))))

    # Other notations override the next six methods.

    def _scalar(self, value: Any) -> Term:
        if type_of(value) == "integer":
            value = int(value)
        return text(json.dumps(value, ensure_ascii=False))

    def _string(self, contents: Term) -> Term:
        return strings.quoted(self._unreserved(contents))

    def _key(self, name: str) -> Term:
        return lexeme(self._scalar(name))

    def _any_key(self, keys: Term) -> Term:
        return self._string(keys)

    def _member(self, key: Term, nodes: Iterable[Node | None]) -> Term:
        return seq(key, self._colon, self.value(nodes))

    def _ordered(self, names: Iterable[str]) -> Iterable[str]:
        return names

    def _unreserved(self, contents: Term) -> Term:
        reserved = self._style.reserved
        return terms.without(contents, alt(*map(text, reserved))) if reserved else contents

    def _case(self, case: Case) -> Term:
        self.logic.spend(len(case.types))
        options = [lexeme(alt(*map(self._scalar, self._listed(case))))]
        if not case.each("enum"):
            if case.types & NUMBERS:
                if any(step != int(step) for step in case.each("multipleOf")):
                    how = "multiples that floating-point division rejects are left out"
                    self.logic.narrow("multipleOf", case.path_of("multipleOf"), how)
                self.logic.spend(_STEPS_FOR_NUMBERS)
                options.append(numbers.numerals(case))
            if "string" in case.types:
                options.append(self._string(strings.contents(case)))
            if "array" in case.types:
                options.append(self._array(case))
            if "object" in case.types:
                options.append(self._object(case))
        return alt(*options)

    def _listed(self, case: Case) -> list[Any]:
        """Returns the values that a case allows from its `enum`, or from null, true and false."""
        first, *others = case.each("enum") or [[None, True, False]]
        common = set(map(identity, first)).intersection(*(map(identity, o) for o in others))
        values = [v for v in first if identity(v) in common and type_of(v) in case.types]
        allowed = strings.contents(case, formats=False) if "string" in case.types else NOTHING
        return [
            value
            for value in values
            if (type_of(value) not in NUMBERS or numbers.admits(case, value))
            and (
                type(value) is not str
                or allowed is terms.ANYTHING
                or self._language.matches(allowed, value)
            )
        ]

    def _bracketed(self, brackets: str, members: Term, may_be_empty: bool) -> Term:
        opening, closing = (lexeme(text(bracket)) for bracket in brackets)
        filled = seq(members, self._space)
        return seq(
            opening, self._space, terms.optional(filled) if may_be_empty else filled, closing
        )

    def _array(self, case: Case) -> Term:
        (low, high), contained = case.bounds("Items"), []
        for node, count in case.each("contains"):
            if count > _MAX_CONTAINS:
                raise refusal("minContains", case.path_of("contains"), f"is over {_MAX_CONTAINS}.")
            self.logic.narrow("contains", case.path_of("contains"), "the first items satisfy it")
            contained += [node] * count
        low, fixed = (
            max(low, len(contained)),
            max([len(contained), *map(len, case.each("prefixItems"))]),
        )
        if high is not None and high < low:
            return NOTHING

        def schemas(index: int) -> list[Node]:
            own = (
                [*node.get("prefixItems", ())[index:], node.get("items")][0] for node in case.nodes
            )
            return [node for node in (*own, *contained[index : index + 1]) if node]

        if any(case.each("uniqueItems")) and (high is None or high > 1):
            members = self._unique_items(case, schemas(0), fixed, low, high)
            return self._bracketed("[]", members, low == 0)
        fixed = max(fixed, 1) if high is None else min(max(fixed, 1), high)
        members = repeat(
            seq(self._comma, self.value(schemas(fixed))), max(low - fixed, 0), high and high - fixed
        )
        for index in reversed(range(fixed)):
            members = seq(self._comma if index else BLANK, self.value(schemas(index)), members)
            if index >= max(low, 1):
                members = Rule(terms.optional(members))
        return self._bracketed("[]", members if fixed else NOTHING, low == 0)

    def _unique_items(
        self, case: Case, nodes: list[Node], fixed: int, low: int, high: int | None
    ) -> Term:
        """Returns the term for an array's items under `uniqueItems`. They must be enumerable."""
        path = case.path_of("uniqueItems")
        found: dict[Any, Term] = {}
        for item in self.logic.cases(nodes):
            if fixed or not (item.each("enum") or item.types <= {"null", "boolean"}):
                problem = "is enforced only for items from one enum. List the values, or remove it."
                raise refusal("uniqueItems", path, problem)
            found |= {identity(value): lexeme(self._scalar(value)) for value in self._listed(item)}
        if len(found) > _UNIQUE_VALUES:
            raise refusal("uniqueItems", path, f"has over {_UNIQUE_VALUES} values. Remove it.")
        values = list(found.values())
        if len(values) > _UNIQUE_IN_ANY_ORDER:
            self.logic.narrow("uniqueItems", path, "items come in the order of their enum")
            return self._in_order([(value, False) for value in values], NOTHING, low, high)
        rests: dict[frozenset[Term], Term] = {}  # What may follow each set of used values.
        for count in range(len(values) if high is None else min(len(values), high), -1, -1):
            for used in map(frozenset, itertools.combinations(values, count)):
                more = alt(
                    *(seq(v, rests.get(used | {v}, NOTHING)) for v in values if v not in used)
                )
                ending = BLANK if count >= low else NOTHING
                rests[used] = Rule(alt(ending, seq(self._comma, more)) if count else more)
        return rests[frozenset()]

    def _object(self, case: Case) -> Term:
        required = {name: 0 for names in case.each("required") for name in names}
        names = {name: 0 for listed in case.each("properties") for name in listed} | required
        patterns = {
            source: strings.pattern("patternProperties", node.path, source, Reading.PYTHON)
            for node in case.nodes
            for source in node.get("patternProperties", ())
        }
        keys = self._strings(case.each("propertyNames"))
        members = []
        for name in self._ordered(names):
            matched = [p for p, term in patterns.items() if self._language.matches(term, name)]
            allowed = keys is terms.ANYTHING or self._language.matches(keys, name)
            schemas = _schemas_of(case, name, matched)
            member = self._member(self._key(name), schemas) if allowed else NOTHING
            members.append((member, name in required))
        extra = self._extra_member(case, keys, alt(*map(text, names)), patterns)
        low, high = case.bounds("Properties")
        if high is not None and high < low:
            return NOTHING
        if low > len(required) + 1 and extra is not NOTHING:
            # Two keys that the model makes up could be the same, so only one of them counts.
            if low > sum(member is not NOTHING for member, _ in members) + 1:
                problem = "needs several keys that are not listed. List them under properties."
                raise refusal("minProperties", case.path_of("minProperties"), problem)
            self.logic.narrow(
                "minProperties", case.path_of("minProperties"), "at most one unlisted key counts"
            )
        if self._style.arguments and members and low <= 1 and high is None:
            filled = terms.unordered(members, extra, self._comma)
        else:
            filled = self._in_order(members, extra, low, high)
        return self._bracketed("{}", filled, not required and low == 0)

    def _strings(self, nodes: list[Node]) -> Term:
        """Returns the term for the unescaped strings that satisfy these schemas."""
        options = []
        for case in self.logic.cases(nodes):
            if case.each("enum"):
                options += [text(value) for value in self._listed(case) if isinstance(value, str)]
            elif "string" in case.types:
                options.append(strings.contents(case))
        return alt(*options)

    def _extra_member(
        self, case: Case, keys: Term, listed: Term, patterns: dict[str, Term]
    ) -> Term:
        """Returns the term for a member with an unlisted key.

        The schemas of its value depend on the patterns that the key matches.
        """
        most = len(patterns)
        if most > _OVERLAPPING_PATTERNS:
            most = 1
            self.logic.narrow(
                "patternProperties", case.path_of("patternProperties"), "a key matches one pattern"
            )
        closed = not self._style.extra_properties and not any(
            node.get("type") != frozenset() for node in case.each("additionalProperties")
        )
        lists_keys = (any if self._style.arguments else bool)(case.each("properties"))
        least = int(closed and bool(lists_keys or patterns))
        options = []
        for count in range(least, most + 1):
            for matched in itertools.combinations(patterns, count):
                wanted = (
                    strings.pattern("patternProperties", "#", p, Reading.BOTH) for p in matched
                )
                unwanted = (term for source, term in patterns.items() if source not in matched)
                key = self._any_key(terms.meet((*wanted, keys), (listed, *unwanted)))
                options.append(self._member(key, _schemas_of(case, None, matched)))
        return alt(*options)

    def _in_order(
        self, members: list[tuple[Term, bool]], extra: Term, low: int, high: int | None
    ) -> Term:
        """Returns the term for one or more members, separated by commas.

        The (member, required) pairs come in order, then any number of `extra`. `low` and `high`
        bound the total count.
        """
        if high is not None and extra is NOTHING and high >= len(members):
            high = None
        # All member counts above `top` allow the same continuations.
        top = min(max(low, 1) if high is None else high, len(members))
        self.logic.spend(len(members) * (top + 1))

        def ending(count: int) -> Term:
            most = None if high is None else high - count
            if count + 1 < low or (most is not None and most < 1):
                return BLANK if count >= max(low, 1) and most != -1 else NOTHING
            more = repeat(seq(self._comma, extra), 0, most and most - 1)
            some = seq(self._comma if count else BLANK, extra, more)
            return terms.optional(some) if count >= max(low, 1) else some

        rests = [ending(count) for count in range(top + 1)]  # By number of members written.
        for member, required in reversed(members):
            rests.append(rests[-1] if high is None else NOTHING)
            for count in range(top + 1):
                led = seq(self._comma if count else BLANK, member)
                if not required and rests[count] is rests[count + 1]:
                    rests[count] = seq(terms.optional(led), rests[count])
                else:
                    rests[count] = alt(
                        seq(led, rests[count + 1]), NOTHING if required else rests[count]
                    )
            rests.pop()
        return Rule(rests[0])


def _says_something(entry: tuple[str, Any]) -> bool:
    return entry != ("allOf", [])


def _schemas_of(case: Case, name: str | None, matched: Iterable[str]) -> list[Node | None]:
    """Returns the schemas for the value of a key that matches exactly these patterns."""
    found = []
    for node in case.nodes:
        own = [node.get("patternProperties", {}).get(source) for source in matched]
        own.append(node.get("properties", {}).get(name))
        found += own if any(own) else [node.get("additionalProperties")]
    return found
