"""Adapts llguidance, which runs an Earley parser over a lexer that is built as it is needed."""

import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np

from jaxllm.structured import masks
from jaxllm.structured.backends import notation
from jaxllm.structured.backends.base import Backend, DeadEnd, Matcher, Start
from jaxllm.structured.grammar import recursion, terms
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.terms import Chars, Lexeme, Meet, Repeat, Term, Text
from jaxllm.structured.masks import Mask
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.vocabulary import Vocabulary

# The `Guide` picks the spelling of fixed text, since a request may forbid the usual one.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_SPECIAL = b"\xff"
_STACK_A_RULE = 2**14  # Bytes of stack to reserve for each rule. About 3,000 are used.
_MAX_RULES = 100_000
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=20_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class _Tokens:
    """Presents a vocabulary as a tokenizer. Without forcing, llguidance never needs to encode."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.eos
        self.tokens = [
            piece or _SPECIAL + vocabulary.special.get(token, f"<[{token}]>").encode()
            for token, piece in enumerate(vocabulary.pieces)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return []


class _Matcher(Matcher):
    """Adapts llguidance's matcher to the `Matcher` protocol."""

    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def allowed(self, tokens: list[int]) -> Mask:
        if tokens:
            self._matcher.consume_tokens(tokens)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise DeadEnd(self._matcher.get_error().strip()[:300])
        return np.frombuffer(bits, np.uint8, masks.mask_bytes(self._size))

    def take_back(self, count: int) -> bool:
        self._matcher.rollback(count)
        return not self._matcher.is_error()

    def fixed_text(self) -> bytes:
        # Asking changes a matcher's later masks. A special token has no other spelling.
        return self._matcher.deep_copy().compute_ff_bytes().partition(_SPECIAL)[0]


class Llguidance(Backend):
    """Compiles terms and Lark grammars with llguidance."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = vocabulary.size
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(vocabulary)))

    def compile(self, term: Term, language: Language) -> Start:
        return self.compile_lark(_as_lark(term, language))

    def compile_lark(self, grammar: str) -> Start:
        def build() -> llguidance.LLMatcher:
            source = llguidance.LLMatcher.grammar_from_lark(grammar + _OPTIONS)
            matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # Some faults show only here.
            return matcher

        first = _with_stack_for(grammar.count("\n"), build)
        if first.get_error().startswith("panic"):  # Its table of symbols has overflowed.
            raise Refusal("It makes a grammar of over 65,000 symbols for llguidance. Simplify it.")
        if first.is_error():
            raise Refusal(f"llguidance says: {first.get_error().strip():.500}")
        return lambda: _Matcher(first.deep_copy(), self._size)


def _with_stack_for(rules: int, build: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """Calls `build`, on a thread with a larger stack if the grammar has many rules.

    llguidance recurses along references between rules, and would crash on a long chain.
    """
    if rules > _MAX_RULES:
        raise Refusal(f"It makes a grammar of over {_MAX_RULES} rules. Simplify it.")
    if rules < 200:
        return build()
    with ThreadPoolExecutor(1) as pool:
        before = threading.stack_size(2**23 + rules * _STACK_A_RULE)
        try:
            future = pool.submit(build)
        finally:
            threading.stack_size(before)
        return future.result()


def _as_lark(start: Term, language: Language) -> str:
    """Writes a term as a Lark grammar.

    Lexemes and meets become terminals. Outside them, each character is a terminal of its own.
    """
    outline, lines = notation.Outline(start, language), []
    names: dict[tuple[Term, bool], str] = {}
    queue: list[tuple[Term, bool]] = []

    def name(term: Term, lexical: bool) -> str:
        key = term, lexical or isinstance(term, Lexeme | Meet | Chars)
        if key not in names:
            names[key] = f"{'T' if key[1] else 'r'}{len(names)}"
            queue.append(key)
        return names[key]

    lines.append(f"start: {name(start, False)}")
    # A part that is dropped must not grow, or the whole would allow too little.
    meets = (term for term in terms.walk(start) if isinstance(term, Meet))
    exact = set(terms.walk(*(part for meet in meets for part in meet.drop)))
    guided = functools.cache(lambda: not recursion.is_left_recursive(start, language))
    for term, lexical in queue:
        if isinstance(term, Text):
            pieces = [term.data] if lexical else [c.encode() for c in term.data.decode()]
            body = " ".join(f"/{notation.literal(piece)}/" for piece in pieces if piece) or '""'
        elif isinstance(term, Chars):
            body = f"/{notation.character_set(term.ranges)}/"
        elif term not in exact and (looser := _without_rival_counts(term, language)) and guided():
            body = name(looser, lexical)
        elif isinstance(term, Meet):
            dropped = (f"~{name(part, True)}" for part in term.drop if outline.is_live(part))
            body = " & ".join([*(name(part, True) for part in term.keep), *dropped])
        else:
            parts = [name(part, lexical) for part in outline.parts(term)]
            body = notation.joined(term, parts, '""', largest=2**30 if lexical else 1000)
        lines.append(f"{names[term, lexical]}: {body}")
    return "\n".join(lines)


def _without_rival_counts(term: Term, language: Language) -> Term | None:
    """Drops the upper counts of a repeat like `([a-z]{1,30} ?){1,200}`. The guide enforces them.

    The lexer would keep a state for every way to divide a text between the two counts.
    """
    if not isinstance(term, Repeat) or (term.high or math.inf) <= notation.SMALL_COUNT:
        return None
    links = list(terms.links(term.inner))
    needed = [link for link in links if language.length(link)]
    for index, link in enumerate(links):
        counted = isinstance(link, Repeat) and (link.high or 0) - link.low > notation.SMALL_COUNT
        if isinstance(link, Repeat) and counted and needed in ([], [link]):
            links[index] = terms.repeat(link.inner, link.low)
            return terms.repeat(terms.seq(*links), term.low)
    return None


BACKEND = Llguidance
