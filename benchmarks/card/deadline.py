"""A pytest plugin that skips the tests for which the `tests` job has no time left."""

import os
import time
from collections.abc import Iterator

import pytest

from benchmarks.card.supervisor import DUE_VARIABLE

_longest = 10.0  # Seconds.


@pytest.fixture(autouse=True)
def _while_there_is_time() -> Iterator[None]:
    global _longest
    begun = time.time()
    if begun + 1.5 * _longest > float(os.environ[DUE_VARIABLE]):
        pytest.skip("left out: `make test-gpu` runs them all")
    yield
    _longest = max(_longest, time.time() - begun)
