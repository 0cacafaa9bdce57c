"""Decides whether an engine runs the native CPU kernels, and builds them while it starts."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from pallas_kernels.native import build

logger = logging.getLogger(__name__)

# A process opens the library once, and all its engines share it. By the compiler that was found,
# so that installing one takes effect without a restart.
_builds: dict[tuple[str, ...], Future[None]] = {}
_reported: set[str] = set()


class NativeKernels:
    """One engine's request for the kernels. The build runs in another thread."""

    def __init__(self, cache: Path | None, *, required: bool) -> None:
        self._required = required
        try:
            compiler = tuple(build.compiler())
        except build.BuildError as error:
            self._build: Future[None] = Future()
            self._build.set_exception(error)
            return
        if compiler not in _builds:
            thread = ThreadPoolExecutor(1, "jaxllm-build")
            _builds[compiler] = thread.submit(lambda: build.register(build.load(cache)))
            thread.shutdown(wait=False)
        self._build = _builds[compiler]

    def expected(self) -> bool:
        """Returns whether the kernels are ready or may yet be, without waiting."""
        return not self._build.done() or self.wait()

    def wait(self) -> bool:
        """Returns whether the kernels are ready. If not, it raises or warns, once a process."""
        try:
            self._build.result()
        except build.BuildError as error:
            problem = f"The native CPU kernels could not be built: {error}"
            way_out = "Install g++ or clang++, or pass attention_backend='xla'"
            if self._required:
                raise RuntimeError(f"{problem}. {way_out}.") from None
            if problem not in _reported:
                _reported.add(problem)
                logger.warning("%s. Using the slower XLA path. %s.", problem, way_out)
            return False
        return True
