"""Makes a request from a row of a table, as the command's flags say."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxllm.batch.cells import as_json, as_text
from jaxllm.batch.template import Template, column_named, missing_column
from jaxllm.entrypoints.asks import Json, conversation, given
from jaxllm.errors import shown


@dataclasses.dataclass(frozen=True)
class Prompting:
    """Holds the flags that shape a job's requests."""

    template: str | None = None
    chat: bool = False
    system_prompt: str | None = None
    labels: list[str] | None = None
    labels_column: str | None = None

    @property
    def settings(self) -> Json:
        """Returns the flags that are set."""
        return {name: value for name, value in vars(self).items() if value not in (None, False)}

    @property
    def reads_columns(self) -> bool:
        return self.template is not None or self.labels_column is not None

    def applied(self, request: Json) -> Json:
        """Returns a request with the flags' labels and roles, where it has none of its own."""
        request = dict(request)
        if self.labels and request.get("labels") is None:
            request["labels"] = self.labels
        if self.chat and isinstance(request.get("prompt"), str) and not request.get("messages"):
            request["messages"] = conversation(request.pop("prompt"), self.system_prompt)
        return request


class RowReader:
    """Knows which columns hold a row's prompt and its labels."""

    def __init__(self, prompting: Prompting, columns: Collection[str]) -> None:
        """Raises unless the table has every column that the flags name."""
        self._prompting, self._messages, self._labels = prompting, None, None
        self._template: Template | None = None
        if prompting.template is not None:
            self._template = Template(prompting.template, columns)
        elif column_named("prompt", columns):
            self._template = Template("{prompt}", columns)
        elif not (messages := column_named("messages", columns)):
            advice = "Say which columns make the prompt, as in --template 'Review: {text}'."
            raise missing_column("prompt", columns, advice)
        else:
            self._messages = messages
        self._inputs = self._template.columns if self._template else [str(self._messages)]
        if (name := prompting.labels_column) is not None:
            self._labels = column_named(name, columns)
            if self._labels is None:
                raise missing_column(name, columns, "Check --labels-column.")
        self.columns = {*self._inputs, *filter(None, [self._labels])}  # Those that it reads.

    def cells(self, row: Mapping[str, Any]) -> dict[str, str]:
        """Returns the texts that make a row's prompt."""
        # A spreadsheet saves the line ends inside a cell as its system's.
        return {name: as_text(row.get(name)).replace("\r\n", "\n") for name in self._inputs}

    def request(self, row: Mapping[str, Any]) -> Json:
        """Returns a row's request. Raises ValueError if its cells make none."""
        cells = self.cells(row)
        if not any(map(str.strip, cells.values())):
            raise ValueError(f"The row has nothing in {' or '.join(map(repr, cells))}.")
        request: Json = {}
        if self._template:
            request["prompt"] = self._template.fill(cells)
        else:
            # In Parquet, each message has the fields of all the others, as nulls.
            messages = _list_in(row, str(self._messages))
            request["messages"] = [given(m) if isinstance(m, dict) else m for m in messages]
        if self._labels:
            request |= self._labels_in(row, self._labels)
        return self._prompting.applied(request)

    def _labels_in(self, row: Mapping[str, Any], column: str) -> Json:
        if not (text := as_text(row.get(column))).strip():
            if self._prompting.labels:
                return {}
            raise ValueError(f"The row has no labels in {column!r}.")
        is_list = text.lstrip().startswith("[")
        labels = _list_in(row, column) if is_list else [*map(str.strip, text.split("|"))]
        if len(labels) < 2:
            raise ValueError(
                f'{column!r} must hold two labels or more, as in yes|no or ["yes", "no"], got '
                f"{shown(text)}."
            )
        return {"labels": list(map(as_text, labels))}


def _list_in(row: Mapping[str, Any], column: str) -> list[Any]:
    """Returns a cell's list, which may be spelled in JSON, or in Python as pandas writes it."""
    text = as_text(row.get(column)).strip()
    for parse in json.loads, ast.literal_eval:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(text), list):
                return list(map(as_json, value))
    raise ValueError(f"{column!r} must hold a list in JSON, got {shown(text)}.")
