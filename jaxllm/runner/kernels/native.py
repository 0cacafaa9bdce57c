"""Decides whether an engine runs the native CPU kernels, and builds them while it starts."""

import logging
import threading
from pathlib import Path
from typing import ClassVar

from jaxllm._utils.task import Task
from pallas_kernels.native import build

logger = logging.getLogger(__name__)

_reported: set[str] = set()


class NativeKernels:
    """Tracks the build of the native kernels for one engine. The build runs in another thread."""

    # A process opens the library once, and all its engines share it. After a failure the next
    # engine tries again, so that installing a compiler needs no restart.
    _shared: ClassVar[Task | None] = None
    _lock: ClassVar = threading.Lock()

    def __init__(self, cache: Path | None, *, required: bool) -> None:
        self._required = required
        with self._lock:
            shared = NativeKernels._shared
            if shared is None or (shared.done and shared.error()):
                shared = NativeKernels._shared = _start(cache)
        self.build = shared

    def expected(self) -> bool:
        """Returns whether the kernels are ready or may yet be, without waiting."""
        return not self.build.done or self.wait()

    def wait(self) -> bool:
        """Waits for the build, and returns whether it succeeded.

        A failure raises if the kernels are required, and otherwise warns, once in a process.
        """
        # The error outlives this engine. Raising it would give it a traceback, whose frames would
        # keep the engine and its memory alive.
        if (error := self.build.error()) is None:
            return True
        if not isinstance(error, build.BuildError):
            raise error
        problem = f"The native CPU kernels could not be built: {error}"
        way_out = "Install g++ or clang++, or pass attention_backend='xla'"
        if self._required:
            raise RuntimeError(f"{problem}. {way_out}.")
        if problem not in _reported:
            _reported.add(problem)
            logger.warning("%s. Using the slower XLA path. %s.", problem, way_out)
        return False


def has_compiler() -> bool:
    try:
        return bool(build.compiler())
    except build.BuildError:
        return False


def _start(cache: Path | None) -> Task:
    """Starts the build. A missing compiler fails it at once, so no weights are read in vain."""
    task = Task(lambda: build.register(build.load(cache)))
    if not has_compiler():
        task.error()
    return task
