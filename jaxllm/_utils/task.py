"""Runs a function in a thread, whose end other threads can await through any Ctrl-C."""

import threading
from collections.abc import Callable


class Task:
    """Stands in for a `Future`, whose methods a Ctrl-C can leave holding their lock.

    Another thread would then wait for that lock for ever, and Python would never exit.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self.done = False
        self._error: Exception | None = None
        self._running = threading.Lock()
        self._running.acquire()
        threading.Thread(target=self._run, args=(function,), name="jaxllm-task").start()

    def _run(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception as error:  # It goes to whoever waits.
            self._error = error
        finally:
            self.done = True
            self._running.release()

    def error(self) -> Exception | None:
        """Waits for the function to end, and returns what it raised, if anything."""
        with self._running:  # This lock is written in C, so entering it cannot be interrupted.
            return self._error
