"""Defines what the params of a conversation hold beyond `SamplingParams`."""

from collections.abc import Callable, Mapping

from jaxllm.outputs import RequestOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.structured.reply_formats import Calls


class ReplyParams(SamplingParams):
    """The params of a reply, whose tool calls may be held to their schemas, and which is parsed."""

    calls: Calls | None
    markers: Mapping[int, str]  # The special tokens that a parser needs, and `text` may lack.
    parse: Callable[[RequestOutput], None]  # It fills in a final output's parsed fields.


def calls_of(params: SamplingParams) -> Calls | None:
    return params.calls if isinstance(params, ReplyParams) else None


def is_constrained(params: SamplingParams) -> bool:
    """Returns whether an answer is constrained. A reply that must call tools has no answer."""
    calls = calls_of(params)
    return bool(params.structured_outputs or params.guided_decoding) and not (
        calls and calls.required
    )


def thinking_budget(params: SamplingParams) -> int | None:
    return None if params.thinking_token_budget == -1 else params.thinking_token_budget
