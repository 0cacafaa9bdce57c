"""Adapts uvicorn, so that no client can keep the server from answering others or from ending."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

READ_SECONDS = 60.0
_POLL_SECONDS = 0.5


class Connection(H11Protocol):
    """Drops a client that leaves its reply unread.

    It builds on h11, as httptools loses the body of a request that offers an upgrade to HTTP/2.
    """

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Any bytes that have to wait start the deadline.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._deadline = self.loop.call_later(READ_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_deadline()

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()


class Uvicorn(uvicorn.Server):
    """Ends at once on a second SIGTERM, as uvicorn does on a second Ctrl-C."""

    def __init__(self, config: uvicorn.Config, is_asleep: Callable[[], bool]) -> None:
        """It also ends at once if the engine `is_asleep`, as no request could then finish."""
        super().__init__(config)
        self._is_asleep = is_asleep

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self.force_exit or self.should_exit
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """From Python 3.12, uvicorn waits for open connections even when it is forced to end."""
        ending = asyncio.ensure_future(super().shutdown(sockets))
        while not ending.done():
            self.force_exit = self.force_exit or self._is_asleep()
            await asyncio.wait([ending], timeout=_POLL_SECONDS)
            for connection in list(self.server_state.connections) if self.force_exit else ():
                if not ending.done() or connection.transport.get_write_buffer_size():
                    connection.transport.abort()
        await ending
