"""Follows one sequence through its constraint, token by token."""

import copy
import math
from typing import NamedTuple

import numpy as np

from jaxllm.structured import masks
from jaxllm.structured.backends.base import DeadEnd, Reader
from jaxllm.structured.constraint import Constraint
from jaxllm.structured.masks import Mask
from jaxllm.structured.reasoning import Entry, Thinking
from jaxllm.structured.reserve import Room, Shares
from jaxllm.structured.terms import Term
from jaxllm.structured.vocabulary import Tokens, Transcript

_VETTED_TOKENS = 2048  # The most tokens of a mask that are checked one by one.
# A larger mask is first sampled again this many times, with only the refused tokens removed.
_BLIND_REDRAWS = 4
_FAR = 64  # With this many tokens beyond the whole output's reserve, no later value can lack room.


class Place(NamedTuple):
    """Holds a sequence's position in its constraint."""

    state: Term | None  # The text that may still follow; None if only the backend knows.
    closing: Tokens | None = None  # An ending that fits the tokens left, if one is known.
    refused: Tokens = ()  # The sampled tokens that were refused at this position.
    steered: bool = False  # Whether a token was ever refused so that the output ends in time.
    answer_start: int | None = 0  # The first constrained token's index; None during thinking.
    # The shares of later values, fixed when the current free text first came near the limit.
    shares: Shares | None = None
    forced: Tokens = ()  # The rest of a marker that opens or closes the thinking.
    may_think: bool = (
        False  # Whether the model may yet begin to, as it has written only white space.
    )


