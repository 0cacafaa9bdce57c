"""Compiles programs in threads, before a step asks for them.

The results go into JAX's own caches. A step that needs a program under way waits for it there, and
one that needs a program still in the queue compiles it at once. So nothing that happens here can
change a result.
"""

import collections
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence

import jax

from jaxllm._utils.task import Task

logger = logging.getLogger(__name__)

Lowering = Callable[[], list[jax.stages.Lowered]]

THREAD_NAME = "jaxllm-compile"
_MOST_THREADS = 8  # Tracing holds the interpreter's lock, so more would only wait.


class Precompiler:
    """Works through a queue of programs to lower and compile, in background threads.

    It takes no lock, so a Ctrl-C in one of its methods cannot leave a thread waiting.
    """

    def __init__(self, build: Task | None = None) -> None:
        """Takes the native kernels' build, if any, which compiling awaits and lowering does not."""
        self._build = build
        self._numbers = itertools.count()
        self._unfinished: set[int] = set()
        # Each program's number, its lowering, and whether it has gone back to the queue's end.
        self._queue: collections.deque[tuple[int, Lowering, bool]] = collections.deque()

    def start(
        self, lowerings: Sequence[Lowering], on_done: Callable[[], object] = lambda: None
    ) -> None:
        """Queues the programs in order. A thread calls `on_done` as each compiles or fails."""
        requests = [(next(self._numbers), each, False) for each in lowerings]
        self._unfinished.update(number for number, _, _ in requests)
        self._queue.extend(requests)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # One core is left to the loading, and then to the steps.
        for _ in range(min(max((cores or 1) - 1, 1), _MOST_THREADS, len(lowerings))):
            threading.Thread(target=self._work, args=(on_done,), name=THREAD_NAME).start()

    @property
    def remaining(self) -> int:
        return len(self._unfinished)

    def stop(self) -> None:
        """Drops the programs that have not begun."""
        while request := self._next():
            self._unfinished.discard(request[0])

    def _next(self) -> tuple[int, Lowering, bool] | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def _work(self, on_done: Callable[[], object]) -> None:
        """Compiles queued programs until none is left or the main thread has ended.

        Python waits for these threads at exit, so they must end with the main one.
        """
        while threading.main_thread().is_alive() and (request := self._next()):
            try:
                if not self._compiled(*request):
                    continue
            except Exception:  # The step that needs the program will report this itself.
                logger.debug("A program did not compile ahead of time.", exc_info=True)
            self._unfinished.discard(request[0])
            on_done()
        self.stop()

    def _compiled(self, number: int, lowering: Lowering, requeued: bool) -> bool:
        """Lowers and compiles a program, and returns whether nothing is left to do for it.

        While the native kernels are being built, the program goes once to the queue's end instead,
        to let others be lowered first.
        """
        lowered = lowering()
        if self._build and not (self._build.done or requeued):
            self._queue.append((number, lambda: lowered, True))
            return False
        if not (self._build and self._build.error()):
            for each in lowered:
                each.compile()
        return True
