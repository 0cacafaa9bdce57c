"""Reads the body of a request in OpenAI's protocol, or in vLLM's additions to it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import check_integer, check_switch
from jaxllm.entrypoints.asks import Ask, Json, given
from jaxllm.entrypoints.openai import responses_input
from jaxllm.errors import VLLMValidationError, invalid, unsupported

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES, CLASSIFY, SCORE, RERANK = "/v1/responses", "/classify", "/score", "/rerank"
OPENAI_URLS = CHAT, RESPONSES, COMPLETIONS, EMBEDDINGS
ALIASES = {"/v1/score": SCORE, "/v1/rerank": RERANK, "/v2/rerank": RERANK}
# The key under which each route's body has its prompts.
INPUTS = {CHAT: "messages", RESPONSES: "input", COMPLETIONS: "prompt", EMBEDDINGS: "input"}
INPUTS |= {CLASSIFY: "input", SCORE: "documents", RERANK: "documents"}
POOLING_TASKS = {EMBEDDINGS: "embed", CLASSIFY: "classify", SCORE: "score", RERANK: "score"}
# vLLM takes any of these names for the queries and the documents.
_PAIR_KEYS = {
    SCORE: [
        ("queries", "documents"),
        ("queries", "items"),
        ("text_1", "text_2"),
        ("data_1", "data_2"),
    ],
    RERANK: [("query", "documents")],
}
# These keys change no result, so they are ignored.
_IDLE_KEYS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# These keys are accepted only with the value that asks for nothing.
_NEUTRAL: Json = {
    **{"modalities": ["text"], "verbosity": "medium", "suffix": "", "use_beam_search": False},
    **{"length_penalty": 1, "kv_transfer_params": {}, "vllm_xargs": {}},
    **{"max_tokens_per_query": 0, "max_tokens_per_doc": 0},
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
    input_key: str = ""  # The body's key for its prompts, if that is not the route's usual one.
    query_key: str = ""  # Its key for the queries of a score or a ranking.
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)  # The body's key, by option.
    repeated: Json = dataclasses.field(default_factory=dict)  # What /v1/responses sends back.
    seals_reasoning: bool = False  # Whether its reasoning items have an `encrypted_content`.
    top_n: int = 0  # How many documents a ranking keeps, or 0 for all.
    documents: list[str] | None = None  # The texts that a ranking repeats.


def effective(fields: Mapping[str, Any]) -> Json:
    """Returns the keys of a body that are given and can change its result."""
    return {key: value for key, value in given(fields).items() if key not in _IDLE_KEYS}


def read_body(url: str, fields: Mapping[str, Any]) -> tuple[Ask, Form]:
    if url == RESPONSES:
        return _read_responses(given(fields))
    body = effective(fields)
    neutral = _NEUTRAL | {"echo": False, "tool_choice": "auto"}
    for key in (key for key in neutral if _ONLY_FOR.get(key) != url):
        if (value := body.pop(key, neutral[key])) != neutral[key]:
            raise unsupported(key, value)
    if url != CHAT:
        body.pop("parallel_tool_calls", None)  # There are no tools.
    form = _form(url, body)
    if url in _PAIR_KEYS:
        return _read_pairs(body, form), form
    if (needed := INPUTS[url]) not in body:
        raise VLLMValidationError(f"A body for {url} needs {needed!r}.", parameter=needed)
    inputs = body[needed]
    several = isinstance(inputs, list) and any(isinstance(each, str | list) for each in inputs)
    if url in POOLING_TASKS:
        del body[needed]
        return Ask(inputs if several else [inputs], options=body, task=POOLING_TASKS[url]), form
    _translate_options(body, form)
    ask = Ask.of(body)
    ask.prompts = inputs if several and url != CHAT else ask.prompts
    return ask, form


def _read_responses(fields: Json) -> tuple[Ask, Form]:
    """Reads a body for /v1/responses as the body of a chat that asks for the same."""
    ask, form = read_body(CHAT, responses_input.as_chat(fields))
    form.url, form.repeated = RESPONSES, responses_input.repeated(fields)
    form.seals_reasoning = responses_input.SEALED in fields.get("include", ())
    names = responses_input.RENAMED
    form.renamed = names | {option: names.get(key, key) for option, key in form.renamed.items()}
    return ask, form


def _read_pairs(body: Json, form: Form) -> Ask:
    """Reads a body that scores documents against one query, or against one each."""
    choices = _PAIR_KEYS[form.url]
    keys = next((pair for pair in choices if body.keys() >= {*pair}), None)
    if keys is None:
        first, second = choices[0]
        message = f"A body for {form.url} needs {first!r} and {second!r}."
        raise VLLMValidationError(message, parameter=second if first in body else first)
    queries, documents = (_texts(key, body.pop(key)) for key in keys)
    if len(queries) not in (1, len(documents)) or (form.url == RERANK and queries[1:]):
        each = f", or one for each of the {len(documents)} in {keys[1]}" * (form.url == SCORE)
        raise invalid(keys[0], queries, f"be one text{each}")
    if form.url == RERANK:
        form.top_n, repeats = body.pop("top_n", 0), body.pop("return_documents", True)
        check_integer("top_n", form.top_n, 0)
        check_switch("return_documents", repeats)
        form.documents = documents if repeats else None
    form.query_key, form.input_key = keys
    return Ask(documents, options=body, task="score", queries=queries)


def _texts(key: str, value: Any) -> list[str]:
    """Takes a text or a list of them. Jina's and Cohere's clients may wrap each in an object."""
    texts = [
        each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each
        for each in (value if isinstance(value, list) else [value])
    ]
    if not (texts and all(isinstance(each, str) for each in texts)):
        raise invalid(key, value, "be a text, or a list of one or more")
    return texts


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
    if url in POOLING_TASKS and switches["stream"]:
        raise unsupported("stream", True, f"The response of {url} comes whole.")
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
