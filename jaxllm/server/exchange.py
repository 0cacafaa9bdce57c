"""Answers one request to generate or embed, from its body to its last chunk."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fastapi import Request
from fastapi import Response as HttpResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm._checks import is_integer
from jaxllm.engine.mailbox import Mailbox
from jaxllm.engine.pump import Pump
from jaxllm.entrypoints.asks import Ask, Json
from jaxllm.entrypoints.openai.bodies import CHAT, COMPLETIONS, read_body
from jaxllm.entrypoints.openai.responses import Response
from jaxllm.entrypoints.openai.scores import OpenAiScores
from jaxllm.entrypoints.translator import Translation, Translator
from jaxllm.lora.request import LoRARequest
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.server.errors import HttpError, json_response

_UPLOAD_SECONDS = 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_PREFIXES = {CHAT: "chatcmpl", COMPLETIONS: "cmpl"}


@dataclasses.dataclass
class Service:
    """Holds what all the requests to one server share."""

    pump: Pump
    translator: Translator
    scores: OpenAiScores
    adapters: Mapping[str, LoRARequest]
    max_body_bytes: int
    max_pending: int
    pending: int = 0  # The samples of the requests that are being answered.

    @contextlib.contextmanager
    def holding(self, samples: int) -> Iterator[None]:
        if self.pending + samples > self.max_pending:
            message = f"The queue is at its limit of {self.max_pending} samples. Try again later."
            raise HttpError(429, message, "queue_full")
        self.pending += samples
        try:
            yield
        finally:
            self.pending -= samples

    def model_of(self, ask: Ask) -> tuple[str, LoRARequest | None]:
        """Returns the name of the model to answer with, and its adapter if it is one."""
        name = ask.adapter or ask.model or self.translator.names[0]
        if name not in [*self.translator.names, *self.adapters]:
            raise self.no_model(name)
        return name, self.adapters.get(name)

    def no_model(self, name: Any) -> HttpError:
        names = [*self.translator.names, *self.adapters]
        message = f"There is no model {name!r:.200}. The models are {names}."
        return HttpError(404, message, "model_not_found", "model")


class Exchange(HttpResponse):
    """Reads a request and sends its response. A client that leaves has its request aborted."""

    def __init__(self, service: Service, url: str) -> None:
        super().__init__()
        self._service, self._url, self._streaming = service, url, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._service.holding(1):
                fields = await self._body(Request(scope, receive))
                work = asyncio.ensure_future(self._answer(fields, scope, receive, send))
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
            if self._streaming:
                await _send_events(send, [HttpError.of(error).body()], last=True)
            else:
                await HttpError.of(error).response()(scope, receive, send)

    async def _body(self, request: Request) -> Json:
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
        try:
            fields = json.loads(data)
        except ValueError as error:
            raise HttpError(400, f"The body is not JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise HttpError(400, "The body must be a JSON object.")
        return fields

    async def _answer(self, fields: Json, scope: Scope, receive: Receive, send: Send) -> None:
        service, (ask, form) = self._service, read_body(self._url, fields)
        model, adapter = service.model_of(ask)
        ask.tool_choice = "auto" if ask.tool_choice is None else ask.tool_choice
        name = f"{_PREFIXES.get(form.url, 'embd')}-{uuid.uuid4().hex}"
        response, translated = Response(form, name, model, service.scores), list[Translation]()
        kind = RequestOutputKind.DELTA if form.stream else RequestOutputKind.FINAL_ONLY

        def prepare() -> Any:
            translated.append(service.translator.translate(ask, name, adapter, None, kind))
            return translated[0][:2]

        with service.holding(self._samples(ask) - 1):
            async with service.pump.requests(prepare) as mailbox:
                if form.stream:
                    await self._stream(mailbox, translated[0], response, send)
                    return
                outputs: list[Any] = []
                while len(outputs) < len(translated[0].raw_requests):
                    outputs += map(_checked, await mailbox.take())
            outputs.sort(key=lambda output: output.prompt_index)
            await json_response(response.whole(outputs))(scope, receive, send)

    def _samples(self, ask: Ask) -> int:
        n = ask.options.get("n", 1)
        samples = max(len(ask.prompts), 1) * (max(n, 1) if is_integer(n) else 1)
        if samples > (most := self._service.max_pending):
            raise HttpError(400, f"It has {samples} samples, past --max-pending={most}. Split it.")
        return int(samples)

    async def _stream(
        self, mailbox: Mailbox, translation: Translation, response: Response, send: Send
    ) -> None:
        params, replies = translation.raw_requests[0].params, translation.replies
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming, unfinished = True, len(translation.raw_requests)
        while unfinished:
            chunks: list[Json] = []
            for output in map(_checked, await mailbox.take()):
                reader = functools.partial(replies.reader, params, output) if replies else None
                chunks += response.chunks(output, params.n, reader)
                unfinished -= output.finished
            if not unfinished:
                await _send_events(send, chunks + response.last_chunks(), last=True)
            elif chunks:
                await _send_events(send, chunks, last=False)


def _checked(output: Any) -> Any:
    if output.error:
        raise HttpError(500, output.error)
    return output


async def _send_events(send: Send, events: Iterable[Json], *, last: bool) -> None:
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * last
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
