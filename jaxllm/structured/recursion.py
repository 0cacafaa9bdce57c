"""How a grammar's rules refer to themselves, which decides who can follow it."""

import graphlib
from collections.abc import Callable, Iterable

from jaxllm.structured import terms
from jaxllm.structured.language import Language
from jaxllm.structured.terms import Seq, Term


def is_recursive(start: Term) -> bool:
    return _has_cycle(start, lambda term: term.children)


def is_left_recursive(start: Term, language: Language) -> bool:
    """Whether a rule can reach itself without reading a byte."""

    def leading(term: Term) -> Iterable[Term]:
        return (
            (term.head,) if isinstance(term, Seq) and language.length(term.head) else term.children
        )

    return _has_cycle(start, leading)


def _has_cycle(start: Term, successors: Callable[[Term], Iterable[Term]]) -> bool:
    try:
        graphlib.TopologicalSorter({t: successors(t) for t in terms.walk(start)}).prepare()
    except graphlib.CycleError:
        return True
    return False
