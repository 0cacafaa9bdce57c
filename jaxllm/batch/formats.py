"""Parses request lines and builds their results, in jaxllm's format and in OpenAI's."""

import base64
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from jaxllm.batch.scores import Json, OpenAiScores, finite, own_scores
from jaxllm.errors import invalid, unsupported
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

_CHAT, _COMPLETIONS, _EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_TEMPLATE_KEYS = "tools", "add_generation_prompt", "continue_final_message", "reasoning_effort"
_CONTROL_KEYS = {"chat_template", "tokenize", "truncation", "max_length", "padding"}
# These keys of OpenAI's change no result, so they are ignored.
_IDLE_KEYS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_options"),
)
# These keys of OpenAI's are accepted only with the value that asks for nothing.
_NEUTRAL = {
    "stream": False,
    "echo": False,
    "tool_choice": "auto",
    "modalities": ["text"],
    "verbosity": "medium",
}
_TOKENIZATION_KEYS = "truncate_prompt_tokens", "truncation_side", "add_special_tokens"
_NESTED = {
    "structured_outputs": StructuredOutputsParams,
    "repetition_detection": RepetitionDetectionParams,
}


@dataclasses.dataclass
class Ask:
    """Holds the request of one line. Its options have not been validated yet."""

    prompt: Any = None
    messages: Any = None
    template: Json = dataclasses.field(default_factory=dict)  # The chat template's variables.
    options: Json = dataclasses.field(default_factory=dict)  # Sampling or pooling options.
    embeds: bool = False
    tokenization: Json = dataclasses.field(init=False)
    adapter: Any = dataclasses.field(init=False)
    model: Any = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        options = self.options
        self.tokenization = {key: options.pop(key) for key in _TOKENIZATION_KEYS if key in options}
        self.adapter, self.model = options.pop("adapter", None), options.pop("model", None)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Ask":
        """Splits a line's fields into its prompt or messages, template variables and options."""
        options = dict(fields)
        prompt, messages, ids = (
            options.pop(k, None) for k in ("prompt", "messages", "prompt_token_ids")
        )
        if [prompt, messages, ids].count(None) != 2:
            raise ValueError("It needs exactly one of 'prompt', 'messages' and 'prompt_token_ids'.")
        if messages is None:
            return cls({"prompt_token_ids": ids} if prompt is None else prompt, options=options)
        template = {key: options.pop(key) for key in _TEMPLATE_KEYS if key in options}
        if not isinstance(keywords := options.pop("chat_template_kwargs", {}), dict):
            raise invalid("chat_template_kwargs", keywords, "be an object")
        for key in sorted(keywords.keys() & _CONTROL_KEYS):
            raise unsupported(key, keywords[key], "A line can set only the template's variables.")
        return cls(None, messages, template | keywords, options)


class OwnFormat:
    """Parses a line in jaxllm's own format, and builds its result.

    It keeps only the fields of the line that the result repeats.
    """

    def __init__(self, fields: Mapping[str, Any], index: int) -> None:
        self.head: Json = {"id": index if fields.get("id") is None else fields["id"]}
        if "metadata" in fields:
            self.head["metadata"] = fields["metadata"]

    def ask(self, fields: Mapping[str, Any]) -> Ask:
        return Ask.of({k: v for k, v in _given(fields).items() if k not in self.head})

    def failure(self, message: str, line: int) -> Json:
        error = {"line": line, "message": message}
        return self.head | {"text": None, "finish_reason": "error", "outputs": [], "error": error}

    def result(self, output: Any, model: str, scores: OpenAiScores) -> Json:
        first = output.outputs[0]
        result = self.head | {"text": first.text, "finish_reason": first.finish_reason}
        result["force_closed"] = first.force_closed
        result["outputs"] = list(map(_own_sample, output.outputs))
        result["prompt_tokens"] = len(output.prompt_token_ids)
        if output.prompt_logprobs is not None:
            result["prompt_logprobs"] = own_scores(output.prompt_logprobs)
        return result | {"error": None}


