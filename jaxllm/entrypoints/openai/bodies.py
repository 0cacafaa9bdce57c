"""Reads the body of a request in OpenAI's protocol."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import check_switch
from jaxllm.entrypoints.asks import Ask, Json, given
from jaxllm.errors import VLLMValidationError, invalid, unsupported

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
INPUTS = {CHAT: "messages", COMPLETIONS: "prompt", EMBEDDINGS: "input"}
# These keys change no result, so they are ignored.
_IDLE_KEYS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# These keys are accepted only with the value that asks for nothing.
_NEUTRAL: Json = {
    **{"modalities": ["text"], "verbosity": "medium", "suffix": "", "use_beam_search": False},
    **{"length_penalty": 1, "kv_transfer_params": {}, "vllm_xargs": {}},
}
_STREAM_SWITCHES = "include_usage", "continuous_usage_stats"
_ONLY_FOR = {"echo": COMPLETIONS, "tool_choice": CHAT}


@dataclasses.dataclass
class Form:
    """Holds what a body says about the form of its response."""

    url: str
    stream: bool = False
    include_usage: bool = False
    echo: bool = False
    only_echo: bool = False  # The body asks for no new token.
    return_token_ids: bool = False
    top_logprobs: int = 0
    encoding: str = "float"
    request_id: str = ""  # The client's own name for the response.
    include_reasoning: bool = True
    continuous_usage_stats: bool = False
    return_tokens_as_token_ids: bool = False
    parses: bool = True  # Whether a chat's message has its parts, or else all the text as content.
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)  # The body's key, by option.


def read_body(url: str, fields: Mapping[str, Any]) -> tuple[Ask, Form]:
    body = {key: value for key, value in given(fields).items() if key not in _IDLE_KEYS}
    neutral = _NEUTRAL | {"echo": False, "tool_choice": "auto"}
    for key in (key for key in neutral if _ONLY_FOR.get(key) != url):
        if (value := body.pop(key, neutral[key])) != neutral[key]:
            raise unsupported(key, value)
    if url != CHAT:
        body.pop("parallel_tool_calls", None)  # There are no tools.
    form = _form(url, body)
    if (needed := INPUTS[url]) not in body:
        raise VLLMValidationError(f"A body for {url} needs {needed!r}.", parameter=needed)
    inputs = body[needed]
    several = isinstance(inputs, list) and any(isinstance(each, str | list) for each in inputs)
    if url == EMBEDDINGS:
        del body[needed]
        return Ask(inputs if several else [inputs], options=body, embeds=True), form
    _translate_options(body, form)
    ask = Ask.of(body)
    ask.prompts = inputs if several and url != CHAT else ask.prompts
    return ask, form


def _form(url: str, body: Json) -> Form:
    """Takes the keys out of a body that concern only the response."""
    names = "stream", "echo", "return_token_ids", "return_tokens_as_token_ids"
    switches = {key: body.pop(key, False) for key in names}
    switches["include_reasoning"] = body.pop("include_reasoning", True)
    if not isinstance(options := body.pop("stream_options", {}), dict):
        raise invalid("stream_options", options, "be an object")
    for key in sorted(options.keys() - {*_STREAM_SWITCHES, "include_obfuscation"}):
        if options[key]:
            raise unsupported(key, options[key])
    switches |= {key: options.get(key) or False for key in _STREAM_SWITCHES}
    for key, value in switches.items():
        check_switch(key, value)
    if url == EMBEDDINGS and switches["stream"]:
        raise unsupported("stream", True, "Embeddings come whole.")
    if (encoding := body.pop("encoding_format", "float")) not in ("float", "base64"):
        raise invalid("encoding_format", encoding, "be 'float' or 'base64'")
    if not isinstance(name := body.pop("request_id", ""), str) or len(name) > 256:
        raise invalid("request_id", name, "be a string of up to 256 characters")
    return Form(url, encoding=encoding, request_id=name, **switches)


def _translate_options(body: Json, form: Form) -> None:
    """Gives OpenAI's options the names and meanings that `SamplingParams` has."""
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
        form.renamed["max_tokens"] = "max_completion_tokens"
    if constraint := _constraint(body.pop("response_format", {"type": "text"})):
        if "structured_outputs" in body:
            raise ValueError("It has both 'response_format' and 'structured_outputs'. Drop one.")
        body["structured_outputs"] = constraint
        form.renamed |= dict.fromkeys(["structured_outputs", *constraint], "response_format")
    if form.url == CHAT:
        wanted, form.top_logprobs = body.pop("logprobs", False), body.pop("top_logprobs", 0)
        if wanted:
            body["logprobs"], form.renamed["logprobs"] = form.top_logprobs, "top_logprobs"
        elif form.top_logprobs:
            raise invalid("logprobs", wanted, "be true to use top_logprobs")
        if form.top_logprobs == -1:
            form.top_logprobs = 2**31
    if form.echo:
        if "logprobs" in body and "prompt_logprobs" not in body:
            body["prompt_logprobs"], form.renamed["prompt_logprobs"] = body["logprobs"], "logprobs"
        if body.get("max_tokens") == 0:
            body["max_tokens"], form.only_echo = 1, True


def _constraint(response_format: Any) -> Json | None:
    """Translates OpenAI's `response_format` into the fields of `structured_outputs`."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": dict(described)}:
            return {"json": {} if described.get("schema") is None else described["schema"]}
    rule = "be of type 'text', 'json_object', or 'json_schema' with a key of that name"
    raise invalid("response_format", response_format, rule)
