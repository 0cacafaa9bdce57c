"""Defines the compiled constraint, which all sequences that use it share."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sized
from typing import NamedTuple

from jaxllm._utils.memo import Memo
from jaxllm.structured import masks
from jaxllm.structured.backends.base import DeadEnd, Start
from jaxllm.structured.grammar import terms
from jaxllm.structured.grammar.closing import Closer
from jaxllm.structured.grammar.language import Language
from jaxllm.structured.grammar.reserve import Reserve
from jaxllm.structured.grammar.spelling import FixedText, Spelling, Usual
from jaxllm.structured.grammar.terms import Meet, Term
from jaxllm.structured.masks import Mask
from jaxllm.structured.vocabulary import Speller, Vocabulary

_MASK_CACHE_BYTES = 2**26
_MOST_CHOICES = 4096


class MaskCache:
    """Caches the most recently used token masks of all an engine's constraints."""

    def __init__(self, vocab_size: int) -> None:
        self._masks: collections.OrderedDict[Hashable, Mask] = collections.OrderedDict()
        self._entries = _MASK_CACHE_BYTES // max(masks.mask_bytes(vocab_size), 4096)
        self.owners = itertools.count()

    def get(self, key: Hashable, make: Callable[[], Mask]) -> Mask:
        if key in self._masks:
            self._masks.move_to_end(key)
        else:
            self._masks[key] = make()
            if len(self._masks) > self._entries:
                self._masks.popitem(last=False)
        return self._masks[key]


class Grammar(NamedTuple):
    """Holds the terms of a constraint. A Lark or a left-recursive grammar has none."""

    term: Term | None  # The whole output after any thinking.
    answer: Term | None  # The part of it that may be closed by force, unlike calls and prose.
    goal: Term | None  # What thinking must leave room for. It is None if prose may end anywhere.
    calls: Term | None = None  # The part of it that is only tool calls.
    holds_json: bool = False
    has_prose: bool = False  # Whether the answer is free text with constrained spans.
    header: str = ""  # The regex of what a reply's format puts before the answer.

    @classmethod
    def of(cls, term: Term | None, kind: str = "") -> "Grammar":
        """Returns the grammar for one kind of `StructuredOutputsParams`."""
        is_tag = kind == "structural_tag"
        return cls(term, term, term, None, is_tag or kind.startswith("json"), is_tag)


class Constraint:
    """Holds a compiled grammar, and the memos that its sequences share."""

    def __init__(
        self,
        grammar: Grammar,
        language: Language,
        start: Start,
        vocabulary: Vocabulary,
        speller: Speller,
        cache: MaskCache,
    ) -> None:
        term, self.answer, self.goal, self.calls, self.holds_json, self.has_prose = grammar[:-1]
        self._header = grammar.header
        self.term, self.language, self.start = term, language, start
        self.vocabulary, self.speller = vocabulary, speller
        parts = [] if term is None else terms.walk(term)
        searches = any(isinstance(part, Meet) and part.keep[1:] for part in parts)
        self.closer, self._terms = Closer(language, speller, searches=searches), len(parts)
        self.cache, self.number = cache, next(cache.owners)
        self.after: Memo[tuple[Term, int], Term] = Memo(
            lambda step: language.after(step[0], vocabulary.pieces[step[1]])
        )
        self.spelling = spelling = Spelling(language, vocabulary, speller)
        # The first tokens of some fixed texts, after the bytes of the token before them.
        self.usual: Memo[tuple[tuple[FixedText, ...], bytes], Usual | None] = Memo(
            lambda key: spelling.first_tokens(*key)
        )
        # The token that the model last chose in some states of forced text, for drafts.
        self.choices: dict[Term, int] = {}

    def note_choice(self, state: Term, token: int) -> None:
        if len(self.choices) >= _MOST_CHOICES:
            self.choices.clear()
        self.choices[state] = token

    @functools.cached_property
    def reserve(self) -> Reserve:
        assert self.goal is not None
        return Reserve(self.goal, self.language, self.speller)

    def entries(self) -> int:
        """Counts the constraint's terms and memoised results, as a measure of its memory."""
        memos: list[Sized] = [self.after, self.choices, *self.language.memos, *self.closer.memos]
        memos += self.usual, self.spelling.fixed, *(self.reserve.memos if self.goal else ())
        return self._terms + sum(map(len, memos))

    def is_in_prose(self, state: Term) -> bool:
        """Tells the text between a structural tag's spans from JSON, which has no control byte."""
        return self.has_prose and self.language.after(state, b"\x01") is not terms.NOTHING

    def without_header(self, answer: str) -> str:
        return re.sub(rf"\A\s*{self._header}", "", answer)

    def ends_in_calls(self, tokens: list[int]) -> bool:
        """Returns whether unconstrained text ends with whole tool calls that are allowed."""
        if self.calls is None:
            return False
        text = b"".join(map(self.vocabulary.pieces.__getitem__, tokens)).decode(errors="replace")
        return self.language.matches(terms.seq(terms.ANYTHING, self.calls), text.rstrip())

    def accepts(self, text: str) -> bool:
        """Returns whether the whole text satisfies the constraint."""
        if self.term is not None:
            return self.language.matches(self.term, text)
        if (tokens := self.speller.spell(text.encode())) is None:
            return False
        try:
            return masks.holds(self.start().allowed(list(tokens)), self.vocabulary.eos)
        except DeadEnd:
            return False
