"""Keeps other threads, and the first Ctrl-C, out of the engine's work."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_started_in: list[int] = []  # The id of the process that built the first engine.


def check_not_forked() -> None:
    """A fork has none of JAX's threads, and would wait for them for ever."""
    if not _started_in:
        _started_in.append(os.getpid())
    elif _started_in[0] != os.getpid():
        raise RuntimeError(
            "This process is a fork of one that has run an engine, and JAX cannot work after a "
            "fork. Start workers with multiprocessing.get_context('spawn'), or give all the "
            "prompts to one generate() in the parent."
        )


class Guard:
    """A lock that threads take in turn.

    It runs a function, where a context manager written in Python could be interrupted between
    taking the lock and entering its block.
    """

    def __init__(self) -> None:
        # Re-entrant, because a signal handler or a finaliser may come in at any point.
        self._queue, self._lock = threading.RLock(), threading.RLock()
        self._holder: int | None = None

    @property
    def held_here(self) -> bool:
        return self._holder == threading.get_ident()

    @property
    def busy(self) -> bool:
        return self._holder is not None

    def run(self, function: Callable[[], T]) -> T:
        check_not_forked()
        # A thread that steps in a loop would take the lock again before a waiting one wakes.
        with self._queue, self._lock:
            pass
        with self._lock:
            try:
                self._holder = threading.get_ident()
                return function()
            finally:
                self._holder = None


def uninterrupted(function: Callable[[], T]) -> T:
    """Holds one Ctrl-C back until `function` returns. A second takes effect at once.

    JAX is not written to be interrupted while it traces, and a whole step keeps its cache.
    """
    usual, pressed = signal.getsignal(signal.SIGINT), []
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        return function()

    def hold(*_: Any) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, usual)

    try:
        signal.signal(signal.SIGINT, hold)
        return function()
    finally:
        signal.signal(signal.SIGINT, usual)
        if pressed:
            usual(signal.SIGINT, None)
