"""Writes the input's rows, with their results beside them, as CSV, TSV or Parquet."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from jaxllm.batch.cells import as_text
from jaxllm.batch.kinds import DELIMITERS
from jaxllm.batch.tables.arrays import array_of, values_of
from jaxllm.batch.tables.columns import ResultColumns, samples_of
from jaxllm.batch.tables.reading import Table
from jaxllm.entrypoints.asks import Json

# A spreadsheet may trim a cell's spaces before it looks for a formula.
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_NUMBER = re.compile(r" *[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)? *")


def write_table(
    path: Path, kind: str, table: Table, columns: ResultColumns, results: Iterator[Json]
) -> None:
    """Writes a row for each sample of each result."""
    schema = pa.schema([*table.schema, *columns.schema], table.schema.metadata)
    if kind == "parquet":
        writer = pa.parquet.ParquetWriter(path, schema)
    else:
        schema = pa.schema((_never_a_formula(name), pa.string()) for name in schema.names)
        options = pa.csv.WriteOptions(delimiter=DELIMITERS[kind])
        writer = pa.csv.CSVWriter(path, schema, write_options=options)
    with writer:
        for arrays in _joined(table, columns, results):
            cells = arrays if kind == "parquet" else list(map(_for_csv, arrays))
            writer.write_batch(pa.record_batch(cells, schema=schema))


def _joined(table: Table, columns: ResultColumns, results: Iterator[Json]) -> Iterator[list[Any]]:
    """Yields all the columns of some rows at a time."""
    for batch in table.batches():
        origins, rows = [], []
        for index, result in enumerate(itertools.islice(results, len(batch))):
            for sample in samples_of(result):
                origins.append(index)
                rows.append(columns.cells(sample))
        if rows:
            own = map(array_of, zip(*rows, strict=True), columns.schema.types)
            yield [*(_rows_at(column, origins) for column in batch.columns), *own]


def _rows_at(column: Any, indices: list[int]) -> Any:
    """Takes a column's rows by ascending indices. Unlike Arrow's `take`, it works on every type."""
    if indices[-1] + 1 == len(indices):
        return column.slice(0, len(indices))
    return pa.concat_arrays([column.slice(index, 1) for index in indices])


def _for_csv(column: Any) -> Any:
    return pa.array([_never_a_formula(as_text(v)) or None for v in values_of(column)], pa.string())


def _never_a_formula(text: str) -> str:
    """Puts an apostrophe before a text that a spreadsheet would run."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
