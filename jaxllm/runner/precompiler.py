"""Compiles programs in threads, before a step asks for them.

The results go into JAX's own caches. A step that needs a program under way waits for it there, and
one that needs a program still in the queue compiles it at once. So nothing that happens here can
change a result.
"""

import collections
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import jax

logger = logging.getLogger(__name__)

Lowering = Callable[[], list[jax.stages.Lowered]]

THREAD_NAME = "jaxllm-compile"
_MOST_THREADS = 8  # Tracing holds the interpreter's lock, so more would only wait.


class Precompiler:
    """Works through a queue of programs to lower and compile, in background threads."""

    def __init__(self, build: "Future[None] | None" = None) -> None:
        """Takes the native kernels' build, if any, which compiling awaits and lowering does not."""
        self._build = build
        self._programs: list[Future[None]] = []
        self._queue: collections.deque[tuple[Lowering, Future[None]]] = collections.deque()

    def start(self, lowerings: Sequence[Lowering]) -> list["Future[None]"]:
        """Queues programs in order, and returns a future for each.

        A future ends once its program is compiled, dropped or failed.
        """
        programs: list[Future[None]] = [Future() for _ in lowerings]
        self._programs += programs
        self._queue.extend(zip(lowerings, programs, strict=True))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # One core is left to the loading, and then to the steps.
        for _ in range(min(max((cores or 1) - 1, 1), _MOST_THREADS, len(lowerings))):
            threading.Thread(target=self._work, name=THREAD_NAME).start()
        return programs

    @property
    def remaining(self) -> int:
        return sum(not program.done() for program in self._programs)

    def stop(self) -> None:
        """Drops the programs that have not begun."""
        while request := self._next():
            request[1].set_result(None)

    def _next(self) -> tuple[Lowering, "Future[None]"] | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _work(self) -> None:
        """Compiles queued programs until none is left or the main thread has ended.

        Python waits for these threads at exit, so they must end with the main one.
        """
        while threading.main_thread().is_alive() and (request := self._next()):
            lowering, program = request
            try:
                if not self._compiled(lowering, program):
                    continue
            except Exception:  # The step that needs the program will report this itself.
                logger.debug("A program did not compile ahead of time.", exc_info=True)
            program.set_result(None)
        self.stop()

    def _compiled(self, lowering: Lowering, program: "Future[None]") -> bool:
        """Lowers and compiles a program, and returns whether it did both.

        While the native kernels are being built, the program goes once to the queue's end instead,
        to let others be lowered first.
        """
        lowered = lowering()
        if self._build and not (self._build.done() or program.running()):
            program.set_running_or_notify_cancel()
            self._queue.append((lambda: lowered, program))
            return False
        if self._build:
            self._build.result()
        for each in lowered:
            each.compile()
        return True
