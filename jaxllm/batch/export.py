"""Writes a job's output as a table, from its input and its journal of results."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxllm._utils.files import replacing
from jaxllm.batch.identity import file_digest
from jaxllm.batch.inputs import Input, Source
from jaxllm.batch.kinds import output_kind
from jaxllm.batch.lines import Surveyed
from jaxllm.batch.state import State, tables_written
from jaxllm.batch.tables.columns import ResultColumns
from jaxllm.batch.tables.writing import write_table
from jaxllm.entrypoints.asks import Json


class Export:
    """Makes the table once every row has a result.

    Parquet cannot be appended to, and neither it nor CSV holds all of a result. So the job runs
    and resumes on a journal beside the table, which is an ordinary output in JSON lines.
    """

    def __init__(self, target: Path) -> None:
        self._target, self.journal = target, target.with_name(target.name + ".jsonl")

    def check_replaceable(self) -> list[str]:
        """Raises if the table is someone's own work. Returns its digest, if it is there."""
        if not self._target.exists():
            return []
        if not self._target.is_file():
            raise ValueError(f"{self._target} is not a regular file. Name another output.")
        digest = file_digest(self._target)
        if self._target.stat().st_size and digest not in tables_written(self.journal):
            raise ValueError(
                f"{self._target} exists, and is not as a job left it. Move or delete it, or name "
                "another output. No finished result will be run again."
            )
        return [digest]

    def write(self, source: Source, state: State, sampling: Mapping[str, Any]) -> None:
        table, schema = source.table(), sampling.get("structured_outputs", {}).get("json")
        columns = ResultColumns(self._results(), table.columns, schema)
        target = self._target.resolve()
        with replacing(target) as draft:
            write_table(draft, output_kind(self._target), table, columns, self._results())
            # Rows that were moved or edited meanwhile would stand beside the wrong results.
            Surveyed(source.path, Input(source, repeats_rows=False), state.lines).check_all()
            # A kill may come before or after the rename, so both tables count as the job's own.
            state.tables = [*self.check_replaceable(), file_digest(draft)]
            state.write(self.journal)

    def _results(self) -> Iterator[Json]:
        with self.journal.open("rb") as file:
            yield from map(json.loads, file)
