"""Answers one request that runs the model, from its body to its last chunk."""

import functools
import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from jaxllm._utils.checks import is_integer
from jaxllm._utils.request_limits import PROMPT_TOKENS, SERVER_PROMPT_SCORES, SERVER_ROUTED_EXPERTS
from jaxllm.engine.mailbox import Mailbox
from jaxllm.engine.requests.base import ABORTED
from jaxllm.entrypoints.asks import BAD_REQUEST, Json, failure_of
from jaxllm.entrypoints.openai.bodies import (
    CHAT,
    CLASSIFY,
    COMPLETIONS,
    EMBEDDINGS,
    INPUTS,
    POOLING_TASKS,
    RESPONSES,
    Form,
    read_body,
)
from jaxllm.entrypoints.openai.choices import ChoicesWriter
from jaxllm.entrypoints.openai.pooled import pooled_body
from jaxllm.entrypoints.openai.responses_output import ResponsesWriter
from jaxllm.entrypoints.translator import Translation
from jaxllm.errors import invalid
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.server.errors import HttpError
from jaxllm.server.exchange import Exchange, on_a_thread, slow_dumps, whole
from jaxllm.server.guards import KEY
from jaxllm.server.service import Service

_SMALL_CHUNK_TOKENS = 64  # Writing so many without scores takes less time than using a thread.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_PREFIXES = {CHAT: "chatcmpl-", COMPLETIONS: "cmpl-", RESPONSES: "resp_", EMBEDDINGS: "embd-"}
_PREFIXES |= {CLASSIFY: "classify-"}
_Writer = ChoicesWriter | ResponsesWriter


