"""Write a table a batch at a time, in the format that the file's suffix names."""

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
_MODULES = {"parquet": "parquet", "xlsx": "workbook"}
_UNSUPPORTED = (".json", ".xls", ".xlsm", ".ods")


class Header(NamedTuple):
    """The facts that a writer needs before any row. `types` and `metadata` are for Parquet."""

    names: list[str]
    types: list[Any]
    n_rows: int = 0
    metadata: Any = None


def format_of(target: Path | None) -> str:
    """Return the format to write, which is CSV unless the suffix names another."""
    suffix = format_suffix(target) if target else ""
    compressed = target and split_compression(target.name)[1]
    if suffix in _UNSUPPORTED or (compressed and _FORMATS.get(suffix) in _MODULES):
        raise InputError(
            f"{format_setting('output', str(target))} names a format that cannot be written. "
            "End it in .csv, .tsv, .jsonl, .parquet or .xlsx. "
            "The first three may be followed by .gz, .zst, .bz2 or .xz."
        )
    if suffix == ".xlsx":
        require("xlsxwriter", "excel")
    return _FORMATS.get(suffix, "csv")


def column_types(target: Path | None) -> Callable[[], Any] | None:
    """Return the class of the items of `Header.types`, or None if the format needs no types."""
    if format_of(target) != "parquet":
        return None
    from textclf_torch.data.writers.parquet import ColumnType

    return ColumnType


def open_table(target: Path | None, header: Header) -> AbstractContextManager[Write]:
    """Open a file that appears only once complete or, for None, write CSV to standard output."""
    name = format_of(target)
    module = import_module(f"{__name__}.{_MODULES.get(name, 'text')}")
    writing: AbstractContextManager[Write] = getattr(module, f"open_{name}")(target, header)
    return writing
