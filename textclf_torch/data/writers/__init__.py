"""Write a table a batch at a time, in the format that the file's suffix names."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.imports import require
from textclf_torch._core.validation import argument
from textclf_torch.errors import InputError

# Takes a batch as columns: lists, or Arrow arrays.
Write = Callable[[list[Any]], None]

_FORMATS = {
    **{".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"},
    **{".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx"},
}
_MODULES = {"parquet": "parquet", "xlsx": "workbook"}
_UNSUPPORTED = (".json", ".gz", ".xls", ".xlsm", ".ods")


class Header(NamedTuple):
    """What is known before the first row. `types` and `metadata` are for Parquet."""

    names: list[str]
    types: list[Any]
    n_rows: int = 0
    metadata: Any = None


def format_of(target: Path | None) -> str:
    """Return the format to write, which is CSV unless the suffix names another."""
    suffix = target.suffix.lower() if target else ""
    if suffix in _UNSUPPORTED:
        raise InputError(
            f"{argument('output', str(target))} names a format that cannot be written. "
            "End it in .csv, .tsv, .jsonl, .parquet or .xlsx."
        )
    if suffix == ".xlsx":
        require("xlsxwriter", "excel")
    return _FORMATS.get(suffix, "csv")


def column_types(target: Path | None) -> Callable[[], Any] | None:
    """Return what makes an item of `Header.types`, if the format has any."""
    if format_of(target) != "parquet":
        return None
    from textclf_torch.data.writers.parquet import ColumnType

    return ColumnType


@contextmanager
def open_table(target: Path | None, header: Header) -> Iterator[Write]:
    """Write CSV to standard output (None), or a file that appears only once complete."""
    name = format_of(target)
    module = import_module(f"{__name__}.{_MODULES.get(name, 'text')}")
    writing: AbstractContextManager[Write] = getattr(module, f"open_{name}")(target, header)
    with writing as write:
        yield write
