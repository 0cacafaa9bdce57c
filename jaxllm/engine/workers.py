"""Runs callers' costly preparations on threads, so that none holds up the engine or the others."""

import concurrent.futures
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_THREADS = 8
_PATIENCE_SECONDS = 0.05
_SWITCH_SECONDS = 0.0005


class Workers:
    """Runs jobs in order, except that the next starts anyway if one takes long.

    So quick requests get their seeds and their places in the order in which they came.
    """

    def __init__(self) -> None:
        self._in_order = ThreadPoolExecutor(1, "jaxllm-arrivals")
        self._pool = ThreadPoolExecutor(_THREADS, "jaxllm-prepare")

    def submit(self, job: Callable[..., T], *args: Any) -> Future[T]:
        result: Future[T] = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    with sharing_the_interpreter():
                        result.set_result(job(*args))
                except BaseException as error:  # It is the caller's to handle.
                    result.set_exception(error)

        self._in_order.submit(
            lambda: concurrent.futures.wait([self._pool.submit(run)], _PATIENCE_SECONDS)
        )
        return result


_sharers: list[float] = []  # For each thread that shares, the interval to restore at the end.
_sharers_lock = threading.Lock()


@contextlib.contextmanager
def sharing_the_interpreter() -> Iterator[None]:
    """Has Python switch threads more often, for as long as the block runs.

    A step gives up the interpreter's lock dozens of times, and by default would wait 5 ms for it
    each time.
    """
    with _sharers_lock:
        _sharers.append(_sharers[0] if _sharers else sys.getswitchinterval())
        sys.setswitchinterval(min(_SWITCH_SECONDS, _sharers[0]))
    try:
        yield
    finally:
        with _sharers_lock:
            usual = _sharers.pop()
            if not _sharers:
                sys.setswitchinterval(usual)
