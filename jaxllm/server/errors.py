"""Gives errors OpenAI's shape and an HTTP status."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from jaxllm.entrypoints.asks import BAD_REQUEST, problem_of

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
    def of(cls, error: Exception, prompt_key: str) -> "HttpError":
        """Takes bad input as the client's fault, and anything else as the server's.

        `prompt_key` is the key under which the route's body has its prompts.
        """
        if isinstance(error, HttpError):
            return error
        if isinstance(error, BAD_REQUEST):
            name = getattr(error, "parameter", None)
            name = prompt_key if name in _PROMPTS else name and f"{name!s:.80}"
            return cls(400, problem_of(error), getattr(error, "code", None), name)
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
