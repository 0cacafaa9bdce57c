"""Reads and writes CSV, TSV and Parquet through PyArrow, some rows at a time."""

try:
    import pyarrow  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"CSV and Parquet need {error.name}: pip install 'jaxllm[tables]'."
    ) from error
