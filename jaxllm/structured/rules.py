"""Combines a request's constraint, allowed ids, length limits and bad words into token masks."""

import dataclasses
from collections.abc import Mapping

from jaxllm.structured.backends.base import DeadEnd
from jaxllm.structured.constraint import Constraint
from jaxllm.structured.guide import Guide
from jaxllm.structured.masks import Mask, shared_mask_of
from jaxllm.structured.replies.reasoning import Thinking

# Maps a length, then an output's suffix of that length, to the tokens that would end a bad word.
Bans = Mapping[int, Mapping[tuple[int, ...], frozenset[int]]]


@dataclasses.dataclass(frozen=True, slots=True)
class Rules:
    """Holds everything that restricts which tokens a request may sample."""

    vocab_size: int
    stops: frozenset[int]  # EOS and the stop ids.
    unwanted: frozenset[int]  # Stop tokens that are allowed only when no other token is.
    min_tokens: int
    allowed: frozenset[int] | None
    bans: Bans
    constraint: Constraint | None
    close_on_length: bool
    avoided: frozenset[int]  # The tokens that `logit_bias` all but forbids.

    def guide(self, budget: int, thinking: Thinking | None = None) -> Guide | None:
        if self.constraint is None:
            return None
        return Guide(self.constraint, budget, self.close_on_length, thinking)

    def masks(
        self, guide: Guide | None, output: list[int], left: int, thinking: Thinking | None = None
    ) -> tuple[Mask | None, Mask | None]:
        """Returns the mask of tokens that may follow `output`, and that of the constraint alone.

        None stands for all tokens. Raises `DeadEnd` if no token may follow.
        """
        due = thinking.due(output) if thinking and (guide is None or guide.thinking) else None
        if due is not None:
            return self._mask(frozenset({due})), None
        early, banned = len(output) < self.min_tokens, self._banned(output)
        if guide is None and self.allowed is None and not early and not banned:
            return None, None
        stops, text, grammar, may_end = self.stops, ~self._mask(self.stops), None, True
        if guide:
            try:
                offered, may_end = guide.offer(
                    output, left, self.avoided | banned if banned else self.avoided
                )
            except (DeadEnd, RecursionError) as error:
                raise DeadEnd(f"The constraint cannot go on: {error}") from None
            text = text & offered
            grammar = text | self._mask(stops) if may_end else text
        if self.allowed is not None:
            text, stops = text & self._mask(self.allowed), stops & self.allowed
        if banned:
            text, stops = text & ~self._mask(banned), stops - banned
        mask = text | self._mask(stops - self.unwanted) if may_end and not early else text
        if mask.any():
            return mask, grammar
        if may_end and (stops or guide) and not (guide and guide.thinking):
            return self._mask(stops or self.stops), grammar
        raise DeadEnd(
            f"No token can continue the {'constraint' if guide else 'output'}. Check "
            "allowed_token_ids, stop_token_ids and bad_words, and that the tokenizer can spell it."
        )

    def _banned(self, output: list[int]) -> frozenset[int]:
        banned: frozenset[int] = frozenset()
        for length, endings in self.bans.items():
            if length <= len(output) and (
                more := endings.get(tuple(output[len(output) - length :]))
            ):
                banned = banned | more if banned else more
        return banned

    def _mask(self, tokens: frozenset[int]) -> Mask:
        return shared_mask_of(tokens, self.vocab_size)
