"""Locks, flushes and replaces files, as far as the system supports that."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def lock(handle: int, *, wait: bool) -> bool:
    """Takes an exclusive lock on an open file, which lasts until the handle is closed.

    Returns False only if another process holds the lock.
    """
    with contextlib.suppress(ImportError, OSError):  # Some systems have no such locks.
        import fcntl

        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
    return True


def flush(*paths: Path) -> None:
    """Forces files and folders to disk."""
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError:
            if path.is_file():  # Some file systems cannot flush a folder.
                raise
        finally:
            os.close(handle)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, then renames it over `path`, so a crash leaves one whole file."""
    draft = path.with_name(path.name + ".draft")
    draft.unlink(missing_ok=True)
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)
