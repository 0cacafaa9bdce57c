"""Refuses requests before their bodies are read: those without the key, or from other web sites."""

import contextlib
import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllm.errors import shown
from jaxllm.server.errors import HttpError

KEY = "jaxllm.key"  # The entry of a request's scope that says which of the keys it has.


class Guard:
    """Checks each request's key. Without keys, it keeps out the pages that a browser has open."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], hosts: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]
        self._hosts = {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] == "http" and scope["path"] != "/health":
                if self._keys:
                    scope[KEY] = self._number_of_key(Headers(scope=scope))
                else:
                    self._check_site(Headers(scope=scope))
        except HttpError as error:
            app = error.response()
        await app(scope, receive, send)

    def _number_of_key(self, headers: Headers) -> int:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        known = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if not (scheme.lower() == "bearer" and any(known)):
            message = "The API key is missing or wrong. Send 'Authorization: Bearer KEY'."
            raise HttpError(401, message, "invalid_api_key")
        return known.index(True)

    def _check_site(self, headers: Headers) -> None:
        """A page's request has its site as `Origin`, or as `Host` if its name now leads here."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(_name_in(f"//{host}")):
            raise _foreign("Host", host)
        if origin and origin.partition("://")[2] != host and _name_in(origin) not in self._hosts:
            raise _foreign("Origin", origin)
        kind = headers.get("content-type", "application/json").partition(";")[0]
        if not kind.strip().lower().endswith(("/json", "+json")):
            message = f"The body is {shown(kind, 80)}. Send 'Content-Type: application/json'."
            raise HttpError(415, message)

    def _is_own(self, name: str) -> bool:
        """Nobody can register an address, or a name without a dot such as localhost."""
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return "." not in name or name.endswith(".localhost") or name in self._hosts


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return url


def _foreign(header: str, value: str) -> HttpError:
    return HttpError(
        403,
        f"This server has no API key, so it refuses the {header} {shown(value, 80)}. Its owner "
        "can set a key, or name that host in --allowed-hosts.",
    )
