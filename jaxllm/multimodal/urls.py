"""Reads the URLs and paths that prompts name, as far as the engine's owner allows."""

import base64
import dataclasses
import os
import time
import urllib.parse
import urllib.request
from pathlib import Path

from jaxllm._utils import request_limits

_SECONDS, _READ_BYTES = 30, 2**16


@dataclasses.dataclass(frozen=True)
class Access:
    """Says what a text may name. Where the owner names nothing, a server's client gets nothing."""

    folder: str | None = None
    hosts: tuple[str, ...] = ()
    is_remote: bool = False

    def resolve(self, text: str) -> Path | bytes:
        """Returns the file that a path or a URL names, or else what the URL holds."""
        scheme = text[:6].partition(":")[0].lower() if ":" in text[:6] else ""
        if scheme == "data":
            return _contents(text)
        if scheme in ("http", "https"):
            return self._download(text)
        if scheme == "file":
            text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
        elif "://" in text:
            raise ValueError("It is no data:, http:, https: or file: URL.")
        if self.is_remote and not self.folder:
            raise ValueError("This server reads no files. Send a data: URL.")
        path = Path(os.path.realpath(text if self.is_remote else os.path.expanduser(text)))
        if self.folder and not path.is_relative_to(Path(self.folder).expanduser().resolve()):
            raise ValueError("It is outside allowed_local_media_path. Send a data: URL.")
        return path

    def _download(self, url: str) -> bytes:
        opener, deadline = urllib.request.OpenerDirector(), time.monotonic() + _SECONDS
        for kind in "Proxy", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError", "Unknown":
            opener.add_handler(getattr(urllib.request, f"{kind}Handler")())
        opener.add_handler(urllib.request.HTTPErrorProcessor())
        opener.add_handler(_HostCheck(self))
        data = bytearray()
        with opener.open(url, timeout=_SECONDS) as response:
            while part := response.read1(_READ_BYTES):
                data += part
                check_bytes(len(data))
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The download took more than {_SECONDS} s.")
        return bytes(data)


class _HostCheck(urllib.request.BaseHandler):
    """Refuses each request to another host before it connects, those of redirects too."""

    handler_order = 0

    def __init__(self, access: Access) -> None:
        self._access = access

    def default_open(self, request: urllib.request.Request) -> None:
        hosts, own = self._access.hosts, request.host.lower()
        name, _, port = own.rpartition(":")
        if request.type not in ("http", "https"):
            raise ValueError("It redirects to another kind of URL.")
        if self._access.is_remote and not hosts:
            raise ValueError("This server downloads nothing. Send a data: URL.")
        if hosts and {own, name if port.isdigit() else own}.isdisjoint(map(str.lower, hosts)):
            raise ValueError(f"{own!r:.100} is not in allowed_media_domains. Send a data: URL.")


def _contents(url: str) -> bytes:
    """Decodes a data: URL. Its base64 may be in lines, and may lack its padding."""
    kind, _, data = url.partition(",")
    if not kind.lower().endswith(";base64"):
        raise ValueError("A data: URL must begin like data:image/png;base64,….")
    return base64.b64decode(urllib.parse.unquote(data) + "==", altchars=b"-_")


def check_bytes(size: int) -> None:
    if size > request_limits.PICTURE_BYTES:
        raise ValueError(f"It has more than {request_limits.PICTURE_BYTES:,} bytes. Compress it.")
