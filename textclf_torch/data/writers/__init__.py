"""Write a table a batch at a time, as CSV, TSV, JSON Lines, Parquet, Arrow or a workbook."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.imports import require
from textclf_torch._core.validation import format_setting
from textclf_torch.data.compression import format_suffix, split_compression
from textclf_torch.errors import InputError

# A function that writes a batch, given as columns. Each is a list or an Arrow array.
Write = Callable[[list[Any]], None]

_FORMATS = {".tsv": "tsv", ".jsonl": "jsonl", ".parquet": "parquet", ".xlsx": "xlsx"}
_FORMATS |= {".ndjson": "jsonl", ".pq": "parquet"}
_FORMATS |= dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow")
_MODULES = {"parquet": "arrow", "arrow": "arrow", "xlsx": "workbook"}
# Any other suffix gives CSV, but CSV under one of these would mislead whatever opens the file.
_UNSUPPORTED = {".json", ".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".orc", ".avro", ".wet"}
_UNSUPPORTED |= {".xml", ".html", ".yaml", ".yml", ".pdf", ".docx", ".arff", ".sav", ".dta", ".rds"}
_UNSUPPORTED |= {".pkl", ".pickle", ".npy", ".npz", ".pt", ".h5", ".hdf5", ".tfrecord", ".lance"}
_UNSUPPORTED |= {".db", ".sqlite", ".sqlite3", ".duckdb", ".mbox", ".eml"}
_UNSUPPORTED |= {".zip", ".tar", ".tgz", ".7z", ".lz4", ".br", ".snappy", ".gzip"}


class TableFormat(NamedTuple):
    """What to write: a format such as "jsonl", and a suffix of compression such as ".gz"."""

    name: str = "csv"
    compression: str = ""


class Header(NamedTuple):
    """What a writer needs before any row. `types` and `metadata` are for Parquet and Arrow."""

    names: list[str]
    types: list[Any]
    n_rows: int = 0
    metadata: Any = None


def format_of(target: Path) -> TableFormat:
    """Return the format to write, which is CSV unless the suffix names another."""
    suffix, compression = format_suffix(target), split_compression(target.name)[1]
    if suffix in _UNSUPPORTED or (compression and _FORMATS.get(suffix) in _MODULES):
        raise InputError(
            f"{format_setting('output', str(target))} names a format that cannot be written. "
            "End it in .csv, .tsv, .jsonl, .parquet, .arrow or .xlsx. "
            "The first three may be followed by .gz, .zst, .bz2 or .xz."
        )
    if suffix == ".xlsx":
        require("xlsxwriter", "excel")
    return TableFormat(_FORMATS.get(suffix, "csv"), compression)


def column_types(format: TableFormat) -> Callable[[], Any] | None:
    """Return the class of the items of `Header.types`, or None if the format needs no types."""
    if format.name not in ("parquet", "arrow"):
        return None
    from textclf_torch.data.writers.arrow import ColumnType

    return ColumnType


def open_table(
    file: Path | None, format: TableFormat, header: Header
) -> AbstractContextManager[Write]:
    """Write straight to a local file or, for None, write CSV to standard output."""
    module = import_module(f"{__name__}.{_MODULES.get(format.name, 'text')}")
    compression = [] if format.name in _MODULES else [format.compression]
    opening = getattr(module, f"open_{format.name}")
    writing: AbstractContextManager[Write] = opening(file, header, *compression)
    return writing
