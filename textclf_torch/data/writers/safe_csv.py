"""Write CSV in which no cell runs as a formula when a spreadsheet opens it."""

import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from textclf_torch._core.atomic import replacing
from textclf_torch._core.cache_folder import expand_home
from textclf_torch.data.compression import open_binary
from textclf_torch.data.remote import RemotePath
from textclf_torch.errors import InputError

# A formula that already has apostrophes is escaped too, or escaping could not be undone.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def escape_cell(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would take for a formula."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def unescape_cell(cell: str) -> str:
    """Undo `escape_cell`, and leave alone any cell that it could not have changed."""
    return cell[1:] if cell[:1] == "'" and escape_cell(cell[1:]) == cell else cell


class CsvWriter:
    """Writes a header, then rows. A list or a bool becomes JSON, and None an empty cell."""

    def __init__(self, stream: TextIO, header: Sequence[str], delimiter: str = ",") -> None:
        self._stream = stream
        # The csv module quotes a carriage return only if its own line end holds one.
        self._writer = csv.writer(self, delimiter=delimiter, lineterminator="\r\n")
        self.write_rows([header])

    def write(self, line: str) -> None:
        """Take one finished line from the csv module."""
        self._stream.write(line[:-2] + "\n")

    def write_rows(self, rows: Iterable[Iterable[Any]]) -> None:
        self._writer.writerows(map(_format, row) for row in rows)
        self._stream.flush()

    def write_columns(self, columns: Iterable[list[Any]]) -> None:
        """Write the same rows as `write_rows`, but faster."""
        self._writer.writerows(zip(*map(_format_column, columns), strict=True))
        self._stream.flush()


def _format_column(cells: list[Any]) -> Iterable[Any]:
    kinds = set(map(type, cells))
    if kinds == {float} and math.isfinite(sum(cells)):
        return cells
    if kinds <= {str, bool, type(None)}:
        return map({cell: _format(cell) for cell in set(cells)}.__getitem__, cells)
    return map(_format, cells)


def _format(value: Any) -> str:
    if isinstance(value, str):
        return escape_cell(value)
    if isinstance(value, list | tuple | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=lambda scalar: scalar.item())
    return "" if value is None else escape_cell(str(value))


@contextmanager
def open_csv(
    path: str | os.PathLike[str] | None, header: Sequence[str], delimiter: str = ","
) -> Iterator[CsvWriter]:
    """Write UTF-8 CSV to standard output (None), or to a file that appears only once complete."""
    if path is None:
        yield CsvWriter(sys.stdout, header, delimiter)
        return
    target: Any = path if isinstance(path, RemotePath) else expand_home(path)
    with drafting(target) as draft, write_csv(draft, target.suffix, header, delimiter) as writer:
        yield writer


@contextmanager
def write_csv(
    file: Path, compression: str, header: Sequence[str], delimiter: str
) -> Iterator[CsvWriter]:
    """Write straight to a file, compressed as a suffix such as ".gz" says."""
    with (
        open_binary(file, "wb", compression) as binary,
        io.TextIOWrapper(binary, "utf-8", "replace", newline="") as stream,
    ):
        yield CsvWriter(stream, header, delimiter)


@contextmanager
def drafting(target: Path, scratch_in: Path | None = None) -> Iterator[Path]:
    """Yield the path to write, so that `target` appears only once complete."""
    try:
        with _draft_of(target, scratch_in) as draft:
            yield draft
    except OSError as error:
        reason = str(error.strerror or error).rstrip(".")
        raise InputError(f"Cannot write {target}: {reason}. Choose another path.") from None


def is_stream(target: Path) -> bool:
    """Tell whether a path is a device, a pipe or an open descriptor such as /dev/stdout."""
    if isinstance(target, RemotePath):
        return False
    is_descriptor = target.is_symlink() and target.parts[1:2] in (("dev",), ("proc",))
    return is_descriptor or (target.exists() and not target.is_file())


def _draft_of(target: Path, scratch_in: Path | None) -> AbstractContextManager[Path]:
    if isinstance(target, RemotePath):
        return target.uploading()
    return nullcontext(target) if is_stream(target) else replacing(target, scratch_in)