class Inference(Exchange):
    """Generates or pools for one body. A client that leaves has its request aborted."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__(service, INPUTS[url])
        self._url = url
        self._streamed: _Writer | None = None  # It is set once a stream has begun.

    async def answer(self, data: bytearray, request: Request, send: Send) -> Response | None:
        service, hold, url = self.service, self.hold, self._url
        ask, form = await self.read(data, functools.partial(read_body, url))
        self.prompt_key, self.renamed = form.input_key or self.prompt_key, form.renamed
        model, n = service.name_of(ask.adapter or ask.model), ask.options.get("n", 1)
        service.enlarge(hold, max(len(ask.prompts), 1) * (max(n, 1) if is_integer(n) else 1))
        ask.tool_choice = "auto" if ask.tool_choice is None else ask.tool_choice
        if (
            KEY in request.scope
        ):  # Otherwise a reply's time and usage would tell of others' prompts.
            if not isinstance(ask.cache_salt, str | None):
                raise invalid("cache_salt", ask.cache_salt, "be a string")
            ask.cache_salt = f"{request.scope[KEY]} {ask.cache_salt!r}"
        name = f"{_PREFIXES.get(url, 'score-')}{form.request_id or uuid.uuid4().hex}"
        writer = ResponsesWriter if url == RESPONSES else ChoicesWriter
        translated = list[Translation]()
        kind = RequestOutputKind.DELTA if form.stream else RequestOutputKind.FINAL_ONLY
        own_name = uuid.uuid4().hex if form.request_id else name  # Clients may reuse their ids.

        def prepare() -> Any:
            adapter = service.adapters.request_for(model)
            translated.append(service.translator.translate(ask, own_name, adapter, None, kind))
            return translated[0][:2]

        def written(outputs: list[Any]) -> Response:
            outputs.sort(key=lambda output: output.prompt_index)
            if url not in POOLING_TASKS:
                return whole(writer(form, name, model, service.scores).whole(outputs))
            labels = getattr(service.config.hf_config, "id2label", None)
            results = service.translator.results(ask, outputs)
            return whole(pooled_body(form, name, model, results, labels))

        check = functools.partial(_check_size, form, service)
        try:
            async with service.pump.requests(prepare, own_name, check) as hold.mailbox:
                if form.stream:
                    its = writer(form, name, model, service.scores)
                    await self._stream(hold.mailbox, translated[0], form, its, send)
                    return None
                outputs: list[Any] = []
                while len(outputs) < len(translated[0].raw_requests):
                    outputs += map(_checked, await hold.mailbox.take())
        except BAD_REQUEST as error:
            # A model that embeds gets the queries as prompts of their own, behind the documents.
            if form.query_key and (index := getattr(error, "index", 0) - len(ask.prompts)) >= 0:
                vars(error)["index"], self.prompt_key = index, form.query_key
            raise
        return await on_a_thread(written, outputs)

    async def fail(self, error: HttpError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streamed:
            chunks = self._streamed.failing_chunks(error.body()["error"])
            await _send(send, self._events(chunks, True, json.dumps), last=True)
        else:
            await super().fail(error, scope, receive, send)

    async def _stream(
        self, mailbox: Mailbox, translation: Translation, form: Form, writer: _Writer, send: Send
    ) -> None:
        params, replies = translation.raw_requests[0].params, translation.replies
        if first := writer.first_chunks():
            data = await on_a_thread(self._events, first, False, slow_dumps)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streamed, unfinished = writer, len(translation.raw_requests)
        if first:
            await _send(send, data, last=False)
        scores = params.logprobs, params.prompt_logprobs, params.logprob_token_ids
        is_plain = scores == (None, None, None) and not form.echo

        def written(outputs: list[Any], last: bool, dumps: Callable[[Any], str]) -> bytes:
            chunks: list[Json] = []
            for output in outputs:
                reader = functools.partial(replies.reader, params, output) if replies else None
                chunks += writer.chunks(output, params.n, reader)
            return self._events(chunks + (writer.last_chunks() if last else []), last, dumps)

        while unfinished:
            outputs = list(map(_checked, await mailbox.take()))
            unfinished -= sum(output.finished for output in outputs)
            repeats_all = self._url == RESPONSES and not unfinished  # Its last event does so.
            if is_plain and _is_small(outputs) and not repeats_all:
                data = written(outputs, not unfinished, json.dumps)
            else:
                data = await on_a_thread(written, outputs, not unfinished, slow_dumps)
            if data:
                await _send(send, data, last=not unfinished)

    def _events(self, chunks: Iterable[Json], last: bool, dumps: Callable[[Any], str]) -> bytes:
        if self._url == RESPONSES:
            return "".join(
                f"event: {each['type']}\ndata: {dumps(each)}\n\n" for each in chunks
            ).encode()
        text = "".join(f"data: {dumps(each)}\n\n" for each in chunks)
        return (text + "data: [DONE]\n\n" * last).encode()


def _is_small(outputs: list[Any]) -> bool:
    samples = (sample for output in outputs for sample in output.outputs)
    return sum(len(sample.token_ids) + 1 for sample in samples) <= _SMALL_CHUNK_TOKENS


def _check_size(form: Form, service: Service, requests: list[Any]) -> None:
    """Refuses a body whose reply would repeat more of its prompts than memory allows."""
    if form.url in POOLING_TASKS:
        return
    params = requests[0].options.params
    tokens = sum(len(request.input.ids) for request in requests)
    if service.experts_a_token:
        start = "routed_experts_prompt_start"
        count = params.n * (tokens - len(requests) * (params.routed_experts_prompt_start or 0))
        count *= service.experts_a_token
        _check_count(count, "routed experts", SERVER_ROUTED_EXPERTS, start, "raise")
    if form.url == COMPLETIONS:  # Each choice of a completion has its prompt.
        tokens *= params.n
    if (top := params.prompt_logprobs) is not None:
        count = tokens * (service.config.get_vocab_size() if top == -1 else top + 1)
        key = form.renamed.get("prompt_logprobs", "prompt_logprobs")
        _check_count(count, "scores", SERVER_PROMPT_SCORES, key)
    elif form.echo or form.return_token_ids:
        _check_count(tokens, "tokens", PROMPT_TOKENS, "echo" if form.echo else "return_token_ids")


def _check_count(count: int, what: str, most: int, key: str, how: str = "ask for less in") -> None:
    if count > most:
        problem = f"The reply would have {count:,} {what} of its prompts, and the limit is {most:,}"
        advice = f"Lower n, send fewer or shorter prompts, or {how} {key}."
        raise HttpError(400, f"{problem}. {advice}", parameter=key)


def _checked(output: Any) -> Any:
    if output.error:
        raise HttpError(503 if output.error == ABORTED else 500, failure_of(output))
    return output


async def _send(send: Send, data: bytes, *, last: bool) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not last})
