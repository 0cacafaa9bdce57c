"""What edits a request's logits: its constraint, allowed ids, minimum length and bias."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from jaxllm.structured.backends.base import DeadEnd
from jaxllm.structured.constraint import Constraint, Guide
from jaxllm.structured.masks import Mask, shared_mask_of


@dataclasses.dataclass(frozen=True, slots=True)
class Rules:
    vocab_size: int
    stops: frozenset[int]  # EOS and the stop ids.
    unwanted: frozenset[int]  # Stops that serve only when a constraint has nothing else left.
    min_tokens: int
    allowed: frozenset[int] | None
    bias_tokens: NDArray[np.int32]  # [entries]
    bias_values: NDArray[np.float32]  # [entries]
    constraint: Constraint | None
    close_on_length: bool

    def guide(self, budget: int) -> Guide | None:
        return Guide(self.constraint, budget, self.close_on_length) if self.constraint else None

    def mask(self, guide: Guide | None, output: list[int], left: int) -> Mask | None:
        """The tokens that may follow `output`; None for all. A dead end sets `guide.error`."""
        early = len(output) < self.min_tokens
        if guide is None and self.allowed is None and not early:
            return None
        try:
            mask, may_end = guide.offer(output, left) if guide else (~self._mask(self.stops), True)
        except (DeadEnd, RecursionError) as error:
            assert guide is not None
            guide.error = f"The constraint cannot go on: {error}"
            return None
        stops = self.stops
        if self.allowed is not None:
            mask, stops = mask & self._mask(self.allowed), stops & self.allowed
        mask = mask & ~self._mask(self.stops)
        if may_end and not early:
            mask |= self._mask(stops - self.unwanted)
        if mask.any():
            return mask
        if may_end:
            return self._mask(stops or self.stops)
        assert guide is not None
        guide.error = (
            "No token can continue the constraint. Check allowed_token_ids and stop_token_ids, "
            "and that the tokenizer can spell it."
        )
        return None

    def _mask(self, tokens: frozenset[int]) -> Mask:
        return shared_mask_of(tokens, self.vocab_size)
