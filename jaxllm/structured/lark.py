"""Prepares Lark grammars for llguidance, which alone parses them, and adds checks it lacks."""

import contextlib
import graphlib
import math
import re
from collections.abc import Mapping

from jaxllm.structured import gbnf
from jaxllm.structured.language import Language
from jaxllm.structured.refusal import Refusal

_HEAD = r"(?m)^[ \t]*[?!]?([a-z_][\w-]*)[ \t]*(?:\[[^\]\n]*\])?[ \t]*:"
_LITERAL_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\\n]|\\.)+/[imslux]*|((?://|#).*)'
# These rewrites reduce the rules to a skeleton in GBNF, with "x" for every terminal.
_SKELETON = (
    (r"(?m)^[ \t]*(?:%|_?[A-Z]).*|->[ \t]*\w+", ""),
    (r"\b_?[A-Z]\w*|<[^<>\s]+>", '"x"'),
    (_HEAD, r"\1 ::="),
    (r"\[", "("),
    (r"\]", ")?"),
)


def with_start(grammar: str) -> str:
    """Makes the first rule the start rule, if no rule is named `start`."""
    names = re.findall(_HEAD, grammar)
    return f"{grammar}\nstart: {names[0]}" if names and "start" not in names else grammar


def with_token_ids(grammar: str, added: Mapping[str, int]) -> str:
    """Replaces the names of added tokens by ids, as llguidance knows only special ones by name."""

    def by_id(match: re.Match[str]) -> str:
        return f"<[{added[match[2]]}]>" if match[2] in added else match[0]

    return re.sub(rf"{_LITERAL_OR_COMMENT}|(<[^<>\s]+>)", by_id, grammar)


def never_ends(grammar: str) -> bool:
    """Returns True only if every path through the grammar's rules recurses for ever."""
    grammar = re.sub(_LITERAL_OR_COMMENT, lambda match: "" if match[1] else '"x"', grammar)
    for pattern, replacement in _SKELETON:
        grammar = re.sub(pattern, replacement, grammar)
    try:
        start = gbnf.read(grammar, "start")
    except Refusal:  # The grammar uses more of Lark than the skeleton covers.
        return False
    language = Language()
    language.settle(start)
    return language.length(start) == math.inf


def terminals_size(grammar: str) -> int:
    """Counts the parts of the grammar's terminals, once each name is replaced by its definition."""
    bare = re.sub(_LITERAL_OR_COMMENT, "", grammar)
    bodies = re.findall(r"(?m)^[ \t]*(_?[A-Z]\w*)[^:\n]*:(.*(?:\n\s*\|.*)*)", bare)
    uses = {name: re.findall(r"\b_?[A-Z]\w*", body) for name, body in bodies}
    sizes: dict[str, int] = {}
    with contextlib.suppress(graphlib.CycleError):  # llguidance refuses such a grammar.
        for name in graphlib.TopologicalSorter(uses).static_order():
            sizes[name] = 1 + sum(map(sizes.__getitem__, uses.get(name, ())))
    return max(sizes.values(), default=0)
