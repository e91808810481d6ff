"""Write tables as CSV, TSV and JSON Lines.

A spreadsheet runs a cell such as =1+1 as a formula, and the cells come from untrusted texts. So CSV
and TSV get an apostrophe before any such cell, which our own readers remove again.
"""

import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from textclf_torch._core.files import expand_home
from textclf_torch.data.open_files import open_binary
from textclf_torch.data.remote import RemotePath, drafting
from textclf_torch.data.writers.values import (
    Header,
    Write,
    json_values,
    unique_names,
    without_clashes,
)

# A cell such as '=1 is escaped too. Otherwise a reader could not tell it from an escaped =1.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")

_encode = json.JSONEncoder(ensure_ascii=False).encode


def escape_cell(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would take for a formula."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `escape_cell` added. A cell such as 'tis stays unchanged."""
    return cell[1:] if cell[:1] == "'" and escape_cell(cell[1:]) == cell else cell


class CsvWriter:
    """Writes a CSV header and then rows, with formulas escaped.

    A list, a dict or a bool is written as JSON, and None as an empty cell.
    """

    def __init__(self, stream: TextIO, header: Sequence[str], delimiter: str = ",") -> None:
        self._stream = stream
        # The csv module quotes a cell with a carriage return only if the line terminator has one
        # too. So we ask it for \r\n, and `write` changes that to \n.
        self._writer = csv.writer(self, delimiter=delimiter, lineterminator="\r\n")
        self.write_rows([header])

    def write(self, line: str) -> None:
        """Receive one formatted line from `csv.writer`, which uses this object as its file."""
        self._stream.write(line[:-2] + "\n")

    def write_rows(self, rows: Iterable[Iterable[Any]]) -> None:
        self._writer.writerows(map(_format, row) for row in rows)
        self._stream.flush()

    def write_columns(self, columns: Iterable[list[Any]]) -> None:
        """Write rows that are given as a list for each column. This is faster than `write_rows`."""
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
    """Open a UTF-8 CSV file, which appears at `path` only once it is complete.

    If `path` is None, the rows go to standard output.
    """
    if path is None:
        yield CsvWriter(sys.stdout, header, delimiter)
        return
    target: Any = path if isinstance(path, RemotePath) else expand_home(path)
    with drafting(target) as draft, _open_text(draft, target.suffix) as stream:
        yield CsvWriter(stream, header, delimiter)


@contextmanager
def open_delimited(
    file: Path | None, header: Header, compression: str, delimiter: str
) -> Iterator[Write]:
    """Yield a function that writes a batch of columns as CSV or TSV, to `file` or to stdout."""
    with nullcontext(sys.stdout) if file is None else _open_text(file, compression) as stream:
        writer = CsvWriter(stream, header.names, delimiter)
        yield lambda columns: writer.write_columns(map(json_values, columns))


@contextmanager
def _open_text(file: Path, compression: str) -> Iterator[TextIO]:
    """Open a file for writing UTF-8. It is compressed if `compression` is a suffix like ".gz"."""
    with (
        open_binary(file, "wb", compression) as binary,
        io.TextIOWrapper(binary, "utf-8", "replace", newline="") as stream,
    ):
        yield stream


@contextmanager
def open_jsonl(file: Path, header: Header, compression: str) -> Iterator[Write]:
    """Yield a function that writes a batch of columns as JSON Lines, one object for each row."""
    with open_binary(file, "wb", compression) as stream:
        if header.starts_with_json:
            yield lambda columns: stream.write(_extended_lines(header.names[1:], *columns))
        else:
            yield lambda columns: stream.write(b"".join(_objects(header.names, columns, "{")))


def _objects(names: list[str], columns: Iterable[Any], start: str) -> list[bytes]:
    """Encode each row as one line of JSON, which begins with `start`.

    `start` is "{" for a whole object, or ", " for fields that continue an unfinished object.
    """
    fields = (_encode(name).replace("%", "%%") + ": %s" for name in unique_names(names))
    template = start + ", ".join(fields) + "}\n"
    rows = zip(*map(_encoded_cells, columns), strict=True)
    # backslashreplace writes a lone surrogate as a valid JSON escape.
    return [(template % row).encode(errors="backslashreplace") for row in rows]


def _encoded_cells(column: Any) -> Iterable[str]:
    cells = json_values(column)
    if cells and set(map(type, cells)) <= {bool, int, float, type(None)}:
        return _encode(cells)[1:-1].split(", ")
    return map(_encode, cells)


def _extended_lines(names: list[str], lines: list[Any], *columns: Any) -> bytes:
    """Append the keys `names`, with values from `columns`, to the input's unparsed JSON objects.

    Each of `lines` holds the bytes of one object, without its closing brace.
    """
    keys = b"|".join(re.escape(_encode(name)[1:].encode(errors="replace")) for name in names)
    may_clash = re.compile(b'"(?:%s)' % keys).search
    pieces: list[Any] = []
    for line, fields in zip(lines, _objects(names, columns, ", "), strict=True):
        if may_clash(line):
            line = _renamed(line, names)
        # An empty object is only "{", and no comma may follow that.
        pieces += line, fields if len(line) > 1 else fields[2:]
    return b"".join(pieces)


def _renamed(line: Any, added: list[str]) -> Any:
    """Give the prefix input_ to each key of an unclosed JSON object that is also in `added`."""
    row = json.loads(bytes(line) + b"}")
    if row.keys().isdisjoint(added):
        return line
    row = dict(zip(without_clashes(list(row), added), row.values(), strict=True))
    return _encode(row)[:-1].encode(errors="backslashreplace")
