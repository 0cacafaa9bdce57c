"""What requests return, under vLLM's names."""

import dataclasses
from typing import Any

from jaxllm.logprobs import Logprob
from jaxllm.lora.request import LoRARequest

__all__ = ["CompletionOutput", "RequestOutput"]


@dataclasses.dataclass
class CompletionOutput:
    """One sample of a request."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # "stop" or "length"; None while it runs.
    stop_reason: int | str | None = None  # The stop id or string; None for the tokenizer's EOS.
    lora_request: LoRARequest | None = None
    sampling_mask: Any = dataclasses.field(default=None, repr=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclasses.dataclass
class RequestOutput:
    """A request's prompt and its samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: Any = None
    lora_request: LoRARequest | None = None
    encoder_prompt: str | None = dataclasses.field(default=None, repr=False)
    encoder_prompt_token_ids: list[int] | None = dataclasses.field(default=None, repr=False)
    num_cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