class Guide:
    """Provides the token masks of one sequence, and checks each sampled token.

    The backend's mask may allow tokens after which no ending exists, no ending fits the budget, or
    later values lack room. Such a token is refused and its position is sampled again, so an output
    changes only where it must.

    In every method, `left` is the number of tokens that may still be sampled, counting this one.
    """

    def __init__(
        self,
        constraint: Constraint,
        budget: int,
        close_on_length: bool,
        thinking: Thinking | None = None,
    ) -> None:
        """Starts an output of at most `budget` tokens.

        With `thinking`, the text is unconstrained while the model thinks.
        """
        self.constraint, self.closes = constraint, close_on_length and constraint.term is not None
        self.error: str | None = None
        self._budget, self._thinking = budget, thinking
        self._reader = Reader(constraint.start)
        term, closing, markers = constraint.term, None, 0
        forced: Tokens = ()
        if thinks := bool(thinking and thinking.entry is not Entry.OPTIONAL):
            assert thinking
            forced = thinking.start if thinking.entry is Entry.FORCED else ()
            markers = len(forced) + len(thinking.end)
        if self.closes and term is not None:
            closing = constraint.closer.closing(term, budget - markers)
        self._room, self._optional = Room(), False
        if closing is not None:
            self._room, self._optional = constraint.reserve.whole(budget - markers)
        self._answer_tokens = 0  # The tokens that thinking must leave for the answer.
        if thinking and self._room.choices:
            shares = Shares.of(self._room, budget - max(markers, len(thinking.end)))
            self._answer_tokens = shares.tokens(self._room)
        self.place = Place(term, closing, answer_start=None if thinks else 0, forced=forced)
        self.place = self._first = self.place._replace(may_think=bool(thinking and not thinks))

    @property
    def thinking(self) -> bool:
        return self.place.answer_start is None or bool(self.place.forced)

    def branch(self) -> "Guide":
        """Returns a guide at the same place, which can try tokens out without moving this one."""
        return copy.copy(self)

    def offer(self, output: list[int], left: int) -> tuple[Mask, bool]:
        """Returns the mask of text tokens that may follow `output`, and whether it may end."""
        size, place = self.constraint.vocabulary.size, self.place
        if self._thinking and self.thinking:
            only = masks.shared_mask_of(frozenset((place.forced or self._thinking.end)[:1]), size)
            is_free = not (place.forced or place.refused)
            return (np.full_like(only, 0xFF), True) if is_free else (only, False)
        mask, ends = self._offer_answer(output, left)
        if (start := self._start_of_thinking()) is not None:
            only = masks.shared_mask_of(frozenset({start}), size)
            mask = mask & ~only if start in place.refused else mask | only
        return mask, ends

    def _start_of_thinking(self) -> int | None:
        """Returns the token with which the model may choose to think here, if there is one."""
        return self._thinking.start[0] if self._thinking and self.place.may_think else None

    def _offer_answer(self, output: list[int], left: int) -> tuple[Mask, bool]:
        constraint, (state, closing, refused, steered, _, shares, *_) = self.constraint, self.place
        size = constraint.vocabulary.size
        if state is None:
            mask = self._ask_backend(output)
            return mask, masks.holds(mask, constraint.vocabulary.eos)
        key, ends = (constraint.number, state), constraint.language.ends(state)
        mask = constraint.cache.get(
            key, lambda: self._ask_backend(output) & constraint.speller.usable
        )
        if not (refused or (steered and closing is not None and len(closing) == left)):
            return mask, ends
        if not steered and len(refused) <= _BLIND_REDRAWS and masks.count(mask) > _VETTED_TOKENS:
            return mask & ~masks.mask_of(refused, size), ends
        plan = left, closing, steered, shares, self._optional, self._room
        return constraint.cache.get((*key, *plan), lambda: self._vetted(mask, left)), ends

    def take(self, token: int, left: int) -> bool:
        """Advances by a sampled text token, or returns False if the token is refused."""
        if self.thinking or token == self._start_of_thinking():
            return self._take_thought(token, left)
        may_think = self.place.may_think and self.constraint.vocabulary.pieces[token].isspace()
        if self.place.state is None:
            self.place = self.place._replace(may_think=may_think)
            return True
        try:
            if place := self._after(token, left):
                self.place = place._replace(may_think=True) if may_think else place
            else:
                self._refuse(token, self.place.steered or self._lacks_only_room(token, left))
        except RecursionError:
            self.error = "The output is nested too deeply for its constraint."
            return True
        return place is not None

    def take_stop(self, token: int) -> bool:
        """Returns whether a stop token is accepted. During thinking it is refused."""
        if self.thinking:
            self._refuse(token, self.place.steered)
        return not self.thinking

    def conforms(self, output: list[int]) -> bool:
        """Returns whether the output so far is a complete match of the constraint."""
        if self.thinking:
            return False
        if self.place.state is not None:
            return self.constraint.language.ends(self.place.state)
        try:
            return self.offer(output, 0)[1]
        except DeadEnd:
            return False

    def accepts(self, output: list[int], dropped: int) -> bool:
        """Returns whether the answer conforms without its last `dropped` characters."""
        if self.thinking:
            return self.constraint.has_prose
        transcript = Transcript(self.constraint.vocabulary, skip_special=False)
        answer = transcript.extend(output[self.place.answer_start :])
        return dropped <= len(answer) and self.constraint.accepts(answer[: len(answer) - dropped])

    def _refuse(self, token: int, steered: bool) -> None:
        self.place = self.place._replace(refused=(*self.place.refused, token), steered=steered)

    def _take_thought(self, token: int, left: int) -> bool:
        """Accepts a token of thinking, unless the end marker and the answer would not fit."""
        assert self._thinking
        place, start, end = self.place, self._thinking.start, self._thinking.end
        if place.forced:
            self.place = place._replace(forced=place.forced[1:])
        elif self.thinking and token == end[0]:
            first = self._budget - left + len(end)
            self.place = place._replace(refused=(), answer_start=first, forced=end[1:])
        else:
            forced = () if self.thinking else start[1:]
            room = left - 1 - len(forced) - len(end)
            place = place if self.thinking else self._first._replace(may_think=False)
            if place.closing is not None and room < max(len(place.closing), self._answer_tokens):
                self._refuse(token, steered=True)
                return False
            self.place = place._replace(refused=(), answer_start=None, forced=forced)
        return True

    def _after(self, token: int, left: int) -> Place | None:
        """Returns the position after a token, or None if the token must be refused."""
        constraint, (before, planned, _, steered, answer_start, shares, *_) = (
            self.constraint,
            self.place,
        )
        assert before is not None
        state, as_planned = constraint.after[before, token], bool(planned and planned[0] == token)
        closing = constraint.closer.closing(state, left - 1, planned) if self.closes else None
        if closing is None and planned and as_planned:
            closing = planned[1:]
        if closing is None:
            if planned is not None or constraint.language.length(state) == math.inf:
                return None
        elif not as_planned and (new := self._shares_for(token, left, len(closing))):
            shares, later = new, constraint.reserve.later(state, self._optional)
            if shares.choices and shares.tokens(later) >= left:
                return None
        return Place(state, closing, (), steered, answer_start, shares)

    def _shares_for(self, token: int, left: int, ending: int) -> Shares | None:
        """Returns the shares of later values if the token is free text near the token limit."""
        if not self._room.choices or left - ending > self._room.tokens + _FAR:
            return None
        reserve, state, shares = self.constraint.reserve, self.place.state, self.place.shares
        assert state is not None
        if self.constraint.has_prose and self.constraint.language.ends(state):
            return None
        if not reserve.is_free_text(state, self.constraint.vocabulary.pieces[token]):
            return None
        later = reserve.later(state, self._optional)
        return shares if shares and shares.choices == later.choices else Shares.of(later, left)

    def _lacks_only_room(self, token: int, left: int) -> bool:
        assert self.place.state is not None
        state = self.constraint.after[self.place.state, token]
        return self.closes and self.constraint.closer.lacks_only_room(state, left)

    def _vetted(self, mask: Mask, left: int) -> Mask:
        """Narrows `mask` to the tokens that `take` accepts.

        Of a large mask, it tries only single bytes and tokens that start as the closing does. Until
        the output is steered, tokens that only lack room stay in, so that `take` can record that
        the model was overruled.
        """
        vocabulary, closing = self.constraint.vocabulary, self.place.closing or ()
        tokens = masks.tokens_of(mask)
        if len(tokens) > _VETTED_TOKENS:
            closes = vocabulary.first_bytes[tokens] == (
                vocabulary.first_bytes[closing[0]] if closing else -1
            )
            tokens = tokens[closes | (vocabulary.lengths[tokens] == 1)]
            tokens = tokens[np.argsort(vocabulary.lengths[tokens], kind="stable")[:_VETTED_TOKENS]]
        lenient = not self.place.steered
        kept = (
            token
            for token in tokens.tolist()
            if self._after(token, left) or (lenient and self._lacks_only_room(token, left))
        )
        return masks.mask_of([*kept, *closing[:1]], vocabulary.size)

    def _ask_backend(self, output: list[int]) -> Mask:
        return self._reader.allowed(output[self.place.answer_start or 0 :])
