"""Gives errors OpenAI's shape and an HTTP status."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from jaxllm.entrypoints.asks import BAD_REQUEST, OWNERS_SETTINGS, problem_of

logger = logging.getLogger(__name__)

_PROMPTS = "prompt", "prompt_token_ids", "chat_template", "content type"
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(Exception):
    """An error that has a status of its own."""

    def __init__(
        self, status: int, message: str, code: str | None = None, parameter: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.parameter = status, code, parameter

    @classmethod
    def of(cls, error: Exception, prompt_key: str, renamed: Mapping[str, str]) -> "HttpError":
        """Takes bad input as the client's fault, and anything else as the server's.

        `prompt_key` is the key under which the route's body has its prompts, and `renamed` has
        the keys under which it gave options that have other names in the engine.
        """
        if isinstance(error, HttpError):
            return error
        if isinstance(error, BAD_REQUEST):
            name, message = getattr(error, "parameter", None), problem_of(error)
            if name and name in renamed:
                message, name = re.sub(rf"^{name}\b", renamed[name], message), renamed[name]
            name = prompt_key if name in _PROMPTS else name and f"{name!s:.80}"
            name = None if name in OWNERS_SETTINGS else name
            return cls(400, message, getattr(error, "code", None), name)
        logger.error("A request failed.", exc_info=error)
        return cls(500, f"The server failed: {error}")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        fields = {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}
        return {"error": fields}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return json_response(self.body(), self.status, headers.get(self.status))


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Escapes all but ASCII, since a message may quote text that UTF-8 cannot encode."""
    return Response(json.dumps(body), status, headers, "application/json")
