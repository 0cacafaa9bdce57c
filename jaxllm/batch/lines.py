"""Reads a file of JSON lines, however it was saved, one line at a time."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxllm._limits import BATCH_LINE_CHARACTERS


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    index: int  # Among the lines that are not blank, from 0.
    number: int  # As an editor counts.
    text: str | None  # None past the limit.

    def fields(self) -> dict[str, Any]:
        """Raises ValueError unless it holds a JSON object."""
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
    if text == "NaN":  # What pandas holds for an empty cell.
        return None
    if not math.isfinite(number := float(text)):
        raise ValueError(f"It holds {text:.40}, which is not finite. Write null or a number.")
    return number


def read_lines(path: Path) -> Iterator[Line]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file. A job must be able to read it again.")
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    with path.open(encoding=encoding, errors=errors) as file:
        index = number = 0
        while text := file.readline(BATCH_LINE_CHARACTERS + 1):
            number, whole = number + 1, len(text.rstrip("\n")) <= BATCH_LINE_CHARACTERS
            while not whole and text and not text.endswith("\n"):
                text = file.readline(2**20)
            # Joining files leaves their byte-order marks inside.
            if (text := text.lstrip("\ufeff").strip()) or not whole:
                yield Line(index, number, text if whole else None)
                index += 1


def survey(path: Path) -> tuple[int, str]:
    """Counts the requests, and gives a digest that saving the file another way does not change."""
    count, digest = 0, hashlib.sha256()
    try:
        for line in read_lines(path):
            count += 1
            digest.update((line.text or "").encode(errors="surrogatepass") + b"\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {error.encoding}. Save it as UTF-8.") from error
    return count, digest.hexdigest()
