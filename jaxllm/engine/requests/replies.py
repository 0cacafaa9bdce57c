"""Defines what the engine needs to know of a request that answers a conversation."""

from collections.abc import Mapping
from typing import Protocol

from jaxllm.outputs import RequestOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.structured.replies.reply_formats import Calls


class Reply(Protocol):
    """Says which tool calls a reply is held to, and parses it. `ChatProcessor` makes these."""

    def calls(self, params: SamplingParams) -> Calls | None: ...

    def markers(self, params: SamplingParams) -> Mapping[int, str]:
        """Returns the special tokens that the parser needs, and that `text` may lack."""

    def parse(self, params: SamplingParams, output: RequestOutput) -> None:
        """Fills in a final output's parsed fields."""


def is_constrained(params: SamplingParams, calls: Calls | None) -> bool:
    """Returns whether an answer is constrained. A reply that must call tools has no answer."""
    must_call = calls and calls.required
    return bool(params.structured_outputs or params.guided_decoding) and not must_call


def thinking_budget(params: SamplingParams) -> int | None:
    return None if params.thinking_token_budget == -1 else params.thinking_token_budget
