"""Finds where a thinking model's answer begins."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxllm.errors import invalid

PARSERS = ("qwen3", "deepseek_r1")  # vLLM's names. Both families think between the same markers.
_START, _END = "<think>", "</think>"


@dataclasses.dataclass(frozen=True)
class Reasoning:
    """Holds the token ids that open and close a model's thinking."""

    end: int  # The id of `</think>`.
    openers: frozenset[int]  # After `<think>`, or after the end of a turn, thinking is open again.

    @classmethod
    def of(cls, parser: str, tokenizer: Any, eos_ids: Collection[int]) -> "Reasoning":
        start, end = map(tokenizer.backend_tokenizer.token_to_id, (_START, _END))
        if end is None:
            raise invalid("reasoning_parser", parser, f"be unset for a tokenizer without {_END}")
        return cls(end, frozenset({start, *eos_ids} - {None}))

    def has_ended(self, prompt: Sequence[int]) -> bool:
        """Returns whether the prompt has closed the thinking of the turn that it continues."""
        markers = (t for t in reversed(prompt) if t == self.end or t in self.openers)
        return next(markers, None) == self.end
