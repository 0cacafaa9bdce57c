"""Keeps the number of pages in the KV cache the same from one start to the next.

The number is part of every forward program's shapes, so one page more would compile them all again.
"""

import contextlib
import hashlib
from pathlib import Path

_KEPT_BITS = 6  # So neighbouring counts are 1.6% to 3.1% apart.
_MARGIN_BYTES = 2**27  # Free memory may be this much less at the next start.


def steady_count(most: int, page_bytes: int, last: int | None) -> int:
    """Picks the last count if it fits and wastes little, or else a round one with a margin."""
    if last and 0.9 * most <= last <= most:
        return last
    count = most - min(most // 32, _MARGIN_BYTES // page_bytes)
    dropped = max(count.bit_length() - _KEPT_BITS, 0)
    return count >> dropped << dropped


def count_file(folder: Path | None, identity: object) -> Path | None:
    """Returns the file that remembers the page count of engines with this identity."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()
    return folder and folder / f"pages-v1-{digest}"


def read_count(file: Path | None) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(file.read_text()) if file else None
    return None


def write_count(file: Path | None, count: int) -> None:
    if file and read_count(file) != count:
        with contextlib.suppress(OSError):
            file.write_text(str(count))