class OpenAiFormat(OwnFormat):
    """Parses a line in OpenAI's batch format, and builds its result."""

    def __init__(self, fields: Mapping[str, Any], index: int) -> None:
        name = _given(fields).get("custom_id", fields.get("id"))
        self.head = dict.fromkeys(("id", "custom_id"), index if name is None else name)
        self._url, self._name, self._top = fields.get("url"), f"batch-{index}", 0
        self._encoding = "float"

    def ask(self, fields: Mapping[str, Any]) -> Ask:
        if self._url not in (urls := (_CHAT, _COMPLETIONS, _EMBEDDINGS)):
            raise invalid("url", self._url, f"be one of {urls}")
        if fields.get("method") not in ("POST", None):
            raise invalid("method", fields["method"], "be 'POST'")
        if not isinstance(fields.get("body"), dict):
            raise invalid("body", fields.get("body"), "be an object")
        if fields.get("adapter") is not None:
            raise invalid("adapter", fields["adapter"], "be inside the body")
        body = {
            key: value for key, value in _given(fields["body"]).items() if key not in _IDLE_KEYS
        }
        for key, neutral in _NEUTRAL.items():
            if (value := body.pop(key, neutral)) != neutral:
                raise unsupported(key, value)
        if body.pop("parallel_tool_calls", True) is not True and body.get("tools"):
            raise unsupported("parallel_tool_calls", False, "Tool calls stay as text.")
        if (encoding := body.pop("encoding_format", "float")) not in ("float", "base64"):
            raise invalid("encoding_format", encoding, "be 'float' or 'base64'")
        self._encoding = encoding
        if (
            needed := {_CHAT: "messages", _EMBEDDINGS: "input"}.get(self._url, "prompt")
        ) not in body:
            raise ValueError(f"A body for {self._url} needs {needed!r}.")
        if isinstance(given := body[needed], list) and needed != "messages":
            if len(given) == 1 and isinstance(given[0], str | list):
                [body[needed]] = given
            elif any(isinstance(each, str | list) for each in given):
                raise unsupported(needed, given, "Give each a line of its own.")
        if self._url == _EMBEDDINGS:
            return Ask(body.pop("input"), options=body, embeds=True)
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")
        if constraint := _constraint(body.pop("response_format", {"type": "text"})):
            if "structured_outputs" in body:
                raise ValueError(
                    "It has both 'response_format' and 'structured_outputs'. Drop one."
                )
            body["structured_outputs"] = constraint
        if self._url == _CHAT:
            wanted, self._top = body.pop("logprobs", False), body.pop("top_logprobs", 0)
            if wanted:
                body["logprobs"] = self._top
            elif self._top:
                raise invalid("logprobs", wanted, "be true to use top_logprobs")
        return Ask.of(body)

    def failure(self, message: str, line: int) -> Json:
        error = {"code": "invalid_request", "line": line, "message": message}
        return self.head | {"response": None, "error": error}

    def result(self, output: Any, model: str, scores: OpenAiScores) -> Json:
        read = len(output.prompt_token_ids)
        usage = {"prompt_tokens": read, "total_tokens": read}
        if self._url == _EMBEDDINGS:
            vector = output.outputs.data.astype("<f4")
            written = (
                vector.tolist() if self._encoding == "float" else base64.b64encode(vector).decode()
            )
            data = {"object": "embedding", "index": 0, "embedding": written}
            body: Json = {"object": "list", "data": [data]}
        else:
            written = sum(len(sample.token_ids) for sample in output.outputs)
            usage |= {"completion_tokens": written, "total_tokens": read + written}
            body = self._completion(output, scores)
        body |= {"model": model, "usage": usage}
        response = {"status_code": 200, "request_id": self._name, "body": body}
        return self.head | {"response": response, "error": None}

    def _completion(self, output: RequestOutput, scores: OpenAiScores) -> Json:
        chat, choices = self._url == _CHAT, []
        for sample in output.outputs:
            choice: Json = {"index": sample.index, "finish_reason": sample.finish_reason}
            if chat:
                choice["message"] = {"role": "assistant", "content": sample.text}
            else:
                choice["text"] = sample.text
            choice |= {"logprobs": None, "force_closed": sample.force_closed}
            if sample.logprobs is not None:
                choice["logprobs"] = scores.chat(sample, self._top) if chat else scores.text(sample)
            choices.append(choice)
        kind = "chat.completion" if chat else "text_completion"
        body = {"id": self._name, "object": kind, "created": int(time.time()), "choices": choices}
        if output.prompt_logprobs is not None:
            body["prompt_logprobs"] = own_scores(output.prompt_logprobs)
        return body


def format_of(fields: Mapping[str, Any], index: int) -> OwnFormat:
    """Returns OpenAI's format if a line has `custom_id`, `url` or `body`, or else jaxllm's."""
    theirs = not _given(fields).keys().isdisjoint({"custom_id", "url", "body"})
    return (OpenAiFormat if theirs else OwnFormat)(fields, index)


def sampling_params(options: Mapping[str, Any]) -> SamplingParams:
    """Builds `SamplingParams` from options in JSON form, where nested params are dicts."""
    nested = {n: kind(**options[n]) for n, kind in _NESTED.items() if type(options.get(n)) is dict}
    return SamplingParams(**{**options, **nested}, output_kind=RequestOutputKind.FINAL_ONLY)


def _given(fields: Mapping[str, Any]) -> Json:
    """Drops null fields, and turns whole floats into integers.

    A table saved as JSON has null in each gap, and floats for the integers of that column.
    """
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in fields.items()
        if value is not None
    }


def _constraint(response_format: Any) -> Json | None:
    """Translates OpenAI's `response_format` into the fields of `structured_outputs`."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json": schema}
    rule = "be of type 'text', 'json_object', or 'json_schema' with a schema"
    raise invalid("response_format", response_format, rule)


def _own_sample(sample: CompletionOutput) -> Json:
    names = "text", "token_ids", "finish_reason", "stop_reason", "force_closed"
    fields = {name: getattr(sample, name) for name in names}
    if sample.logprobs is not None:
        fields["cumulative_logprob"] = finite(sample.cumulative_logprob or 0)
        fields["logprobs"] = own_scores(sample.logprobs)
    return fields
