"""Adapts xgrammar, an Earley parser over characters that computes masks in advance."""

import numpy as np
import xgrammar

from jaxllm.structured import masks
from jaxllm.structured.backends import notation
from jaxllm.structured.backends.base import Backend, DeadEnd, Matcher, Start
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Chars, Term, Text
from jaxllm.structured.masks import Mask
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.vocabulary import Vocabulary


class _Matcher(Matcher):
    """Adapts xgrammar's matcher to the `Matcher` protocol."""

    def __init__(self, grammar: xgrammar.CompiledGrammar, size: int) -> None:
        self._matcher, self._size = xgrammar.GrammarMatcher(grammar), size

    def allowed(self, tokens: list[int]) -> Mask:
        if not all(map(self._matcher.accept_token, tokens)):
            raise DeadEnd("xgrammar rejects a token of the output")
        mask = np.zeros(masks.mask_bytes(self._size), np.uint8)
        self._matcher.fill_next_token_bitmask(mask.view(np.int32)[None])
        return mask

    def take_back(self, count: int) -> bool:
        self._matcher.rollback(count)
        return True


class Xgrammar(Backend):
    """Compiles terms into EBNF grammars for xgrammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = vocabulary.size
        tokens = xgrammar.TokenizerInfo(vocabulary.pieces, stop_token_ids=[vocabulary.eos])
        self._compiler = xgrammar.GrammarCompiler(tokens, cache_enabled=False)

    def compile(self, term: Term, language: Language) -> Start:
        try:
            grammar = self._compiler.compile_grammar(_as_ebnf(term, language))
        except RuntimeError as error:
            raise Refusal(f"xgrammar says: {str(error).strip():.500}") from None
        return lambda: _Matcher(grammar, self._size)


def _as_ebnf(start: Term, language: Language) -> str:
    outline = notation.Outline(start, language)
    names: dict[Term, str] = {}
    queue: list[Term] = []

    def atom(term: Term) -> str:
        if isinstance(term, Text):
            return f'"{notation.literal(term.data)}"'
        if isinstance(term, Chars):
            return notation.character_set(term.ranges)
        if term not in names:
            names[term] = f"r{len(names)}"
            queue.append(term)
        return names[term]

    lines = [f"root ::= {atom(start)}"]
    for term in queue:
        body = notation.joined(term, list(map(atom, outline.parts(term))), '""')
        lines.append(f"{names[term]} ::= {body}")
    return "\n".join(lines)


BACKEND = Xgrammar
