"""Reads the columns of pandas, NumPy, Arrow and `datasets`, without importing any of them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm.errors import VLLMValidationError


def is_many(value: Any) -> bool:
    """Returns whether the value is a collection of rows, and not a string, a dict or a scalar."""
    single = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not single and not _is_arrow_scalar(value)


def check_not_table(name: str, value: Any) -> None:
    """Raises for a whole table, because iterating one gives its columns and not its rows."""
    if hasattr(type(value), "columns") and hasattr(type(value), "shape"):
        names = list(getattr(value, "column_names", value.columns))
        example = repr(names[0]) if names else "name"
        raise VLLMValidationError(
            f"{name} is a table with the columns {names[:8]}. Pass one column, such as "
            f"table[{example}].",
            parameter=name,
        )


def rows_of(name: str, column: Any) -> list[Any]:
    """Returns the values of a column as a list."""
    check_not_table(name, column)
    for method in "to_pylist", "tolist":
        if hasattr(column, method):
            return list(getattr(column, method)())
    return list(column)


def scalar(value: Any) -> Any:
    """Unwraps Arrow's scalars, and arrays of no dimensions."""
    if _is_arrow_scalar(value):
        return value.as_py()
    return value.item() if getattr(value, "ndim", None) == 0 else value


def plain(value: Any, *, drop_nulls: bool = False) -> Any:
    """Copies nested containers as lists and dicts. `drop_nulls` omits keys with null values."""
    if isinstance(value := scalar(value), Mapping):
        entries = ((key, plain(each, drop_nulls=drop_nulls)) for key, each in value.items())
        return {key: each for key, each in entries if not (drop_nulls and is_null(each))}
    is_tensor = getattr(value, "ndim", 0) > 1 and getattr(value, "dtype", object) != object  # noqa: E721
    if is_many(value) and not is_tensor:  # A tensor may be a picture.
        return [plain(each, drop_nulls=drop_nulls) for each in rows_of("It", value)]
    return value


def is_null(value: Any) -> bool:
    if type(value).__name__ == "NAType":  # This is `pandas.NA`.
        return True
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_from_arrow(value: Any) -> bool:
    """Returns whether a column is stored in Arrow.

    Arrow gives every dict of a column the keys of all its rows, with nulls in the gaps.
    """
    if hasattr(getattr(value, "dtype", None), "pyarrow_dtype"):  # A pandas column backed by Arrow.
        return True
    return type(value).__module__.partition(".")[0] in ("pyarrow", "datasets", "polars")


def _is_arrow_scalar(value: Any) -> bool:
    return hasattr(value, "as_py")


def encodable(value: Any) -> Any:
    """Escapes any half of a surrogate pair, which JSON can hold and UTF-8 cannot."""
    if isinstance(value, list):
        return list(map(encodable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
