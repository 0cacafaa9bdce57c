"""Refuses requests before their bodies are read: those without the key, or from other web sites."""

import contextlib
import hashlib
import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllm.errors import shown
from jaxllm.server.errors import HttpError

KEY = "jaxllm.key"  # The entry of a request's scope that holds a digest of its key.


class Guard:
    """Checks each request's key. Without keys, it keeps out the pages that a browser has open."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], host: str, others: Sequence[str]) -> None:
        """`host` is what the server listens on, and `others` are the allowed hosts."""
        self._app, self._keys = app, [key.encode() for key in keys]
        self._host, self._others = host.lower(), set(map(name_in, others))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] == "http" and scope["path"] != "/health":
                if self._keys:
                    scope[KEY] = self._digest_of_key(Headers(scope=scope))
                else:
                    self._check_site(Headers(scope=scope))
        except HttpError as error:
            app = error.response()
        await app(scope, receive, send)

    def _digest_of_key(self, headers: Headers) -> str:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        known = [secrets.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if not (scheme.lower() == "bearer" and any(known)):
            message = "The API key is missing or wrong. Send 'Authorization: Bearer KEY'."
            raise HttpError(401, message, "invalid_api_key")
        return hashlib.sha256(given.encode()).hexdigest()

    def _check_site(self, headers: Headers) -> None:
        """A page's request has its site as `Origin`, or as `Host` if its name now leads here."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(name_in(host)):
            raise _foreign("Host", host)
        if origin and origin.partition("://")[2] != host and name_in(origin) not in self._others:
            raise _foreign("Origin", origin)
        kind = headers.get("content-type", "application/json").partition(";")[0]
        if not kind.strip().lower().endswith(("/json", "+json")):
            message = f"The body is {shown(kind, 80)}. Send 'Content-Type: application/json'."
            raise HttpError(415, message)

    def _is_own(self, name: str) -> bool:
        """Nobody can register an address, or a name without a dot such as localhost."""
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return "." not in name or name.endswith(".localhost") or name in {self._host, *self._others}


def name_in(address: str) -> str:
    """Returns the host's name in an address, which may have a scheme and a port."""
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return address


def _foreign(header: str, value: str) -> HttpError:
    return HttpError(
        403,
        f"This server has no API key, so it refuses the {header} {shown(value, 80)}. Its owner "
        "can set a key, or name that host in --allowed-hosts.",
    )
