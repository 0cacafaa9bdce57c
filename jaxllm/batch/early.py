"""Keeps the results that finish before an earlier line's, so that a kill does not lose them."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxllm._utils.files import replacing
from jaxllm.batch.lines import DIGEST_BYTES
from jaxllm.batch.state import State
from jaxllm.entrypoints.asks import Json

_FORMAT = 1
_SPARE_LINES = 1024  # The file is written anew once it has this many that are no longer needed.


def early_of(output: Path) -> Path:
    """Returns the path of an output's `.early` file."""
    return output.with_name(output.name + ".early")


class EarlyResults:
    """Mirrors a job's unwritten results in its `.early` file, which `docs/batch.md` describes.

    The file only saves work. Whatever in it is torn, or belongs to another job, is computed again.
    """

    def __init__(self, output: Path, state: State, is_pending: Callable[[int], bool]) -> None:
        self._path, self._digests, self._is_pending = early_of(output), state.lines, is_pending
        fields = vars(state) | {"lines": None, "mended": None}
        del fields["tables"]  # They have no bearing on a result.
        job = json.dumps(fields, sort_keys=True)
        self._head = {"format": _FORMAT, "job": hashlib.sha256(job.encode()).hexdigest()}
        self._saved: set[int] = set()  # The indices that this run has put in the file.

    def read(self) -> dict[int, Json]:
        """Returns the results that an earlier run of this job left, by index."""
        found = {}
        with (
            contextlib.suppress(FileNotFoundError, ValueError, TypeError),
            self._path.open() as file,
        ):
            for line in file if json.loads(file.readline()) == self._head else ():
                index, digest, result = json.loads(line)
                if digest == self._digest(index) and self._is_pending(index):
                    found[index] = result
        return found

    def save(self, results: Mapping[int, Json]) -> None:
        """Takes all the results that wait. Errors are left out, so a resumed job tries again."""
        good = {index for index, result in results.items() if result["error"] is None}
        with contextlib.suppress(OSError):  # Writing the output reports a full disk.
            if not (new := good - self._saved):
                return
            if not self._saved or len(self._saved) > 2 * len(good) + _SPARE_LINES:
                with replacing(self._path) as draft:
                    draft.write_text(_line(self._head) + self._lines(results, good))
                self._saved = good
            else:
                self._saved |= new
                with self._path.open("a") as file:
                    file.write(self._lines(results, new))

    def _lines(self, results: Mapping[int, Json], indices: set[int]) -> str:
        return "".join(_line([index, self._digest(index), results[index]]) for index in indices)

    def _digest(self, index: int) -> str:
        return self._digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES].hex()


def _line(value: Any) -> str:
    return json.dumps(value) + "\n"
