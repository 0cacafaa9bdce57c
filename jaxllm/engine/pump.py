"""Steps an engine on a thread of its own, for callers in event loops."""

import asyncio
import collections
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from jaxllm.engine.core import EngineCore
from jaxllm.engine.input_processor import RawRequest
from jaxllm.engine.lock import check_not_forked
from jaxllm.engine.mailbox import Mailbox
from jaxllm.engine.requests.base import OutputQueue
from jaxllm.engine.requests.outcomes import warn_of
from jaxllm.engine.workers import Workers
from jaxllm.runner.devices.choice import outside_any_mesh
from jaxllm.runner.weights import CLOSED
from jaxllm.sampling_params import RequestOutputKind

T = TypeVar("T")
# It returns raw requests and their `tokenization_kwargs`.
Prepare = Callable[[], tuple[list[RawRequest], Mapping[str, Any] | None]]
Check = Callable[[list[Any]], None]  # It may refuse the requests, once they are made.

_PAUSE_POLL_SECONDS = 0.01


class Pump:
    """Runs callers' commands in order between steps, so that no event loop waits for the engine.

    Its thread lives only while there is work. Other threads may use the same engine meanwhile.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core, self._queue = core, OutputQueue()
        self._mailboxes: dict[str, Mailbox] = {}  # By the id of an unfinished request.
        self._commands: collections.deque[tuple[Future[Any], Callable[[], Any]]]
        self._commands = collections.deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._drains: set[object] = set()
        self._workers = Workers()
        self._preparing: dict[str, Future[Any]] = {}  # By the name that a caller gave.
        self.stopped = False

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a function on the stepping thread."""
        return await asyncio.wrap_future(self._submit(lambda: function(*args)))

    @contextlib.asynccontextmanager
    async def requests(
        self, prepare: Prepare, name: str, check: Check = lambda _: None
    ) -> AsyncIterator[Mailbox]:
        """Adds all the requests or none. Leaving the block aborts those that are unfinished.

        They are checked, tokenised and compiled on another thread, while the engine goes on.
        """
        mailbox = Mailbox()
        while self._drains:
            await asyncio.sleep(_PAUSE_POLL_SECONDS)
        check_not_forked()
        if self.stopped:
            raise RuntimeError(CLOSED)
        self._preparing[name] = added = self._workers.submit(self._prepare, prepare, check, mailbox)
        try:
            await asyncio.wrap_future(await asyncio.wrap_future(added))
            yield mailbox
        finally:
            mailbox.is_closed = True
            if self._preparing.get(name) is added:
                del self._preparing[name]
            with contextlib.suppress(RuntimeError):  # A pump that has stopped has no requests.
                self._submit(lambda: self._withdraw(mailbox))

    async def prepared(self, names: Iterable[str] | None = None) -> None:
        """Waits until a `call` would come after the adding of these requests, or of all so far."""
        futures = [
            *filter(None, map(self._preparing.get, [*self._preparing] if names is None else names))
        ]
        while not all(future.done() for future in futures):
            await asyncio.sleep(_PAUSE_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Waits until its requests have finished. New ones wait until the block is left."""
        self._drains.add(token := object())
        try:
            await self.prepared()
            while await self.call(lambda: self._mailboxes and not self._core.is_paused):
                await asyncio.sleep(_PAUSE_POLL_SECONDS)
            yield
        finally:
            self._drains.discard(token)

    def stop(self) -> None:
        """Fails its unfinished requests, and waits for the step that is running."""
        with self._changed:
            self.stopped, thread = True, self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _submit(self, command: Callable[[], T]) -> Future[T]:
        check_not_forked()
        future: Future[T] = Future()
        with self._changed:
            if self.stopped:
                raise RuntimeError(CLOSED)
            self._commands.append((future, command))
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="jaxllm-steps", daemon=True)
                self._thread.start()
        return future

    def _run(self) -> None:
        while True:
            with self._changed:
                if (
                    self._mailboxes
                    and not (self._commands or self.stopped)
                    and self._core.is_paused
                ):
                    self._changed.wait(_PAUSE_POLL_SECONDS)
                if not (self._commands or self._mailboxes):
                    self._thread = None
                    return
                commands, self._commands = self._commands, collections.deque()
            while commands:
                future, command = commands.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(command())
                    except BaseException as error:  # It is the caller's to handle.
                        future.set_exception(error)
            self._advance()

    def _advance(self) -> None:
        """Runs a step and hands out its outputs. If that fails, so do all its requests."""
        try:
            self._core.lock.run(self._step)
        except BaseException as error:
            failed, self._mailboxes = self._mailboxes, {}
            self._core.withdraw(self._queue)
            self._queue = OutputQueue()
            self._send((mailbox, error) for mailbox in dict.fromkeys(failed.values()))

    def _step(self) -> None:
        self._deliver()
        if self._mailboxes:
            if self.stopped or self._core.closed:
                raise RuntimeError(CLOSED)
            if not self._core.is_paused:
                self._core.step()
                warn_of(self._core.output_processor.outcomes)
                self._deliver()

    def _deliver(self) -> None:
        mail = []
        for output in self._queue.take():
            if mailbox := self._mailboxes.get(output.request_id):
                mail.append((mailbox, output))
                if output.finished:
                    mailbox.unfinished.discard(output.request_id)
                    del self._mailboxes[output.request_id]
        self._send(mail)

    def _send(self, mail: Iterable[tuple[Mailbox, Any]]) -> None:
        """Fills mailboxes, and then wakes their readers with one call into each event loop."""
        waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for mailbox, item in mail:
            if mailbox.loop.is_closed():
                self._withdraw(mailbox)
            elif waiter := mailbox.put(item):
                waiters.setdefault(mailbox.loop, []).append(waiter)
        for loop, its in waiters.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed just now.
                loop.call_soon_threadsafe(_wake, its)

    def _prepare(self, prepare: Prepare, check: Check, mailbox: Mailbox) -> Future[None]:
        """Makes a caller's requests, and passes them to the stepping thread."""
        self._core.check_open()
        with outside_any_mesh():
            raw_requests, tokenization = prepare()
            requests = self._core.input_processor.prepare(raw_requests, tokenization)
        check(requests)
        return self._submit(lambda: self._core.lock.run(self._add, raw_requests, requests, mailbox))

    def _add(self, raw_requests: list[RawRequest], requests: list[Any], mailbox: Mailbox) -> None:
        self._core.check_open()
        if mailbox.is_closed:
            return
        self._deliver()  # A request that has been aborted gives up its id.
        for raw in raw_requests:
            self._core.check_unused(raw.request_id)
        self._core.add(requests, self._queue)
        for raw in raw_requests:
            kind = getattr(raw.params, "output_kind", None)
            mailbox.takes_deltas = kind is RequestOutputKind.DELTA
            mailbox.unfinished.add(raw.request_id)
            self._mailboxes[raw.request_id] = mailbox

    def _withdraw(self, mailbox: Mailbox) -> None:
        own = {name for name in mailbox.unfinished if self._mailboxes.get(name) is mailbox}
        for name in own:
            del self._mailboxes[name]
        if own and not self._core.closed:
            self._core.lock.run(lambda: self._core.abort(own & self._queue.unfinished))


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
