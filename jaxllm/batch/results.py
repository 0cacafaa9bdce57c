"""The output file, which also records progress, and the file beside it that names the job."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from jaxllm._files import flush, lock

FORMAT = 1
_SECONDS_BETWEEN_SYNCS = 5
# Valid inside JSON strings, but some readers end a line at them.
_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def state_of(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


class Results:
    """Whole lines are results, in input order. A last line without its end does not count."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file. A job must be able to read it again.")
        self._path, self._state = path, state_of(path)
        self._synced = time.monotonic()
        self.count = self.errors = 0
        # Of the engine that began it.
        self.max_model_len: int | None = None
        self.dtype: str | None = None

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("ab", buffering=0)
        if not lock(self._file.fileno(), wait=False):
            self._file.close()
            raise ValueError(f"Another job is writing {self._path}. Wait for it, or stop it.")
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def begin(self, job: Mapping[str, Any], max_model_len: int, dtype: str) -> None:
        """Before the first result."""
        state = {"format": FORMAT, **job, "max_model_len": max_model_len, "dtype": dtype}
        self._state.write_text(json.dumps(state, indent=2))
        flush(self._state, self._state.parent)

    def resume(self, job: Mapping[str, Any], ids: Iterable[Any]) -> None:
        """Takes up the results that are there, if they are this job's. `ids` are the input's."""
        if not self._path.stat().st_size:
            return
        self._check(job)
        size, expected = 0, iter(ids)
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                try:
                    result = json.loads(line)
                    sound, failed = result["id"] == next(expected), result["error"] is not None
                except (ValueError, LookupError, TypeError, StopIteration):
                    if not file.peek(1):
                        break
                    sound = failed = False
                if not sound:
                    raise ValueError(
                        f"Line {self.count + 1} of {self._path} is not the result of request "
                        f"{self.count + 1}. Delete it and the lines after it, and run again."
                    )
                size, self.count, self.errors = (
                    size + len(line),
                    self.count + 1,
                    self.errors + failed,
                )
        self._file.truncate(size)

    def _check(self, job: Mapping[str, Any]) -> None:
        way_out = f"Choose another output, or delete {self._path} to start again."
        try:
            state = dict(json.loads(self._state.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            message = f"{self._path} is not empty, and {self._state} is missing or damaged."
            raise ValueError(f"{message} {way_out}") from None
        if (version := state.get("format")) != FORMAT:
            raise ValueError(
                f"{self._state} has format {version}, and this jaxllm reads {FORMAT}. Upgrade."
            )
        for name in ("input", "model"):
            if state.get(name) != job[name]:
                raise ValueError(f"{self._path} holds results for another {name}. {way_out}")
        self.max_model_len, self.dtype = state.get("max_model_len"), state.get("dtype")
        then, now = state.get("settings", {}), job["settings"]
        if self.dtype and "dtype" in now:  # It may name what "auto" meant.
            then["dtype"] = self.dtype
        for name in sorted({*then, *now}):
            if then.get(name) != now.get(name):
                was = f"{name}={then[name]!r}" if name in then else f"{name} unset"
                raise ValueError(
                    f"{self._path} was begun with {was}. Resume with the same. {way_out}"
                )

    def append(self, results: list[dict[str, Any]]) -> None:
        lines = (
            json.dumps(result, ensure_ascii=False).translate(_SEPARATORS) for result in results
        )
        data = memoryview("".join(line + "\n" for line in lines).encode(errors="backslashreplace"))
        try:
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                self.sync()
        except OSError as error:
            message = f"Could not write {self._path} ({error.strerror})."
            raise OSError(f"{message} Once that is mended, the same command resumes.") from error
        self.count += len(results)
        self.errors += sum(result["error"] is not None for result in results)

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()
