"""Answers one request to generate or embed, from its body to its last chunk."""

import asyncio
import functools
import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from fastapi import Request
from fastapi import Response as HttpResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm._utils.checks import is_integer
from jaxllm._utils.request_limits import PROMPT_TOKENS, SERVER_BYTES_A_VALUE, SERVER_PROMPT_SCORES
from jaxllm.engine.mailbox import Mailbox
from jaxllm.engine.requests.base import ABORTED
from jaxllm.engine.workers import sharing_the_interpreter
from jaxllm.entrypoints.asks import Ask, Json, failure_of
from jaxllm.entrypoints.openai.bodies import CHAT, COMPLETIONS, EMBEDDINGS, INPUTS, Form, read_body
from jaxllm.entrypoints.openai.responses import Response
from jaxllm.entrypoints.translator import Translation
from jaxllm.errors import invalid
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.server.errors import HttpError
from jaxllm.server.guards import KEY
from jaxllm.server.service import Hold, Service

T = TypeVar("T")

_UPLOAD_SECONDS = 60
_SMALL_BODY_BYTES = 2**16  # Reading one takes less time than handing it to a thread.
_SMALL_CHUNK_TOKENS = 64  # The same holds for writing so many, if they have no scores.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_PREFIXES = {CHAT: "chatcmpl", COMPLETIONS: "cmpl"}


