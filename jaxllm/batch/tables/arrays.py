"""Converts between Python's values and Arrow's columns."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from jaxllm._utils.columns import encodable
from jaxllm.batch.cells import as_text

_EXACT_IN_FLOAT = 2**53


class ColumnType:
    """Finds the one Arrow type that holds all the JSON values it is shown, without keeping them."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def see(self, value: Any) -> None:
        if isinstance(value, list):
            self._kinds |= {"list", *(f"list of {_kind(each)}" for each in value)}
        elif value is not None:
            self._kinds.add(_kind(value))

    @property
    def arrow(self) -> Any:
        """Returns the type. Objects and mixed values have none, and are kept as JSON text."""
        if "list" not in self._kinds:
            return _scalar_type(self._kinds) or pa.string()
        items = {kind.removeprefix("list of ") for kind in self._kinds - {"list"}}
        only_lists = all(kind.startswith("list") for kind in self._kinds)
        item = _scalar_type(items) if only_lists else None
        return pa.list_(item) if item else pa.string()


def _kind(value: Any) -> str:
    if type(value) is int and abs(value) > _EXACT_IN_FLOAT:
        return "long" if -(2**63) <= value < 2**63 else "huge"
    return type(value).__name__


def _scalar_type(kinds: set[str]) -> Any:
    for allowed, arrow in (
        ({"str"}, pa.string()),
        ({"bool"}, pa.bool_()),
        ({"int", "long"}, pa.int64()),
        ({"int", "float"}, pa.float64()),
    ):
        if kinds <= allowed:
            return arrow
    return None


def array_of(values: Iterable[Any], arrow: Any) -> Any:
    """Returns JSON values as a column of the type that `ColumnType` found for them."""
    if arrow == pa.string():
        values = (None if value is None else as_text(value) for value in values)
    return pa.array(list(map(encodable, values)), arrow)


def values_of(column: Any) -> list[Any]:
    """Returns a column's values. A float32 keeps its digits: 0.1, and not 0.10000000149."""
    if column.type == pa.float32():
        column = column.cast(pa.string()).cast(pa.float64())
    return list(column.to_pylist())
