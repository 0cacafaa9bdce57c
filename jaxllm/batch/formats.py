"""Parses request lines and builds their results, in jaxllm's format and in OpenAI's."""

from collections.abc import Mapping
from typing import Any

from jaxllm.batch.cells import as_json
from jaxllm.entrypoints.asks import Ask, Json, given
from jaxllm.entrypoints.openai.bodies import EMBEDDINGS, INPUTS, OPENAI_URLS, RESPONSES, read_body
from jaxllm.entrypoints.openai.choices import ChoicesWriter
from jaxllm.entrypoints.openai.pooled import pooled_body
from jaxllm.entrypoints.openai.responses_output import ResponsesWriter, as_choice
from jaxllm.entrypoints.openai.scores import OpenAiScores, finite, own_scores
from jaxllm.errors import invalid, unsupported
from jaxllm.outputs import CompletionOutput, SelectionOutput

_PARTS = "reasoning", "content", "tool_calls", "parse_error"


class OwnFormat:
    """Parses a line in jaxllm's own format, and builds its result.

    It keeps only the fields of the line that the result repeats.
    """

    def __init__(self, fields: Mapping[str, Any], index: int) -> None:
        self.head: Json = {"id": index if fields.get("id") is None else fields["id"]}
        if "metadata" in fields:
            self.head["metadata"] = fields["metadata"]

    def ask(self, fields: Mapping[str, Any], parses: bool) -> Ask:
        """Reads the request. Without `parses`, an OpenAI line must ask for its reply's parts."""
        own = {key: value for key, value in given(fields).items() if key not in self.head}
        labels, ask = own.pop("labels", None), Ask.of(own)
        ask.labels = labels
        return ask

    def failure(self, message: str, line: int, code: str | None = None) -> Json:
        error = {"line": line, "message": message} | ({"code": code} if code else {})
        return self.head | {"text": None, "finish_reason": "error", "outputs": [], "error": error}

    def result(self, output: Any, model: str, scores: OpenAiScores) -> Json:
        if isinstance(output, SelectionOutput):
            result = self.head | {n: getattr(output, n) for n in ("label", "labels", "probs")}
            result["logprobs"] = list(map(finite, output.logprobs))
            return result | {"prompt_tokens": len(output.prompt_token_ids), "error": None}
        first = output.outputs[0]
        result = self.head | {"text": first.text, "finish_reason": first.finish_reason}
        result |= {"force_closed": first.force_closed, **_parts(first)}
        result["outputs"] = list(map(_own_sample, output.outputs))
        result["prompt_tokens"] = len(output.prompt_token_ids)
        if output.prompt_logprobs is not None:
            result["prompt_logprobs"] = own_scores(output.prompt_logprobs)
        return result | {"error": None}


class OpenAiFormat(OwnFormat):
    """Parses a line in OpenAI's batch format, and builds its result."""

    def __init__(self, fields: Mapping[str, Any], index: int) -> None:
        name = given(fields).get("custom_id", fields.get("id"))
        self.head = dict.fromkeys(("id", "custom_id"), index if name is None else name)
        self._name = f"batch-{index}"

    def ask(self, fields: Mapping[str, Any], parses: bool) -> Ask:
        if (url := fields.get("url")) not in OPENAI_URLS:
            raise invalid("url", url, f"be one of {OPENAI_URLS}")
        if fields.get("method") not in ("POST", None):
            raise invalid("method", fields["method"], "be 'POST'")
        if not isinstance(fields.get("body"), dict):
            raise invalid("body", fields.get("body"), "be an object")
        if fields.get("adapter") is not None:
            raise invalid("adapter", fields["adapter"], "be inside the body")
        ask, self._form = read_body(url, fields["body"])
        if self._form.stream:
            raise unsupported("stream", True)
        if ask.prompts[1:]:
            raise unsupported(INPUTS[url], ask.prompts, "Give each a line of its own.")
        self._form.parses = parses or ask.tool_choice is not None or not ask.parallel_tool_calls
        return ask

    def failure(self, message: str, line: int, code: str | None = None) -> Json:
        error = {"code": code or "invalid_request", "line": line, "message": message}
        return self.head | {"response": None, "error": error}

    def result(self, output: Any, model: str, scores: OpenAiScores) -> Json:
        if self._form.url == EMBEDDINGS:
            body = pooled_body(self._form, self._name, model, [output])
        else:
            writer = ResponsesWriter if self._form.url == RESPONSES else ChoicesWriter
            body = writer(self._form, self._name, model, scores).whole([output])
        response = {"status_code": 200, "request_id": self._name, "body": body}
        return self.head | {"response": response, "error": None}


def format_of(fields: Mapping[str, Any], index: int) -> OwnFormat:
    """Returns OpenAI's format if a line has `custom_id`, `url` or `body`, or else jaxllm's."""
    theirs = not given(fields).keys().isdisjoint({"custom_id", "url", "body"})
    return (OpenAiFormat if theirs else OwnFormat)(fields, index)


def choices_of(body: Json) -> list[Json]:
    """Returns the samples in the body of an OpenAI line's result, in the form of choices."""
    return [as_choice(body)] if body.get("object") == "response" else body.get("choices", [])


def _parts(sample: CompletionOutput) -> Json:
    names = _PARTS if sample.content is not None else _PARTS[-1:] if sample.parse_error else ()
    parts = {name: getattr(sample, name) for name in names}
    return parts if (parsed := sample.parsed) is None else parts | {"parsed": as_json(parsed)}


def _own_sample(sample: CompletionOutput) -> Json:
    names = "text", "token_ids", "finish_reason", "stop_reason", "force_closed"
    fields = {name: getattr(sample, name) for name in names} | _parts(sample)
    if sample.logprobs is not None:
        fields["cumulative_logprob"] = finite(sample.cumulative_logprob or 0)
        fields["logprobs"] = own_scores(sample.logprobs)
    return fields
