"""Keeps other threads, and the first Ctrl-C, out of the engine's work."""

import os
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from jaxllm.runner.devices.choice import outside_any_mesh, unchecked_for_nans
from jaxllm.runner.weights import CLOSED

T = TypeVar("T")

_PAUSE_POLL_SECONDS = 0.01

_started_in: list[int] = []  # The id of the process that built the first engine.


class Engine(Protocol):
    """What the lock needs of the engine that it guards."""

    closed: bool

    @property
    def is_paused(self) -> bool:
        """Whether the engine is asleep."""

    def rebuild_from_host(self) -> None:
        """Rebuilds the scheduler and the KV cache from the requests' tokens."""

    def abort_withdrawn(self) -> None:
        """Aborts the requests whose callers left while the lock was held."""

    def free_memory(self) -> None:
        """Frees the device memory of a closed engine."""


class EngineLock:
    """Lets one thread at a time into the engine, and repairs it after an interrupted change."""

    def __init__(self, engine: Engine) -> None:
        # The reference is weak, so that dropping an engine frees its memory at once.
        self._engine: Engine = weakref.proxy(engine)
        # Both are re-entrant, because a signal handler or a finaliser may come in at any point.
        self._turnstile, self._lock = threading.RLock(), threading.RLock()
        self._holder: int | None = None
        self.sleeper: int | None = None  # The thread that put the engine to sleep.
        self._dirty = False  # A change has begun and has not ended.

    @property
    def is_held(self) -> bool:
        return self._holder is not None

    def run(self, function: Callable[..., T], *args: Any, mutates: bool = False) -> T:
        """Calls `function` with no other thread in the engine, and with `mutates` through `mutate`.

        Calls may be nested. This takes a function because a context manager written in Python could
        be interrupted between taking the lock and entering its block.
        """
        if self._holder == threading.get_ident():
            return self.mutate(function, *args) if mutates else function(*args)
        check_not_forked()
        # A thread that steps in a loop would take the lock again before a waiting one wakes.
        with self._turnstile, self._lock:
            pass
        with self._lock:
            try:
                self._holder = threading.get_ident()
                with outside_any_mesh(), unchecked_for_nans():
                    if not self._engine.closed:
                        if self._dirty:
                            self.mutate(lambda: None)
                        self._engine.abort_withdrawn()
                    return self.mutate(function, *args) if mutates else function(*args)
            finally:
                try:
                    if self._engine.closed:
                        uninterrupted(self._engine.free_memory)
                finally:
                    self._holder = None

    def run_unless_paused(self, function: Callable[..., object], *args: Any) -> bool:
        """Does what `run` does, or waits briefly and returns False in another thread's sleep."""

        def attempt() -> bool:
            self.sleeper = self.sleeper if self.sleeper and self._engine.is_paused else None
            if may_run := self.sleeper in (None, self._holder):
                function(*args)
            return may_run

        if not (ran := self.run(attempt)):
            time.sleep(_PAUSE_POLL_SECONDS)
        return ran

    def mutate(self, function: Callable[..., T], *args: Any) -> T:
        """Changes requests, the scheduler or the device's state, while the lock is held.

        One Ctrl-C waits until `function` returns. If it raises, the next call rebuilds the cache.
        """
        result: T = uninterrupted(self._mutate, function, *args)
        return result

    def _mutate(self, function: Callable[..., T], *args: Any) -> T:
        """Repairs what an earlier change left half done, then makes this one."""
        if self._engine.closed:
            raise RuntimeError(CLOSED)
        if self._dirty:
            self._engine.rebuild_from_host()
        self._dirty = True
        try:
            result = function(*args)
        except KeyboardInterrupt as error:
            traceback.clear_frames(error.__traceback__)  # A notebook would keep their arrays alive.
            raise
        self._dirty = False
        return result


def uninterrupted(function: Callable[..., T], *args: Any) -> T:
    """Holds one Ctrl-C back until `function` returns. A second takes effect at once.

    Interrupting JAX while it traces is unsafe, and interrupting a step loses the KV cache.
    """
    usual, pressed = signal.getsignal(signal.SIGINT), []
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        return function(*args)

    def hold(*_: Any) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, usual)

    try:
        signal.signal(signal.SIGINT, hold)
        return function(*args)
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed:
            usual(signal.SIGINT, None)


def check_not_forked() -> None:
    """Refuses to run in a fork, which has none of JAX's threads and would wait for them."""
    if not _started_in:
        _started_in.append(os.getpid())
    elif _started_in[0] != os.getpid():
        raise RuntimeError(
            "This process is a fork of one that has run an engine, and JAX cannot work after a "
            "fork. Start workers with multiprocessing.get_context('spawn'), or give all the "
            "prompts to one generate() in the parent."
        )
