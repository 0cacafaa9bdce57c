"""Follows one sequence through its constraint, token by token."""

import copy
import math
from typing import NamedTuple

import numpy as np

from jaxllm.structured import masks
from jaxllm.structured.backends.base import DeadEnd, Reader
from jaxllm.structured.constraint import Constraint
from jaxllm.structured.grammar.keys import Keys
from jaxllm.structured.grammar.reserve import Room, Shares
from jaxllm.structured.grammar.terms import NOTHING, Term
from jaxllm.structured.masks import Mask
from jaxllm.structured.replies.reasoning import Entry, Thinking
from jaxllm.structured.vocabulary import Tokens, Transcript

_VETTED_TOKENS = 2048  # The most tokens of a mask that are checked one by one.
# A larger mask is first sampled again this many times, with only the refused tokens removed.
_BLIND_REDRAWS = 4
_FAR = 64  # With this many tokens beyond the whole output's reserve, no later value can lack room.


class Place(NamedTuple):
    """Holds a sequence's position in its constraint."""

    state: Term | None  # The text that may still follow; None if only the backend knows.
    answer: Term | None  # The part of `state` that may be closed. A tool call is never closed.
    closing: Tokens | None = None  # An ending that fits the tokens left, if one is known.
    refused: Tokens = ()  # The sampled tokens that were refused at this position.
    overdrawn: bool = False  # Whether a token was taken that left too little room for the rest.
    force_closed: bool = False  # Whether the output ran out, and was taken back to that token.
    answer_start: int | None = 0  # The first constrained token's index; None during thinking.
    # The shares of later values, fixed when the current free text first came near the limit.
    shares: Shares | None = None
    keys: Keys | None = None  # It is set while the text may be JSON.
    forced: Tokens = ()  # The rest of a marker that opens or closes the thinking.
    may_think: bool = False  # Whether thinking may yet begin, after nothing but white space.
    thought: bytes = b""  # The end of the thinking, where its end marker has several tokens.


