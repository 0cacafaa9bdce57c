"""What a line asks for and how its result is written: jaxllm's own lines, and OpenAI's."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.errors import invalid, unsupported
from jaxllm.logprobs import Position
from jaxllm.outputs import CompletionOutput, RequestOutput

Json = dict[str, Any]

_CHAT, _COMPLETIONS, _EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_TEMPLATE_KEYS = "tools", "add_generation_prompt", "continue_final_message"
_CONTROL_KEYS = {"chat_template", "tokenize", "truncation", "max_length", "padding"}
# Of OpenAI's: those that change no result, and the values of others that ask for nothing.
_IDLE_KEYS = "model", "user", "metadata", "store", "service_tier", "prompt_cache_key"
_NEUTRAL = {
    "stream": False,
    "echo": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "encoding_format": "float",
}


@dataclasses.dataclass
class Ask:
    """A line's request. Its options have yet to be checked."""

    prompt: Any = None
    messages: Any = None
    template: Json = dataclasses.field(default_factory=dict)  # For the chat template.
    options: Json = dataclasses.field(default_factory=dict)  # Of the params.
    embeds: bool = False

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Ask":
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
    """It keeps of its line only what the result repeats."""

    def __init__(self, fields: Mapping[str, Any], index: int) -> None:
        self.head: Json = {"id": index if fields.get("id") is None else fields["id"]}
        if "metadata" in fields:
            self.head["metadata"] = fields["metadata"]

    def ask(self, fields: Mapping[str, Any]) -> Ask:
        return Ask.of({k: v for k, v in _given(fields).items() if k not in self.head})

    def failure(self, message: str, line: int) -> Json:
        error = {"line": line, "message": message}
        return self.head | {"text": None, "finish_reason": "error", "outputs": [], "error": error}

    def result(self, output: Any, model: str) -> Json:
        first = output.outputs[0]
        result = self.head | {"text": first.text, "finish_reason": first.finish_reason}
        result["outputs"] = list(map(_own_sample, output.outputs))
        result["prompt_tokens"] = len(output.prompt_token_ids)
        if output.prompt_logprobs is not None:
            result["prompt_logprobs"] = _own_scores(output.prompt_logprobs)
        return result | {"error": None}


class OpenAiFormat(OwnFormat):
    def __init__(self, fields: Mapping[str, Any], index: int) -> None:
        name = _given(fields).get("custom_id", fields.get("id"))
        self.head = dict.fromkeys(("id", "custom_id"), index if name is None else name)
        self._url, self._name, self._top = fields.get("url"), f"batch-{index}", 0

    def ask(self, fields: Mapping[str, Any]) -> Ask:
        if self._url not in (urls := (_CHAT, _COMPLETIONS, _EMBEDDINGS)):
            raise invalid("url", self._url, f"be one of {urls}")
        if fields.get("method") not in ("POST", None):
            raise invalid("method", fields["method"], "be 'POST'")
        if not isinstance(fields.get("body"), dict):
            raise invalid("body", fields.get("body"), "be an object")
        body = {
            key: value for key, value in _given(fields["body"]).items() if key not in _IDLE_KEYS
        }
        for key, neutral in _NEUTRAL.items():
            if (value := body.pop(key, neutral)) != neutral:
                raise unsupported(key, value)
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

    def result(self, output: Any, model: str) -> Json:
        read = len(output.prompt_token_ids)
        usage = {"prompt_tokens": read, "total_tokens": read}
        if self._url == _EMBEDDINGS:
            data = {"object": "embedding", "index": 0, "embedding": output.outputs.data.tolist()}
            body: Json = {"object": "list", "data": [data]}
        else:
            written = sum(len(sample.token_ids) for sample in output.outputs)
            usage |= {"completion_tokens": written, "total_tokens": read + written}
            body = self._completion(output)
        body |= {"model": model, "usage": usage}
        response = {"status_code": 200, "request_id": self._name, "body": body}
        return self.head | {"response": response, "error": None}

    def _completion(self, output: RequestOutput) -> Json:
        chat, choices = self._url == _CHAT, []
        for sample in output.outputs:
            choice: Json = {"index": sample.index, "finish_reason": sample.finish_reason}
            if chat:
                choice["message"] = {"role": "assistant", "content": sample.text}
            else:
                choice["text"] = sample.text
            choice["logprobs"] = None
            if sample.logprobs is not None:
                choice["logprobs"] = (
                    _chat_scores(sample, self._top) if chat else _text_scores(sample)
                )
            choices.append(choice)
        kind = "chat.completion" if chat else "text_completion"
        body = {"id": self._name, "object": kind, "created": int(time.time()), "choices": choices}
        if output.prompt_logprobs is not None:
            body["prompt_logprobs"] = _own_scores(output.prompt_logprobs)
        return body


def format_of(fields: Mapping[str, Any], index: int) -> OwnFormat:
    theirs = not _given(fields).keys().isdisjoint({"custom_id", "url", "body"})
    return (OpenAiFormat if theirs else OwnFormat)(fields, index)


def _given(fields: Mapping[str, Any]) -> Json:
    """A table saved as JSON has null in each gap, and floats for the integers of that column."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in fields.items()
        if value is not None
    }


def _constraint(response_format: Any) -> Json | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json": schema}
    rule = "be of type 'text', 'json_object', or 'json_schema' with a schema"
    raise invalid("response_format", response_format, rule)


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _own_sample(sample: CompletionOutput) -> Json:
    names = "text", "token_ids", "finish_reason", "stop_reason"
    fields = {name: getattr(sample, name) for name in names}
    if sample.logprobs is not None:
        fields["cumulative_logprob"] = _finite(sample.cumulative_logprob or 0)
        fields["logprobs"] = _own_scores(sample.logprobs)
    return fields


def _own_scores(positions: Sequence[Position | None]) -> list[Json | None]:
    return [
        None
        if position is None
        else {
            str(token): {
                "logprob": _finite(score.logprob),
                "rank": score.rank,
                "decoded_token": score.decoded_token,
            }
            for token, score in position.items()
        }
        for position in positions
    ]


def _chat_scores(sample: CompletionOutput, top: int) -> Json:
    def entry(score: Any) -> Json:
        text = score.decoded_token or ""
        return {"token": text, "logprob": _finite(score.logprob), "bytes": list(text.encode())}

    content = []
    for token, position in zip(sample.token_ids, sample.logprobs or (), strict=True):
        best = sorted(position.values(), key=lambda score: -score.logprob)[:top]
        content.append(entry(position[token]) | {"top_logprobs": list(map(entry, best))})
    return {"content": content}


def _text_scores(sample: CompletionOutput) -> Json:
    positions = sample.logprobs or ()
    chosen = [position[token] for token, position in zip(sample.token_ids, positions, strict=True)]
    return {
        "tokens": [score.decoded_token for score in chosen],
        "token_logprobs": [_finite(score.logprob) for score in chosen],
        "top_logprobs": [
            {score.decoded_token: _finite(score.logprob) for score in position.values()}
            for position in positions
        ],
    }
