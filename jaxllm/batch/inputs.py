"""Presents a job's input, of whichever kind, as lines of requests."""

import collections
import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.batch.cells import as_json
from jaxllm.batch.formats import OwnFormat, format_of
from jaxllm.batch.kinds import input_kind
from jaxllm.batch.lines import Line, check_is_json, check_is_regular, read_lines
from jaxllm.batch.prompting import Prompting, RowReader
from jaxllm.entrypoints.asks import Json

if TYPE_CHECKING:
    from jaxllm.batch.tables.reading import Table

logger = logging.getLogger(__name__)

_LIKELY_OPTIONS = {"max_tokens", "temperature", "top_p", "top_k", "stop", "adapter"}


@dataclasses.dataclass(frozen=True)
class Source:
    """Names the input file, and says how to read it."""

    path: Path
    prompting: Prompting = dataclasses.field(default_factory=Prompting)
    encoding: str | None = None
    delimiter: str | None = None

    def table(self) -> "Table":
        """Opens the file as a table, in which the keys of JSON lines are columns."""
        from jaxllm.batch.tables import reading  # Late, as it needs the extra.

        if (kind := input_kind(self.path)) == "json":
            return reading.JsonTable(lambda: map(_row_in, read_lines(self.path)))
        if kind == "parquet":
            return reading.ParquetTable(self.path)
        return reading.CsvTable(self.path, kind, self.encoding, self.delimiter)


class Input:
    """Yields the lines of a source, as often as it is iterated over."""

    def __init__(self, source: Source, *, repeats_rows: bool) -> None:
        """With `repeats_rows`, the request of a row holds all its cells, for the result to repeat.

        Raises if the file is not of its name's kind, or lacks a column.
        """
        self._path, self._prompting, self._repeats = source.path, source.prompting, repeats_rows
        self._table: Table | None = None
        self._reader: RowReader | None = None
        check_is_regular(self._path)
        kind = input_kind(self._path)
        if kind in ("json", "parquet") and (source.encoding or source.delimiter):
            raise ValueError("--encoding and --delimiter are only for a .csv or .tsv input.")
        if kind != "json":
            self._table = source.table()
            self._reader = RowReader(self._prompting, self._table.columns)
            return
        check_is_json(self._path)
        if self._prompting.reads_columns:
            keys = dict.fromkeys(key for line in read_lines(self._path) for key in _row_in(line))
            self._reader = RowReader(self._prompting, keys)

    def warn(self) -> None:
        """Warns of what a table may not mean: empty cells, and columns that look like options."""
        if not (self._table and self._reader):
            return
        others = set(self._table.columns) - self._reader.columns
        if named := sorted(others & _LIKELY_OPTIONS):
            logger.warning("The columns %s are only kept. Give a table's options as flags.", named)
        counts, firsts = collections.Counter[str](), dict[str, int]()
        for number, row in enumerate(self._table.rows(self._reader.columns), 1):
            for name, text in self._reader.cells(row).items():
                if not text.strip():
                    counts[name] += 1
                    firsts.setdefault(name, number)
        for name, count in counts.items():
            message = "%r is empty in %d of the rows, first in row %d below the header."
            logger.warning(message, name, count, firsts[name])

    def __iter__(self) -> Iterator[Line]:
        if self._table and self._reader:
            rows = self._table.rows(None if self._repeats else self._reader.columns)
            return (self._of_row(index, index + 1, row) for index, row in enumerate(rows))
        lines = read_lines(self._path)
        return map(self._with_flags, lines) if self._prompting.settings else lines

    def _with_flags(self, line: Line) -> Line:
        try:
            fields = line.fields()
        except ValueError:  # The line gets this error as its result later.
            return line
        if self._reader:
            return self._of_row(line.index, line.number, fields)
        if type(format_of(fields, line.index)) is not OwnFormat:
            return line
        return Line(line.index, line.number, json.dumps(self._prompting.applied(fields)))

    def _of_row(self, index: int, number: int, row: Json) -> Line:
        assert self._reader
        head: Any = as_json({"id": row.get("id"), "metadata": row}) if self._repeats else {}
        try:
            return Line(index, number, json.dumps(head | self._reader.request(row)))
        except ValueError as error:
            return Line(index, number, json.dumps(head), str(error))


def _row_in(line: Line) -> Json:
    """Returns a line's keys and values. A line that is not a JSON object has none."""
    with contextlib.suppress(ValueError):
        return line.fields()
    return {}
