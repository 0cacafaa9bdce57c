"""Reads a request in JSON: a line of a batch file, or the body of a request to the server."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm.errors import NEEDS_DTYPE, invalid, unsupported
from jaxllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

Json = dict[str, Any]
BAD_REQUEST = ValueError, TypeError, OverflowError, RecursionError  # What odd JSON can cause.

_TEMPLATE_KEYS = (
    *("tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message"),
)
# These would steer transformers, and are no variables of the template.
_CONTROL_KEYS = {
    *("chat_template", "tokenize", "truncation", "max_length", "padding", "conversation"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}
_TOKENIZATION_KEYS = "truncate_prompt_tokens", "truncation_side", "add_special_tokens"
# Errors that blame one of these settings have advice that only the engine's owner could follow.
OWNERS_SETTINGS = {
    "skip_tokenizer_init": "This engine has no tokenizer. Send token ids as 'prompt'.",
    "enable_prompt_embeds": "This engine takes no prompt_embeds. Send text or token ids.",
    "enable_mm_embeds": "This engine takes no image_embeds. Send the picture.",
    "enable_in_reasoning": "This engine takes no thinking_token_budget beside a constraint.",
    "task": "This model cannot do that. A classifier takes /classify, and others /v1/embeddings.",
    "num_labels": "This model has several labels, so it gives no one score. Use /classify.",
    "enable_lora": "This engine takes no adapters. It would need --enable-lora.",
    "pooling_type": "This engine gives no embedding of a whole text.",
}
_NESTED = {
    "structured_outputs": StructuredOutputsParams,
    "repetition_detection": RepetitionDetectionParams,
}


@dataclasses.dataclass
class Ask:
    """Holds one request. Its options have not been validated yet."""

    prompts: list[Any] = dataclasses.field(default_factory=list)  # Empty for a conversation.
    messages: Any = None
    template: Json = dataclasses.field(default_factory=dict)  # The chat template's variables.
    options: Json = dataclasses.field(default_factory=dict)  # Sampling or pooling options.
    task: str = "generate"  # Or else "embed", "classify" or "score".
    tool_choice: Any = None
    parallel_tool_calls: Any = True
    labels: Any = None  # If set, these texts are scored, and nothing is sampled.
    queries: list[Any] = dataclasses.field(default_factory=list)  # To score the prompts against.
    tokenization: Json = dataclasses.field(init=False)
    adapter: Any = dataclasses.field(init=False)
    model: Any = dataclasses.field(init=False)
    priority: Any = dataclasses.field(init=False)
    cache_salt: Any = dataclasses.field(init=False)
    mm_processor_kwargs: Any = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        options = self.options
        self.tokenization = {key: options.pop(key) for key in _TOKENIZATION_KEYS if key in options}
        self.adapter, self.model = options.pop("adapter", None), options.pop("model", None)
        self.priority, self.cache_salt = options.pop("priority", 0), options.pop("cache_salt", None)
        self.mm_processor_kwargs = options.pop("mm_processor_kwargs", None)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Ask":
        """Splits fields into the prompt or messages, the template's variables and the options."""
        options = dict(fields)
        prompt, messages, ids = (
            options.pop(k, None) for k in ("prompt", "messages", "prompt_token_ids")
        )
        if [prompt, messages, ids].count(None) != 2:
            raise ValueError("It needs exactly one of 'prompt', 'messages' and 'prompt_token_ids'.")
        if messages is None:
            return cls([{"prompt_token_ids": ids} if prompt is None else prompt], options=options)
        template = {key: options.pop(key) for key in _TEMPLATE_KEYS if key in options}
        if not isinstance(keywords := options.pop("chat_template_kwargs", {}), dict):
            raise invalid("chat_template_kwargs", keywords, "be an object")
        for key in sorted(keywords.keys() & _CONTROL_KEYS):
            raise unsupported(
                key, keywords[key], "A request can set only the template's variables."
            )
        calls = options.pop("tool_choice", None), options.pop("parallel_tool_calls", True)
        return cls([], messages, template | keywords, options, "generate", *calls)


def conversation(prompt: str | None, system_prompt: str | None) -> list[Json]:
    """Returns the messages that begin a conversation, leaving out whichever is None."""
    turns = {"system": system_prompt, "user": prompt}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]


def given(fields: Mapping[str, Any]) -> Json:
    """Drops null fields, and turns whole floats into integers.

    A table saved as JSON has null in each gap, and floats for the integers of that column.
    """
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in fields.items()
        if value is not None
    }


def sampling_params(
    options: Mapping[str, Any], output_kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY
) -> SamplingParams:
    """Builds `SamplingParams` from options in JSON form, where nested params are dicts."""
    nested = {n: kind(**options[n]) for n, kind in _NESTED.items() if type(options.get(n)) is dict}
    return SamplingParams(**{**options, **nested}, output_kind=output_kind)


def problem_of(error: Exception) -> str:
    """Returns an error's message for the writer of a request in JSON, who has no Python."""
    if isinstance(error, RecursionError):
        return "It is nested too deeply. Flatten it."
    message = getattr(error, "in_json", None) or getattr(error, "problem", None) or str(error)
    index = getattr(error, "index", 0)
    if (key := getattr(error, "parameter", None)) in OWNERS_SETTINGS:
        message = OWNERS_SETTINGS[key]
    return f"Prompt at index {index}: {message}" if index else message


def failure_of(output: Any) -> str:
    """Returns why a request failed while it ran, without advice for the engine's owner."""
    return str(output.error).split(NEEDS_DTYPE)[0].strip()