class Guide:
    """Provides the token masks of one sequence, and checks each sampled token.

    The backend's mask may allow tokens after which no ending exists. Such a token is refused, and
    its position is sampled again.

    A token that leaves too little room for an ending or for later values is taken, as the model may
    yet finish in time. If it does not, the sequence returns to `cut_at` that token. From there on,
    all such tokens are refused.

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
        self.constraint, self.closes = constraint, close_on_length and constraint.goal is not None
        self.error: str | None = None
        self._budget, self._thinking = budget, thinking
        self._reader = Reader(constraint.start)
        closing, markers = None, 0
        forced: Tokens = ()
        if thinks := bool(thinking and thinking.entry is not Entry.OPTIONAL):
            assert thinking
            forced = thinking.start if thinking.entry is Entry.FORCED else ()
            markers = len(forced) + len(thinking.end)
        if self.closes and constraint.goal is not None:
            closing = constraint.closer.closing(constraint.goal, budget - markers)
        self._room, self._optional = Room(), False
        self._answer_tokens: int | None = None  # The tokens that thinking must leave, if it can.
        if closing is not None:
            self._room, self._optional = constraint.reserve.whole(budget - markers)
            self._answer_tokens = len(closing)
            if thinking and self._room.choices:
                shares = Shares.of(self._room, budget - max(markers, len(thinking.end)))
                self._answer_tokens = max(shares.tokens(self._room), len(closing))
            if not constraint.answer:  # A call cannot be closed, so it gets room to spare.
                needed = self._answer_tokens
                self._answer_tokens = max(needed, min(2 * needed, budget // 2))
        self.place = self._first = Place(
            constraint.term,
            constraint.answer,
            closing if constraint.answer else None,
            answer_start=None if thinks else 0,
            keys=Keys() if constraint.holds_json else None,
            forced=forced,
            may_think=bool(thinking and not thinks),
        )

    @property
    def thinking(self) -> bool:
        return self.place.answer_start is None or bool(self.place.forced)

    def branch(self) -> "Guide":
        """Returns a guide at the same place, which can try tokens out without moving this one."""
        return copy.copy(self)

    def offer(
        self, output: list[int], left: int, avoided: frozenset[int] = frozenset()
    ) -> tuple[Mask, bool]:
        """Returns the mask of text tokens that may follow `output`, and whether it may end.

        Fixed text gets its usual spelling, unless that needs tokens which are to be `avoided`.
        """
        size, place = self.constraint.vocabulary.size, self.place
        if self._thinking and self.thinking:
            only = masks.shared_mask_of(frozenset((place.forced or self._thinking.end)[:1]), size)
            is_free = not (place.forced or place.refused)
            return (np.full_like(only, 0xFF), True) if is_free else (only, False)
        mask, ends = self._offer_answer(output, left, avoided)
        if (start := self._start_of_thinking()) is not None:
            only = masks.shared_mask_of(frozenset({start}), size)
            mask = mask & ~only if start in place.refused else mask | only
        return mask, ends

    def _start_of_thinking(self) -> int | None:
        """Returns the token with which the model may choose to think here, if there is one."""
        return self._thinking.start[0] if self._thinking and self.place.may_think else None

    def _offer_answer(
        self, output: list[int], left: int, avoided: frozenset[int]
    ) -> tuple[Mask, bool]:
        constraint, place = self.constraint, self.place
        state, refused, size = place.state, place.refused, constraint.vocabulary.size
        if state is None:
            mask = self._ask_backend(output)
            ends = masks.holds(mask, constraint.vocabulary.eos)
            is_open = refused or ends or masks.count(mask) > _VETTED_TOKENS
            fixed = () if is_open else self._reader.fixed_texts()
        else:
            ends, fixed = constraint.language.ends(state), constraint.spelling.fixed[state]
        is_tight = place.force_closed and place.closing is not None and len(place.closing) == left

        def allowed() -> Mask:
            if state is None:
                return mask
            return constraint.cache.get(
                (constraint.number, state),
                lambda: self._ask_backend(output) & constraint.speller.usable,
            )

        if state is None or not (refused or is_tight):
            before = constraint.vocabulary.pieces[output[-1]] if output else b""
            usual = constraint.usual[fixed, before] if fixed else None
            if usual is None or usual.tokens <= avoided:
                return allowed(), ends
            if not usual.longer:
                return masks.shared_mask_of(usual.tokens, size), ends
            return masks.shared_mask_of(usual.longer, size) & allowed(), ends
        mask = allowed()
        is_blind = not place.force_closed and len(refused) <= _BLIND_REDRAWS
        if is_blind and masks.count(mask) > _VETTED_TOKENS:
            return mask & ~masks.mask_of((token for token in refused if token >= 0), size), ends
        plan = place._replace(refused=(), answer_start=0), left, self._optional, self._room
        vetted = constraint.cache.get((constraint.number, *plan), lambda: self._vetted(mask, left))
        return vetted, ends

    def take(self, token: int, left: int) -> bool:
        """Advances by a sampled text token, or returns False if the token is refused."""
        try:
            if self.thinking or token == self._start_of_thinking():
                place = self._after_thought(token, left)
            else:
                place = self._after(token, left)
        except RecursionError:
            self.error = "The output is nested too deeply for its constraint."
            return True
        if place is None or (place.overdrawn and place.force_closed):
            self.refuse(token)
            return False
        self.place = place
        return True

    def take_stop(self, token: int, output: list[int]) -> bool:
        """Returns whether a stop token is accepted. In thinking, it needs whole calls before it."""
        if self.thinking and not self.constraint.ends_in_calls(output):
            self.refuse(token)
            return False
        return True

    def refuse(self, token: int) -> None:
        self.place = self.place._replace(refused=(*self.place.refused, token))

    @staticmethod
    def cut_at(place: Place, token: int) -> Place:
        """Returns the place to return to, given the first token that left too little room."""
        return place._replace(refused=(*place.refused, token), force_closed=True)

    def is_finished(self) -> bool:
        """Returns whether the output conforms, and nothing can follow it."""
        state, language = self.place.state, self.constraint.language
        return not (self.thinking or state is None or language.next_bytes(state))

    def may_be_decided(self) -> bool:
        """Returns whether fixed text or the end comes next, so that a mask may have one token."""
        if (state := self.place.state) is None or self.thinking:
            return False
        return self.is_finished() or bool(self.constraint.spelling.fixed[state])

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
        answer = "" if self.thinking else self.answer_text(output)
        if dropped > len(answer):  # The stop string begins in the thinking.
            return self.constraint.goal is None and self.constraint.term is not None
        return self.constraint.accepts(answer[: len(answer) - dropped])

    def answer_text(self, output: list[int]) -> str:
        """Returns the text that the constraint has held."""
        transcript = Transcript(self.constraint.vocabulary, skip_special=False)
        return transcript.extend(output[self.place.answer_start :])

    def _after_thought(self, token: int, left: int) -> Place | None:
        """Returns the position after a token of thinking, or None if the token must be refused."""
        assert self._thinking
        place, start, end = self.place, self._thinking.start, self._thinking.end
        done, marker = self._budget - left, self._thinking.spelled_end
        if place.forced:
            return place._replace(forced=place.forced[1:])
        if self.thinking and token == end[0] and (place.refused or not marker):
            return place._replace(refused=(), answer_start=done + len(end), forced=end[1:])
        thought = place.thought + self.constraint.vocabulary.pieces[token] if marker else b""
        if marker and marker in thought:
            if thought.partition(marker)[2].strip():
                return None
            return place._replace(refused=(), answer_start=done + 1, thought=b"")
        forced = () if self.thinking else start[1:]
        if not self.thinking:
            place = self._first._replace(may_think=False, force_closed=place.force_closed)
        room, needed = left - 1 - len(forced) - len(end), self._answer_tokens
        return place._replace(
            refused=(),
            overdrawn=needed is not None and room < needed,
            answer_start=None,
            forced=forced,
            thought=thought[-len(marker) :],
        )

    def _after(self, token: int, left: int) -> Place | None:
        """Returns the position after a token of the answer, or None if no ending follows it."""
        constraint, place = self.constraint, self.place
        language, piece = constraint.language, constraint.vocabulary.pieces[token]
        may_think = place.may_think and piece.isspace()
        if place.state is None:
            return place._replace(refused=(), may_think=may_think)
        state = constraint.after[place.state, token]
        answer, keys = state if place.answer is place.state else None, place.keys
        if place.answer and not answer:
            answer = constraint.after[place.answer, token]
            answer, keys = (None, None) if answer is NOTHING else (answer, keys)
        if keys is not None:
            keys = Keys() if constraint.is_in_prose(place.state) else keys
            if (keys := keys.after(piece)) is None:
                return None
        closing, overdrawn, shares = None, place.overdrawn, place.shares
        if self.closes and answer:
            planned = place.closing
            as_planned = bool(planned and planned[0] == token)
            # An overdrawn output's closing need not fit. It only shows that there is an ending.
            room = left - 1 + overdrawn * (len(planned or ()) + _FAR)
            closing = constraint.closer.closing(answer, room, planned, keys)
            if closing is None and planned and as_planned:
                closing = planned[1:]
            if closing is None and (overdrawn or planned is not None):
                if not constraint.closer.lacks_only_room(answer, left):
                    return None
                overdrawn = True
            elif closing is not None and not (as_planned or overdrawn):
                new = self._shares_for(token, left, len(closing))
                if new and (shares := new).choices:
                    overdrawn = new.tokens(constraint.reserve.later(answer, self._optional)) >= left
        if closing is None and language.length(state) == math.inf:
            return None
        # Whole calls and spans stay. Thinking is cut only if a call that must follow runs out.
        awaits_call = constraint.goal and not constraint.answer and not language.ends(state)
        if not (answer or awaits_call) or (constraint.has_prose and language.ends(state)):
            overdrawn = False
        kept = place.force_closed, place.answer_start
        return Place(state, answer, closing, (), overdrawn, *kept, shares, keys, (), may_think)

    def _shares_for(self, token: int, left: int, ending: int) -> Shares | None:
        """Returns the shares of later values if the token is free text near the token limit."""
        if not self._room.choices or left - ending > self._room.tokens + _FAR:
            return None
        reserve, state, shares = self.constraint.reserve, self.place.answer, self.place.shares
        assert state is not None
        if not reserve.is_free_text(state, self.constraint.vocabulary.pieces[token]):
            return None
        later = reserve.later(state, self._optional)
        return shares if shares and shares.choices == later.choices else Shares.of(later, left)

    def _vetted(self, mask: Mask, left: int) -> Mask:
        """Narrows `mask` to the tokens that `take` accepts.

        Of a large mask, it tries only single bytes and tokens that start as the closing does.
        """
        vocabulary, closing = self.constraint.vocabulary, self.place.closing or ()
        tokens = masks.tokens_of(mask)
        if len(tokens) > _VETTED_TOKENS:
            closes = vocabulary.first_bytes[tokens] == (
                vocabulary.first_bytes[closing[0]] if closing else -1
            )
            tokens = tokens[closes | (vocabulary.lengths[tokens] == 1)]
            tokens = tokens[np.argsort(vocabulary.lengths[tokens], kind="stable")[:_VETTED_TOKENS]]
        places = ((token, self._after(token, left)) for token in tokens.tolist())
        kept = (token for token, at in places if at and not (at.overdrawn and at.force_closed))
        return masks.mask_of([*kept, *closing[:1]], vocabulary.size)

    def _ask_backend(self, output: list[int]) -> Mask:
        return self._reader.allowed(output[self.place.answer_start or 0 :])
