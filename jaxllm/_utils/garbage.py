"""Keeps Python from searching the whole heap again and again while a job makes its objects."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def no_full_collections() -> Iterator[None]:
    """Puts off the oldest generation's collection until the block ends. Younger ones go on.

    Each takes a quarter of a second once JAX and transformers are imported.
    """
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # An outer block, or another thread's, will restore it.
        yield
        return
    try:
        gc.set_threshold(young, middle, _NEVER)
        yield
    finally:
        gc.set_threshold(*gc.get_threshold()[:2], old)
