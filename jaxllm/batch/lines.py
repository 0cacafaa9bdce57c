"""Reads the requests of a file of JSON lines, or of a JSON array, however it was saved."""

import contextlib
import dataclasses
import gzip
import hashlib
import io
import json
import logging
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxllm._utils.request_limits import BATCH_ARRAY_CHARACTERS, BATCH_LINE_CHARACTERS

logger = logging.getLogger(__name__)

DIGEST_BYTES = 8
_LEADING_SPACE = 1000
_OBJECT = re.compile(r'\{\s*["}]')
_COLUMN = re.compile(r'"(prompt|messages|body)": ?\{"0":')  # pandas' default `to_json` writes this.
_GZIP = b"\x1f\x8b"


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    """Holds the text of one request, and its place in the input file."""

    index: int  # The index among the lines that are not blank, from 0.
    number: int  # The line number in the file, or the position in an array or a table, from 1.
    text: str | None  # None if the line is too long.
    problem: str | None = None  # Why a table's row makes no request.

    @property
    def data(self) -> bytes:
        """Returns the line as UTF-8, whatever the file's encoding and line ends are."""
        return (self.text or "").encode(errors="surrogatepass") + b"\n"

    @property
    def digest(self) -> bytes:
        return hashlib.blake2b(self.data, digest_size=DIGEST_BYTES).digest()

    def fields(self) -> dict[str, Any]:
        """Parses the line. Raises ValueError unless it holds a JSON object."""
        if self.text is None:
            raise ValueError(f"It is past the limit of {BATCH_LINE_CHARACTERS:,} characters.")
        try:
            self.text.encode()
            fields = json.loads(self.text, parse_constant=_finite, parse_float=_finite)
        except UnicodeEncodeError as error:
            raise ValueError(f"Column {error.start + 1} is not UTF-8. Save it as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"It is not JSON at column {error.colno}: {error.msg}.") from None
        except RecursionError:
            raise ValueError("It is nested too deeply.") from None
        if not isinstance(fields, dict):
            raise ValueError("It must hold one JSON object, with a 'prompt' or 'messages'.")
        return fields


def _finite(text: str) -> float | None:
    """Parses a JSON float. NaN becomes None, and an infinity raises ValueError."""
    if text == "NaN":  # pandas stores an empty cell as NaN.
        return None
    if not math.isfinite(number := float(text)):
        raise ValueError(f"It holds {text:.40}, which is not finite. Write null or a number.")
    return number


def read_lines(path: Path) -> Iterator[Line]:
    """Yields the requests of a file of JSON lines or a JSON array, plain or in gzip."""
    try:
        with _open_text(path) as file:
            is_array = file.read(_LEADING_SPACE).lstrip().startswith("[")
            file.seek(0)
            yield from _array(path, file) if is_array else _lines(file)
    except UnicodeDecodeError as error:
        raise _other_kind(path, f"is not valid {error.encoding} text") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error


def _open_text(path: Path) -> TextIO:
    """Opens a file as text, detecting gzip and the encoding from its first bytes."""
    with path.open("rb") as start:
        opener: Any = gzip.open if start.read(2) == _GZIP else open
    with opener(path, "rb") as start:
        encoding = json.detect_encoding(start.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(opener(path, "rb"), encoding, errors)


def _lines(file: TextIO) -> Iterator[Line]:
    index = number = 0
    while text := file.readline(BATCH_LINE_CHARACTERS + 1):
        number, whole = number + 1, len(text.rstrip("\n")) <= BATCH_LINE_CHARACTERS
        while not whole and text and not text.endswith("\n"):
            text = file.readline(2**20)
        # Joining files leaves their byte-order marks inside.
        if (text := text.lstrip("\ufeff").strip()) or not whole:
            yield Line(index, number, text if whole else None)
            index += 1


def _array(path: Path, file: TextIO) -> Iterator[Line]:
    """Reads the file as one JSON array, and returns its elements as lines."""
    text = file.read(BATCH_ARRAY_CHARACTERS + 1)
    try:
        if len(text) > BATCH_ARRAY_CHARACTERS:
            raise ValueError(f"it has over {BATCH_ARRAY_CHARACTERS:,} characters")
        elements = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = f"{path} cannot be read as a JSON array: {error}"
        raise ValueError(f"{problem}. Mend it, or save one request a line.") from None
    texts = (json.dumps(element, ensure_ascii=False) for element in elements)
    return (Line(index, index + 1, text) for index, text in enumerate(texts))


def _other_kind(path: Path, problem: str) -> ValueError:
    return ValueError(
        f"{path} {problem}. A file of this name is read as JSON lines or a JSON array, plain or in "
        "gzip. The name of a table must end in .csv, .tsv or .parquet. Save a workbook or plain "
        "text as CSV, with a header. From pandas, use to_parquet(path)."
    )


def check_is_regular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. A job must be able to read it again.")


def check_is_json(path: Path) -> None:
    """Raises if a file is not empty, and yet no line of it begins as a JSON object does."""
    line = None
    for line in read_lines(path):
        if not line.index and _COLUMN.search(line.text or ""):
            raise _other_kind(path, "holds a table by columns")
        if _OBJECT.match(line.text or "{}"):
            return
    if line:
        raise _other_kind(path, "holds no JSON object of a request")


def survey(lines: Iterable[Line]) -> bytes:
    """Returns the digests of all requests, concatenated."""
    digests = bytearray()
    for line in lines:
        digests += line.digest
    return bytes(digests)


class Surveyed:
    """Reads the input again, and stops at the first line that differs from what `survey` found."""

    def __init__(self, path: Path, lines: Iterable[Line], digests: bytes) -> None:
        self._path, self._lines, self._digests = path, lines, digests
        self.total, self._unchanged, self._grown = len(digests) // DIGEST_BYTES, 0, False

    def __iter__(self) -> Iterator[Line]:
        with contextlib.suppress(ValueError, FileNotFoundError):  # `check` reports the change.
            for line in self._lines:
                self._grown = line.index == self.total
                if not self._digests.startswith(line.digest, line.index * DIGEST_BYTES):
                    return
                self._unchanged = line.index + 1
                yield line

    def check(self) -> None:
        """Raises if the input changed, and warns if it grew. Call it after the last line."""
        self._check_unchanged()
        if self._grown:
            logger.warning("%s has grown. The same command runs the new lines.", self._path)

    def check_all(self) -> None:
        """Reads the whole input, and raises if it changed."""
        for _ in self:
            pass
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._unchanged < self.total:
            raise ValueError(
                f"{self._path} changed while the job ran, at request {self._unchanged + 1}. The "
                "results before that are sound. Restore the input and run the same command, or "
                "choose another output."
            )


def prefix_with_digest(path: Path, digest: str | None) -> int | None:
    """Returns how many leading requests together have this SHA-256, or None if no prefix does.

    Format 1 of the state file recorded only this digest of the input.
    """
    running = hashlib.sha256()
    for line in read_lines(path):
        running.update(line.data)
        if running.hexdigest() == digest:
            return line.index + 1
    return None
