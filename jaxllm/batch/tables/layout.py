"""Finds the delimiter and the header of a CSV file, and checks its rows.

PyArrow reads the cells. It names no line in its errors, and it takes an unclosed quote for one cell
that holds the following rows, so this pass uses the `csv` module.
"""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from jaxllm._utils.request_limits import BATCH_LINE_CHARACTERS
from jaxllm.batch.kinds import DELIMITERS
from jaxllm.errors import invalid

_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*')
_QUOTED = re.compile(r'"[^"]*("|$)')
_USUAL_DELIMITERS = ",;\t|"


class Layout:
    """Holds what PyArrow must be told about a file."""

    def __init__(self, path: Path, kind: str, encoding: str | None, delimiter: str | None) -> None:
        self._path, self.encoding = path, _checked(encoding or "utf-8")
        self.names: list[str] = []
        self.header_lines = 0  # The lines up to the header's end, with any blank ones before it.
        self.has_rows = False
        self.longest = 0  # The most characters that a row has.
        self.kept: list[int] = []  # The indices of the columns that have a name or a cell.
        limit = csv.field_size_limit(BATCH_LINE_CHARACTERS)
        try:
            with io.TextIOWrapper(pa.input_stream(path), self.encoding, newline="") as file:
                first, skipped = self._first_line(file)
                hint = _EXCELS_HINT.fullmatch(first)
                self.delimiter = delimiter or (hint[1] if hint else _delimiter_in(first, kind))
                if len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n':
                    raise invalid("--delimiter", self.delimiter, r"be one character, or \t")
                self._scan(itertools.chain(["\n" if hint else first], file), skipped)
        except UnicodeError:
            raise self._not_text() from None
        except OSError as error:  # PyArrow's message for damaged gzip does not name the file.
            raise OSError(f"Could not read {path}: {error}") from error
        finally:
            csv.field_size_limit(limit)

    def _first_line(self, file: Iterator[str]) -> tuple[str, int]:
        """Returns the first line that is not blank, and how many came before it."""
        for skipped, line in enumerate(file):
            if "\0" in line:
                raise self._not_text()
            if (line := line.lstrip("\ufeff")).strip():
                return line, skipped
        return "", 0

    def _scan(self, lines: Iterable[str], skipped: int) -> None:
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True)
        number, empty = skipped + 1, set[int]()
        try:
            for cells in reader:
                if not is_blank(cells):
                    if not self.names:
                        self.names = [cell.strip() for cell in cells]
                        self.header_lines = skipped + reader.line_num
                        empty = {index for index, name in enumerate(self.names) if not name}
                    elif len(cells) != len(self.names):
                        raise self._ragged(number, len(cells))
                    else:
                        self.has_rows = True
                    empty = {index for index in empty if not cells[index].strip()}
                self.longest = max(self.longest, sum(map(len, cells)) + 3 * len(cells))
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"The row at line {number} of {self._path} has a stray or unclosed quote "
                f'({error}). Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None
        if not self.names:
            raise ValueError(f"{self._path} is empty. It needs a header that names its columns.")
        self.kept = [index for index in range(len(self.names)) if index not in empty]

    def _ragged(self, number: int, count: int) -> ValueError:
        return ValueError(
            f"Line {number} of {self._path} has {count} cells, and the header on line "
            f"{self.header_lines} has {len(self.names)}. Delete any title, comment or footer, "
            f"fill in missing cells, and quote a cell that holds {self.delimiter!r}. If another "
            "character parts the cells, pass it as --delimiter."
        )

    def _not_text(self) -> ValueError:
        return ValueError(
            f'{self._path} is not {self.encoding} text. Save it as "CSV UTF-8", or name its '
            'encoding: --encoding cp1252 for Excel\'s plain "CSV" in Western languages, or '
            '--encoding utf-16 for its "Unicode Text".'
        )


def is_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def _checked(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise invalid("--encoding", encoding, "be a name such as cp1252 or utf-16") from None
    return codecs.lookup(encoding).name


def _delimiter_in(header: str, kind: str) -> str:
    """Returns the delimiter that the header has most of. In a tie, that of the file's kind wins."""
    if kind == "tsv" and "\t" in header:
        return "\t"
    return max(DELIMITERS[kind] + _USUAL_DELIMITERS, key=_QUOTED.sub("", header).count)
