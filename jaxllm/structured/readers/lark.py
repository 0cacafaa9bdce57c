"""Prepares Lark grammars for llguidance, which alone parses them."""

import contextlib
import graphlib
import re
from collections.abc import Mapping

_HEAD = r"(?m)^[ \t]*[?!]?([a-z_][\w-]*)[ \t]*(?:\[[^\]\n]*\])?[ \t]*:"
_LITERAL_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*"i?|/(?:[^/\\\n]|\\.)+/[imslux]*|((?://|#).*)'


def with_start(grammar: str) -> str:
    """Makes the first rule the start rule, if no rule is named `start`."""
    names = re.findall(_HEAD, grammar)
    return f"{grammar}\nstart: {names[0]}" if names and "start" not in names else grammar


def with_token_ids(grammar: str, added: Mapping[str, int]) -> str:
    """Replaces the names of added tokens by ids, as llguidance knows only special ones by name."""

    def by_id(match: re.Match[str]) -> str:
        return f"<[{added[match[2]]}]>" if match[2] in added else match[0]

    return re.sub(rf"{_LITERAL_OR_COMMENT}|(<[^<>\s]+>)", by_id, grammar)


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
