"""Write a table a batch at a time, as CSV, TSV, JSON Lines, Parquet, Arrow or an Excel workbook.

`format_of` chooses the format from a file's name, and `open_table` starts that format's writer.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from textclf_torch._core.imports import require
from textclf_torch._core.validation import format_setting
from textclf_torch.data.open_files import format_suffix, split_compression
from textclf_torch.data.writers.text import open_delimited, open_jsonl
from textclf_torch.data.writers.values import Header, Write
from textclf_torch.errors import InputError

if TYPE_CHECKING:
    from textclf_torch.data.writers.arrow import ColumnType

_FORMATS = {".tsv": "tsv", ".jsonl": "jsonl", ".parquet": "parquet", ".xlsx": "xlsx"}
_FORMATS |= {".ndjson": "jsonl", ".pq": "parquet"}
_FORMATS |= dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow")
# These formats cannot be wrapped in a compression such as .gz.
_BINARY_FORMATS = ("parquet", "arrow", "xlsx")
# An unknown suffix gets CSV. These suffixes are refused, because they promise another format.
_UNSUPPORTED = {".json", ".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".orc", ".avro", ".wet"}
_UNSUPPORTED |= {".xml", ".html", ".yaml", ".yml", ".pdf", ".docx", ".arff", ".sav", ".dta", ".rds"}
_UNSUPPORTED |= {".pkl", ".pickle", ".npy", ".npz", ".pt", ".h5", ".hdf5", ".tfrecord", ".lance"}
_UNSUPPORTED |= {".db", ".sqlite", ".sqlite3", ".duckdb", ".mbox", ".eml"}
_UNSUPPORTED |= {".zip", ".tar", ".tgz", ".7z", ".lz4", ".br", ".snappy", ".gzip"}


class TableFormat(NamedTuple):
    """An output's format, such as "jsonl", and its compression suffix, such as ".gz" or ""."""

    name: str = "csv"
    compression: str = ""

    @property
    def is_typed(self) -> bool:
        """Whether the file has a schema, so that each column's type must be known in advance."""
        return self.name in ("parquet", "arrow")


def format_of(target: Path) -> TableFormat:
    """Return the format in which to write a file, which is CSV unless its suffix names another."""
    suffix = format_suffix(target)
    name = _FORMATS.get(suffix, "csv")
    _, compression = split_compression(target.name)
    if suffix in _UNSUPPORTED or (compression and name in _BINARY_FORMATS):
        raise InputError(
            f"{format_setting('output', str(target))} names a format that cannot be written. "
            "End the name in .csv, .tsv, .jsonl, .parquet, .arrow or .xlsx. "
            "To compress one of the first three, add .gz, .zst, .bz2 or .xz."
        )
    if name == "xlsx":
        require("xlsxwriter", "excel")
    return TableFormat(name, compression)


def column_types(format: TableFormat) -> "Callable[[], ColumnType] | None":
    """Return the class that infers a column's Arrow type, or None if the format has no schema."""
    if not format.is_typed:
        return None
    from textclf_torch.data.writers.arrow import ColumnType

    return ColumnType


def open_table(
    file: Path | None, format: TableFormat, header: Header
) -> AbstractContextManager[Write]:
    """Open a table for writing. The context manager yields a function that writes one batch.

    `file` is a local path, which is written directly and not atomically. If it is None, CSV goes to
    standard output.
    """
    if file is None or format.name in ("csv", "tsv"):
        delimiter = "\t" if format.name == "tsv" else ","
        return open_delimited(file, header, format.compression, delimiter)
    if format.name == "jsonl":
        return open_jsonl(file, header, format.compression)
    # The remaining writers are imported late, because xlsxwriter is optional and pyarrow is slow.
    if format.name == "xlsx":
        from textclf_torch.data.writers.workbook import open_xlsx

        return open_xlsx(file, header)
    from textclf_torch.data.writers.arrow import open_arrow, open_parquet

    return open_parquet(file, header) if format.name == "parquet" else open_arrow(file, header)
