"""Detects recursion in a grammar, which decides the backends and features that it can use."""

import contextlib
import graphlib
from collections.abc import Callable, Iterable, Mapping

from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Seq, Term


def is_recursive(start: Term) -> bool:
    return _has_cycle(start, lambda term: term.children)


def is_left_recursive(start: Term, language: Language) -> bool:
    """Returns whether a rule can reach itself without reading a byte."""

    def leading(term: Term) -> Iterable[Term]:
        return (
            (term.head,) if isinstance(term, Seq) and language.length(term.head) else term.children
        )

    return _has_cycle(start, leading)


def on_cycles(start: Term) -> set[Term]:
    """Returns the terms that lie on a cycle, or between two."""
    children = {term: term.children for term in terms.walk(start)}
    parents: dict[Term, list[Term]] = {term: [] for term in children}
    for term, its_children in children.items():
        for child in its_children:
            parents[child].append(term)
    return _never_ready(children) & _never_ready(parents)


def _never_ready(graph: Mapping[Term, Iterable[Term]]) -> set[Term]:
    """Returns the nodes that a topological sort cannot order, because a cycle blocks them."""
    sorter, left = graphlib.TopologicalSorter(graph), set(graph)
    with contextlib.suppress(graphlib.CycleError):  # It still sorts what no cycle blocks.
        sorter.prepare()
    while ready := sorter.get_ready():
        sorter.done(*ready)
        left.difference_update(ready)
    return left


def _has_cycle(start: Term, successors: Callable[[Term], Iterable[Term]]) -> bool:
    try:
        graphlib.TopologicalSorter({t: successors(t) for t in terms.walk(start)}).prepare()
    except graphlib.CycleError:
        return True
    return False
