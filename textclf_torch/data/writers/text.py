"""Write CSV, TSV and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from textclf_torch.data.compression import open_binary
from textclf_torch.data.readers.request import LINES
from textclf_torch.data.writers import Header, Write, safe_csv
from textclf_torch.data.writers.values import json_values, unique_names, without_clashes

_encode = json.JSONEncoder(ensure_ascii=False).encode


@contextmanager
def open_csv(
    file: Path | None, header: Header, compression: str, delimiter: str = ","
) -> Iterator[Write]:
    if file is None:
        opened = safe_csv.open_csv(None, header.names, delimiter)
    else:
        opened = safe_csv.write_csv(file, compression, header.names, delimiter)
    with opened as writer:
        yield lambda columns: writer.write_columns(map(json_values, columns))


open_tsv = partial(open_csv, delimiter="\t")


@contextmanager
def open_jsonl(file: Path, header: Header, compression: str) -> Iterator[Write]:
    with open_binary(file, "wb", compression) as stream:
        if header.names[0] == LINES:
            yield lambda columns: stream.write(_extended_lines(header.names[1:], *columns))
        else:
            yield lambda columns: stream.write(b"".join(_objects(header.names, columns, "{")))


def _objects(names: list[str], columns: Iterable[Any], start: str) -> list[bytes]:
    """Return a line for each row, which has `start` in place of its opening brace."""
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
    """Add fields to the input's own lines, which lack their closing braces."""
    keys = b"|".join(re.escape(_encode(name)[1:].encode(errors="replace")) for name in names)
    may_clash, pieces = re.compile(b'"(?:%s)' % keys).search, list[Any]()
    for line, fields in zip(lines, _objects(names, columns, ", "), strict=True):
        if may_clash(line):
            line = _renamed(line, names)
        pieces += line, fields if len(line) > 1 else fields[2:]
    return b"".join(pieces)


def _renamed(line: Any, added: list[str]) -> Any:
    row = json.loads(bytes(line) + b"}")
    if row.keys().isdisjoint(added):
        return line
    row = dict(zip(without_clashes(list(row), added), row.values(), strict=True))
    return _encode(row)[:-1].encode(errors="backslashreplace")
