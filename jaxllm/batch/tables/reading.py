"""Reads a file of each kind as batches of rows."""

import abc
import collections
import itertools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from jaxllm.batch.tables.arrays import ColumnType, array_of, values_of
from jaxllm.batch.tables.layout import Layout, is_blank
from jaxllm.entrypoints.asks import Json
from jaxllm.errors import shown

_ROWS = 1024  # The most rows of a batch.
_BLOCK_BYTES = 2**18
_BYTES_A_CHARACTER = 4


class Table(abc.ABC):
    """Has an Arrow schema, and can be read any number of times."""

    schema: Any

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    @abc.abstractmethod
    def batches(self, columns: Collection[str] | None = None) -> Iterator[Any]:
        """Yields record batches, which have at least these columns, or by default all."""

    def rows(self, columns: Collection[str] | None) -> Iterator[Json]:
        names = self.columns if columns is None else list(columns)
        for batch in self.batches(columns):
            for cells in zip(*(values_of(batch[name]) for name in names), strict=True):
                yield dict(zip(names, cells, strict=True))

    def _check_names(self, path: Path) -> None:
        for name, count in collections.Counter(self.columns).items():
            if count > 1:
                what = f"named {name!r}" if name else "without a name"
                raise ValueError(
                    f"The header of {path} has {count} columns {what}: {shown(self.columns)}. "
                    "Delete any title above it, and give each column its own name, in one row."
                )


class CsvTable(Table):
    """Keeps every cell as the text that it is, and skips blank rows."""

    def __init__(self, path: Path, kind: str, encoding: str | None, delimiter: str | None) -> None:
        self._path, self._layout = path, (layout := Layout(path, kind, encoding, delimiter))
        self.schema = pa.schema((layout.names[index], pa.string()) for index in layout.kept)
        self._check_names(path)

    def batches(self, columns: Collection[str] | None = None) -> Iterator[Any]:
        layout = self._layout
        numbers = list(map(str, range(len(layout.names))))  # Names may be empty or repeated.
        reading = pa.csv.ReadOptions(
            use_threads=False,
            block_size=max(_BLOCK_BYTES, _BYTES_A_CHARACTER * layout.longest),
            skip_rows=layout.header_lines,
            column_names=numbers,
            encoding=layout.encoding,
        )
        # The layout has refused every row of another width, except the blank ones.
        parsing = pa.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda _: "skip",
        )
        converting = pa.csv.ConvertOptions(
            column_types=dict.fromkeys(numbers, pa.string()),
            include_columns=[numbers[index] for index in layout.kept],
        )
        if not layout.has_rows:
            return
        with pa.csv.open_csv(self._path, reading, parsing, converting) as blocks:
            for block in blocks:
                for start in range(0, len(block), _ROWS):
                    batch = block.slice(start, _ROWS).rename_columns(self.columns)
                    rows = zip(*map(values_of, batch.columns), strict=True)
                    yield batch.filter([not is_blank(cells) for cells in rows])


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.schema = file.schema_arrow
        self._check_names(path)

    def _open(self) -> Any:
        try:
            # With these options, a large row group is not read whole.
            return pa.parquet.ParquetFile(self._path, buffer_size=_BLOCK_BYTES, pre_buffer=False)
        except pa.ArrowException as error:
            raise ValueError(f"{self._path} is damaged, or is not Parquet: {error}") from error

    def batches(self, columns: Collection[str] | None = None) -> Iterator[Any]:
        with self._open() as file:
            names = None if columns is None else list(columns)
            yield from file.iter_batches(_ROWS, columns=names, use_threads=False)


class JsonTable(Table):
    """Has a column for each key that any of some JSON objects has."""

    def __init__(self, objects: Callable[[], Iterator[Json]]) -> None:
        self._objects = objects
        types = collections.defaultdict[str, ColumnType](ColumnType)
        for each in objects():
            for key, value in each.items():
                types[key].see(value)
        self.schema = pa.schema((key, found.arrow) for key, found in types.items())

    def batches(self, columns: Collection[str] | None = None) -> Iterator[Any]:
        objects = self._objects()
        while rows := list(itertools.islice(objects, _ROWS)):
            if not self.columns:  # No line is an object, and each still has its error.
                yield pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct([])))
                continue
            arrays = [array_of((row.get(f.name) for row in rows), f.type) for f in self.schema]
            yield pa.record_batch(arrays, schema=self.schema)
