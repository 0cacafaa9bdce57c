"""Defines the compiled constraint, which all sequences that use it share."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Sized

from jaxllm.structured import masks, terms
from jaxllm.structured.backends.base import DeadEnd, Start
from jaxllm.structured.closing import Closer
from jaxllm.structured.language import Language
from jaxllm.structured.masks import Mask
from jaxllm.structured.memo import Memo
from jaxllm.structured.reserve import Reserve
from jaxllm.structured.terms import Meet, Term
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


class Constraint:
    """Holds a compiled grammar, and the memos that its sequences share.

    `term` is None for a Lark or left-recursive grammar, which only the backend can follow.
    """

    def __init__(
        self,
        term: Term | None,
        language: Language,
        start: Start,
        vocabulary: Vocabulary,
        speller: Speller,
        cache: MaskCache,
        has_prose: bool = False,
    ) -> None:
        # Whether it is prose, with tool calls that may follow. No room is kept for those.
        self.has_prose = has_prose
        self.term, self.language, self.start = term, language, start
        self.vocabulary, self.speller = vocabulary, speller
        parts = [] if term is None else terms.walk(term)
        searches = any(isinstance(part, Meet) and part.keep[1:] for part in parts)
        self.closer, self._terms = Closer(language, speller, searches=searches), len(parts)
        self.cache, self.number = cache, next(cache.owners)
        self.after: Memo[tuple[Term, int], Term] = Memo(
            lambda step: language.after(step[0], vocabulary.pieces[step[1]])
        )
        # The token that the model last chose in some states of forced text, for drafts.
        self.choices: dict[Term, int] = {}

    def note_choice(self, state: Term, token: int) -> None:
        if len(self.choices) >= _MOST_CHOICES:
            self.choices.clear()
        self.choices[state] = token

    @functools.cached_property
    def reserve(self) -> Reserve:
        assert self.term is not None
        return Reserve(self.term, self.language, self.speller)

    def entries(self) -> int:
        """Counts the constraint's terms and memoised results, as a measure of its memory."""
        memos: list[Sized] = [self.after, self.choices, *self.language.memos, *self.closer.memos]
        memos += () if self.term is None else self.reserve.memos
        return self._terms + sum(map(len, memos))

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
