"""Writes the output file, which also records a job's progress."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

from jaxllm._utils.files import lock, replacing
from jaxllm.batch.formats import choices_of
from jaxllm.batch.lines import check_is_regular
from jaxllm.batch.state import State, state_of

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SYNCS = 5
# Syncing gets at most this share of the time, because in a retry each sync copies the whole output.
_SHARE_FOR_SYNCING = 0.05
# These characters are valid inside JSON strings, but some readers end a line at them.
_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Results:
    """Locks and writes the output file, which has a line for each result, in input order.

    A last line without its newline is torn, and does not count as a result.
    """

    def __init__(self, path: Path) -> None:
        check_is_regular(path)
        self.path = path
        self._state: State | None = None
        self.count = self._size = 0
        self.failed: set[int] = set()  # The indices of the results that are errors.
        self.force_closed: set[int] = set()
        self._retried: dict[int, bytes] = {}  # Lines that have yet to replace those in the file.
        self._next_sync = time.monotonic() + _SECONDS_BETWEEN_SYNCS

    @property
    def errors(self) -> int:
        return len(self.failed)

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._locked(self.path)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._retried:
                with contextlib.suppress(OSError):  # Another error is already being raised.
                    self.sync()
        finally:
            self._file.close()

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b", buffering=0)
        if not lock(file.fileno(), wait=False):
            file.close()
            raise ValueError(f"Another job is writing {self.path}. Wait for it, or stop it.")
        return file

    def scan(self, ids: Iterable[Any], unchecked: Collection[int]) -> None:
        """Counts the results in the file, and notes which of them failed.

        Each result must have its request's id, unless its index is in `unchecked`.
        """
        expected = iter(ids)
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                try:
                    result = json.loads(line)
                    sound, failed = result["id"] == next(expected), result["error"] is not None
                    sound |= self.count in unchecked
                except (ValueError, LookupError, TypeError, StopIteration):
                    if not file.peek(1):
                        break
                    sound = failed = False
                if not sound:
                    raise ValueError(
                        f"Line {self.count + 1} of {self.path} is not the result of request "
                        f"{self.count + 1}. Delete it and the lines after it, and run again."
                    )
                self.failed.update([self.count] if failed else [])
                self._note_closing(self.count, result)
                self._size, self.count = self._size + len(line), self.count + 1

    def _note_closing(self, index: int, result: Mapping[str, Any]) -> None:
        body = (result.get("response") or {}).get("body", {})
        if any(each.get("force_closed") for each in result.get("outputs", choices_of(body))):
            self.force_closed.add(index)

    def begin(self, state: State) -> None:
        """Writes the job's state, and drops any torn line. Call it before `append`."""
        with self._writing():
            state.write(self.path)
            self._file.truncate(self._size)
        self._state = state

    def append(self, results: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        """Adds (index, result) pairs, which must be in order.

        A result whose index is already in the file replaces the old one at the next `sync`.
        """
        new = [_line(result) for index, result in results if index >= self.count]
        self._retried |= {index: _line(result) for index, result in results if index < self.count}
        data = memoryview(b"".join(new))
        with self._writing():
            while data:
                written = self._file.write(data)
                data, self._size = data[written:], self._size + written
        self.count += len(new)
        for index, result in results:
            (self.failed.discard if result["error"] is None else self.failed.add)(index)
            self._note_closing(index, result)
        if time.monotonic() > self._next_sync:
            self.sync()

    def sync(self) -> None:
        """Flushes the results to disk, and checks that the path still leads to them."""
        started, own = time.monotonic(), os.fstat(self._file.fileno())
        deleted = not self.path.exists()
        replaced = not (deleted or os.path.samestat(own, self.path.stat()))
        if replaced or own.st_size != self._size:
            raise OSError(
                f"Another program changed {self.path} while the job wrote it. Check the file: the "
                "same command resumes from the results that it holds."
            )
        with self._writing():
            if deleted:
                logger.warning("%s was deleted while the job ran. It is restored.", self.path)
            if deleted or self._retried:
                self._rewrite()
            if self._state and not state_of(self.path).exists():
                self._state.write(self.path)
            os.fsync(self._file.fileno())
        pause = (time.monotonic() - started) / _SHARE_FOR_SYNCING
        self._next_sync = time.monotonic() + max(_SECONDS_BETWEEN_SYNCS, pause)

    def _rewrite(self) -> None:
        """Copies the file with the retried results in place, then renames the copy over it."""
        target = self.path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_failure:
            with replacing(target) as draft:
                copy = on_failure.enter_context(self._locked(draft))
                self._file.seek(0)
                with (
                    open(self._file.fileno(), "rb", closefd=False) as old,
                    open(copy.fileno(), "ab", closefd=False) as new,
                ):
                    new.writelines(self._retried.get(i, line) for i, line in enumerate(old))
                if target.exists():
                    shutil.copymode(target, draft)
            on_failure.pop_all()
        replaced, self._file, self._retried = self._file, copy, {}
        self._size = os.fstat(copy.fileno()).st_size
        replaced.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Adds the output's path, and advice on resuming, to any OSError in the block."""
        try:
            yield
        except OSError as error:
            message = f"Could not write {self.path} ({error.strerror})."
            raise OSError(f"{message} Once that is mended, the same command resumes.") from error


def _line(result: Mapping[str, Any]) -> bytes:
    text = json.dumps(result, ensure_ascii=False).translate(_SEPARATORS)
    return (text + "\n").encode(errors="backslashreplace")
