"""Tells the user what a slow start is doing, even where logging was never set up."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm

logger = logging.getLogger("jaxllm")

SLOW_SECONDS = 2.0
_VERBOSE_LEVELS = "DEBUG", "INFO"


class Notices:
    """Logs progress messages at INFO, and prints them to stderr if no handler would show them."""

    def __init__(self, shown: bool, log_level: str | None = None) -> None:
        level = log_level or os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
        self.shown = shown and str(level).upper() in _VERBOSE_LEVELS
        self._seen: set[object] = set()

    def say(self, message: str) -> None:
        logger.info("%s", message)
        logged = logger.isEnabledFor(logging.INFO) and logger.hasHandlers()
        silenced = logger.level > logging.INFO or logger.manager.disable >= logging.INFO
        if self.shown and not (logged or silenced):
            tqdm.write(f"jaxllm: {message}", file=sys.stderr)

    def if_first_is_slow(
        self, key: object, message: str
    ) -> contextlib.AbstractContextManager[None]:
        """Returns `if_slow(message)` the first time for each key, and a no-op afterwards."""
        if key in self._seen:
            return contextlib.nullcontext()
        self._seen.add(key)
        return self.if_slow(message)

    @contextlib.contextmanager
    def if_slow(self, message: str) -> Iterator[None]:
        """Shows the message if the block is still running after `SLOW_SECONDS`."""
        timer = threading.Timer(SLOW_SECONDS, self.say, (message,))
        timer.daemon = True
        try:
            timer.start()
            yield
        finally:
            timer.cancel()