class Exchange(HttpResponse):
    """Reads a request and sends its response. A client that leaves has its request aborted."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service, self._url, self._streaming = service, url, False
        self._form = Form(url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.holding() as hold:
                data = await self._body(Request(scope, receive))
                work = asyncio.ensure_future(self._answer(data, hold, scope, receive, send))
                leaving = asyncio.ensure_future(receive())  # After the body comes only that.
                leaving.add_done_callback(lambda _: work.cancel())
                try:
                    await asyncio.wait([work])
                finally:
                    leaving.cancel()
                    work.cancel()
                if not work.cancelled():
                    work.result()
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = HttpError.of(error, INPUTS[self._url], self._form.renamed)
            if self._streaming:
                await _send(send, _events([failure.body()], last=True), last=True)
            else:
                await failure.response()(scope, receive, send)

    async def _body(self, request: Request) -> bytearray:
        most, data = self._service.max_body_bytes, bytearray()
        too_large = HttpError(413, f"The body is past --max-body-bytes={most}. Send less at once.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    data += chunk
                    if len(data) > most:
                        raise too_large
        except TimeoutError:
            raise HttpError(
                408, f"The body took over {_UPLOAD_SECONDS} seconds to arrive."
            ) from None
        return data

    def _read(self, data: bytearray) -> tuple[Ask, Form]:
        # No other thread runs while JSON is parsed, and small values take the longest.
        most = max(self._service.max_body_bytes // SERVER_BYTES_A_VALUE, _SMALL_BODY_BYTES)
        if sum(map(data.count, b",[{")) > most:
            raise HttpError(
                413, f"The body has over {most} commas and brackets. Send less at once."
            )
        try:
            fields = json.loads(data)
        except ValueError as error:
            raise HttpError(400, f"The body is not JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise HttpError(400, "The body must be a JSON object.")
        return read_body(self._url, fields)

    async def _answer(
        self, data: bytearray, hold: Hold, scope: Scope, receive: Receive, send: Send
    ) -> None:
        service, is_large = self._service, len(data) > _SMALL_BODY_BYTES
        ask, form = await _on_a_thread(self._read, data) if is_large else self._read(data)
        self._form = form
        model, n = service.name_of(ask), ask.options.get("n", 1)
        service.enlarge(hold, max(len(ask.prompts), 1) * (max(n, 1) if is_integer(n) else 1))
        ask.tool_choice = "auto" if ask.tool_choice is None else ask.tool_choice
        if KEY in scope:  # Otherwise the time to a first token would tell of others' prompts.
            if not isinstance(ask.cache_salt, str | None):
                raise invalid("cache_salt", ask.cache_salt, "be a string")
            ask.cache_salt = f"{scope[KEY]} {ask.cache_salt!r}"
        name = f"{_PREFIXES.get(form.url, 'embd')}-{form.request_id or uuid.uuid4().hex}"
        response, translated = Response(form, name, model, service.scores), list[Translation]()
        kind = RequestOutputKind.DELTA if form.stream else RequestOutputKind.FINAL_ONLY
        own_name = uuid.uuid4().hex if form.request_id else name  # Clients may reuse their ids.

        def prepare() -> Any:
            adapter = service.adapter_for(model)
            translated.append(service.translator.translate(ask, own_name, adapter, None, kind))
            return translated[0][:2]

        check = functools.partial(_check_size, form, service.vocab_size)
        async with service.pump.requests(prepare, own_name, check) as hold.mailbox:
            if form.stream:
                await self._stream(hold.mailbox, translated[0], response, send)
                return
            outputs: list[Any] = []
            while len(outputs) < len(translated[0].raw_requests):
                outputs += map(_checked, await hold.mailbox.take())
        outputs.sort(key=lambda output: output.prompt_index)
        body = await _on_a_thread(lambda: _json(response.whole(outputs)).encode())
        await HttpResponse(body, media_type="application/json")(scope, receive, send)

    async def _stream(
        self, mailbox: Mailbox, translation: Translation, response: Response, send: Send
    ) -> None:
        params, replies = translation.raw_requests[0].params, translation.replies
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming, unfinished = True, len(translation.raw_requests)
        scores = params.logprobs, params.prompt_logprobs, params.logprob_token_ids
        is_plain = scores == (None, None, None) and not self._form.echo

        def written(outputs: list[Any], last: bool, dumps: Callable[[Any], str]) -> bytes:
            chunks: list[Json] = []
            for output in outputs:
                reader = functools.partial(replies.reader, params, output) if replies else None
                chunks += response.chunks(output, params.n, reader)
            return _events(chunks + (response.last_chunks() if last else []), last, dumps)

        while unfinished:
            outputs = list(map(_checked, await mailbox.take()))
            unfinished -= sum(output.finished for output in outputs)
            if is_plain and _is_small(outputs):
                data = written(outputs, not unfinished, json.dumps)
            else:
                data = await _on_a_thread(written, outputs, not unfinished, _json)
            if data:
                await _send(send, data, last=not unfinished)


async def _on_a_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.to_thread(sharing_the_interpreter()(function), *args)


def _json(body: Any) -> str:
    """Does the work of `json.dumps` in Python, which lets other threads run meanwhile."""
    return "".join(json.JSONEncoder().iterencode(body))


def _is_small(outputs: list[Any]) -> bool:
    samples = (sample for output in outputs for sample in output.outputs)
    return sum(len(sample.token_ids) + 1 for sample in samples) <= _SMALL_CHUNK_TOKENS


def _check_size(form: Form, vocab_size: int, requests: list[Any]) -> None:
    """Refuses a body whose reply would repeat more of its prompts than memory allows."""
    if form.url == EMBEDDINGS:
        return
    params = requests[0].options.params
    copies = 1 if form.url == CHAT else params.n  # Each choice of a completion has its prompt.
    count = copies * sum(len(request.input.ids) for request in requests)
    if (top := params.prompt_logprobs) is not None:
        count *= vocab_size if top == -1 else top + 1
        what, most, key = "scores", SERVER_PROMPT_SCORES, "prompt_logprobs"
    elif form.echo or form.return_token_ids:
        what, most, key = "tokens", PROMPT_TOKENS, "echo" if form.echo else "return_token_ids"
    else:
        return
    if count > most:
        key = form.renamed.get(key, key)
        problem = f"The reply would have {count:,} {what} of its prompts, and the limit is {most:,}"
        advice = f"Lower n, send fewer or shorter prompts, or ask for less in {key}."
        raise HttpError(400, f"{problem}. {advice}", parameter=key)


def _checked(output: Any) -> Any:
    if output.error:
        raise HttpError(503 if output.error == ABORTED else 500, failure_of(output))
    return output


def _events(events: Iterable[Json], last: bool, dumps: Callable[[Any], str] = json.dumps) -> bytes:
    text = "".join(f"data: {dumps(event)}\n\n" for event in events)
    return (text + "data: [DONE]\n\n" * last).encode()


async def _send(send: Send, data: bytes, *, last: bool) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not last})
