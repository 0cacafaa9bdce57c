"""A compiled constraint, and one sample's way through it."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from jaxllm.structured import masks
from jaxllm.structured.backends.base import DeadEnd, Matcher, Start
from jaxllm.structured.closing import Closer
from jaxllm.structured.language import Language
from jaxllm.structured.masks import Mask
from jaxllm.structured.memo import Memo
from jaxllm.structured.terms import Term
from jaxllm.structured.vocabulary import Speller, Tokens, Vocabulary

_MASK_CACHE_BYTES = 2**26
_VETTED_TOKENS = 2048


class MaskCache:
    """The masks last used, of all an engine's constraints."""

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
    """What its samples share. Without a `term`, only the backend can follow it."""

    def __init__(
        self,
        term: Term | None,
        language: Language,
        start: Start,
        vocabulary: Vocabulary,
        speller: Speller,
        cache: MaskCache,
    ) -> None:
        self.term, self.language, self.start = term, language, start
        self.vocabulary, self.speller, self.closer = vocabulary, speller, Closer(language, speller)
        self.cache, self.number = cache, next(cache.owners)
        self.after: Memo[tuple[Term, int], Term] = Memo(
            lambda step: language.after(step[0], vocabulary.pieces[step[1]])
        )

    def accepts(self, text: str) -> bool:
        if self.term is not None:
            return self.language.matches(self.term, text)
        if (tokens := self.speller.spell(text.encode())) is None:
            return False
        try:
            return masks.holds(self.start().allowed(list(tokens)), self.vocabulary.eos)
        except DeadEnd:
            return False


class Place(NamedTuple):
    """Where a sample stands."""

    state: Term | None
    closing: Tokens | None = None  # An ending that fits the tokens left, if one is known.
    refused: bool = False  # Whether a token was refused here.
    steered: bool = False  # Whether one was ever refused for want of room.


class Guide:
    """Offers a sample its tokens, and checks the one that is drawn.

    The backend's mask may hold tokens after which no ending fits, or none exists. Such a token is
    refused, and drawn again from a vetted mask. So an output is changed only where it must be.
    """

    def __init__(self, constraint: Constraint, budget: int, close_on_length: bool) -> None:
        self.constraint, self.closes = constraint, close_on_length and constraint.term is not None
        self.place = Place(constraint.term)
        self.error: str | None = None
        self._matcher: Matcher | None = None
        self._read = 0  # Tokens that the matcher has had.
        if self.closes:
            assert constraint.term is not None
            self.place = Place(constraint.term, constraint.closer.closing(constraint.term, budget))

    def offer(self, output: list[int], left: int) -> tuple[Mask, bool]:
        """The text tokens that may follow `output`, and whether it may end. `left` may be drawn."""
        constraint, (state, closing, refused, steered) = self.constraint, self.place
        if state is None:
            mask = self._ask_backend(output)
            return mask, masks.holds(mask, constraint.vocabulary.eos)
        key = constraint.number, state
        mask = constraint.cache.get(
            key, lambda: self._ask_backend(output) & constraint.speller.usable
        )
        if refused or (steered and closing is not None and len(closing) == left):
            mask = constraint.cache.get((*key, left, closing), lambda: self._vetted(mask, left))
        return mask, constraint.language.ends(state)

    def take(self, token: int, left: int) -> bool:
        """Moves on by a text token, or refuses it. `left` may be drawn, this one included."""
        if self.place.state is None:
            return True
        try:
            place = self._after(token, left)
        except RecursionError:
            self.error = "The output is nested too deeply for its constraint."
            return True
        if place is None:
            state = self.constraint.after[self.place.state, token]
            lacks_room = self.constraint.closer.lacks_only_room(state, left)
            self.place = self.place._replace(refused=True, steered=self.place.steered or lacks_room)
        else:
            self.place = place
        return place is not None

    def conforms(self, output: list[int]) -> bool:
        if self.place.state is not None:
            return self.constraint.language.ends(self.place.state)
        try:
            return self.offer(output, 0)[1]
        except DeadEnd:
            return False
        finally:
            self._matcher = None  # An interruption may take the last token back.

    def _after(self, token: int, left: int) -> Place | None:
        constraint, (state, planned, _, steered) = self.constraint, self.place
        assert state is not None
        state = constraint.after[state, token]
        closing = constraint.closer.closing(state, left - 1) if self.closes else None
        if closing is None and planned and planned[0] == token:
            closing = planned[1:]
        if closing is None and (
            planned is not None or constraint.language.length(state) == math.inf
        ):
            return None
        return Place(state, closing, False, steered)

    def _vetted(self, mask: Mask, left: int) -> Mask:
        """Tokens of `mask` that `take` accepts. Of many, it tries single bytes and closers."""
        vocabulary, closing = self.constraint.vocabulary, self.place.closing or ()
        tokens = masks.tokens_of(mask)
        if len(tokens) > _VETTED_TOKENS:
            closes = vocabulary.first_bytes[tokens] == (
                vocabulary.first_bytes[closing[0]] if closing else -1
            )
            tokens = tokens[closes | (vocabulary.lengths[tokens] == 1)]
            tokens = tokens[np.argsort(vocabulary.lengths[tokens], kind="stable")[:_VETTED_TOKENS]]
        kept = (token for token in tokens.tolist() if self._after(token, left))
        return masks.mask_of([*kept, *closing[:1]], vocabulary.size)

    def _ask_backend(self, output: list[int]) -> Mask:
        """The matcher catches up only when a mask is not cached."""
        matcher, self._matcher = self._matcher, None  # If this is interrupted, it starts again.
        if matcher is None:
            matcher, self._read = self.constraint.start(), 0
        mask = matcher.allowed(output[self._read :])
        self._read, self._matcher = len(output), matcher
        return mask
