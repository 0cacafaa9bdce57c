"""Does what every route with a body needs: its limits, its errors, and clients that leave."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm._utils.request_limits import SERVER_BYTES_A_VALUE
from jaxllm.engine.workers import sharing_the_interpreter
from jaxllm.entrypoints.asks import Json
from jaxllm.server.errors import HttpError
from jaxllm.server.service import Hold, Service

T = TypeVar("T")

_UPLOAD_SECONDS = 60
_SMALL_BODY_BYTES = 2**16  # Reading one takes less time than handing it to a thread.


class Exchange(Response):
    """Reads a request and sends its response. If the client leaves, `answer` is cancelled."""

    def __init__(self, service: Service, prompt_key: str = "prompt") -> None:
        super().__init__()
        self.service, self.hold = service, Hold()
        # An error names the body's own keys: that of its prompts, and those of renamed options.
        self.prompt_key = prompt_key
        self.renamed: Mapping[str, str] = {}

    async def answer(self, data: bytearray, request: Request, send: Send) -> Response | None:
        """Returns the response to a body, unless it has sent a stream."""
        raise NotImplementedError

    def admitted(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the request has its place in the queue."""
        return self.service.holding(self.hold)

    async def fail(self, error: HttpError, scope: Scope, receive: Receive, send: Send) -> None:
        await error.response()(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(data: bytearray) -> None:
            if response := await self.answer(data, request, send):
                await response(scope, receive, send)

        try:
            with self.admitted():
                data = await self._body(request := Request(scope, receive))
                work = asyncio.ensure_future(respond(data))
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
            await self.fail(
                HttpError.of(error, self.prompt_key, self.renamed), scope, receive, send
            )

    async def _body(self, request: Request) -> bytearray:
        most, data = self.service.max_body_bytes, bytearray()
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

    async def read(self, data: bytearray, reader: Callable[[Json], T]) -> T:
        """Returns what `reader` makes of a body's JSON object."""
        if len(data) > _SMALL_BODY_BYTES:
            return await on_a_thread(lambda: reader(self._fields(data)))
        return reader(self._fields(data))

    def _fields(self, data: bytearray) -> Json:
        # No other thread runs while JSON is parsed, and small values take the longest.
        most = max(self.service.max_body_bytes // SERVER_BYTES_A_VALUE, _SMALL_BODY_BYTES)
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
        return fields


class Lookup(Exchange):
    """Answers a body with a function that needs no step of the engine."""

    def __init__(self, service: Service, function: Callable[[Json], Json], prompt_key: str) -> None:
        super().__init__(service, prompt_key)
        self._function = function

    async def answer(self, data: bytearray, request: Request, send: Send) -> Response:
        fields = await self.read(data, dict)
        self.service.name_of(fields.get("model"))
        if "messages" in fields:
            self.prompt_key = "messages"
        return await self.service.aside(lambda: whole(self._function(fields)))


async def on_a_thread(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.to_thread(sharing_the_interpreter()(function), *args)


def slow_dumps(body: Any) -> str:
    """Does the work of `json.dumps` in Python, which lets other threads run meanwhile."""
    return "".join(json.JSONEncoder().iterencode(body))


def whole(body: Json) -> Response:
    return Response(slow_dumps(body), media_type="application/json")
