"""Tells the kind of an input or output file from its name."""

from pathlib import Path

_TABLES = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"
_NOT_WRITTEN = ".gz", ".bz2", ".xz", ".zst", ".zip", ".arrow", *_WORKBOOKS
DELIMITERS = {"csv": ",", "tsv": "\t"}


def input_kind(path: Path) -> str:
    """Returns "csv", "tsv", "parquet" or, for any other name, "json"."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _WORKBOOKS:
        raise ValueError(f'{path} is a workbook. Save its sheet as "CSV UTF-8", and pass that.')
    return _TABLES.get(suffix, "json")


def output_kind(path: Path) -> str:
    """Is like `input_kind`, but refuses the names of kinds that a job cannot write."""
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise ValueError(
            f"Results are plain JSON lines, CSV, TSV or Parquet, so {path} needs a name like "
            "out.jsonl, out.csv or out.parquet."
        )
    return _TABLES.get(suffix, "json")
