"""Cells, as any format types them, to texts and labels."""

import ast
import datetime
import json
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from textclf_torch.data import limits
from textclf_torch.data.columns import Chunk
from textclf_torch.phrasing import shorten

_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", ""), False),
}


class CellError(Exception):
    """A cell that cannot be used. Whoever knows the file adds its name."""


def as_text(cell: Any) -> str:
    """Return a cell as a CSV would hold it: the number 1.0 is "1", and a null is empty."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, float | Decimal) and abs(float(cell)) < 1e16 and cell == int(cell):
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, list | dict | bytes):
        raise CellError(
            f"a cell holds {shorten(str(cell))} where one text or value belongs. "
            "Check data.text= and data.label=."
        )
    return str(cell)


def as_strings(cells: list[Any]) -> list[str]:
    return cells if set(map(type, cells)) == {str} else [as_text(cell) for cell in cells]


def texts_of(chunk: Chunk, columns: Sequence[str]) -> list[str]:
    """Join the text columns by line breaks, with accents composed and line ends as "\\n"."""
    parts = [as_strings(chunk[name]) for name in columns]
    texts = parts[0]
    if len(parts) > 1:
        texts = ["\n".join(filter(None, row)) for row in zip(*parts, strict=True)]
    if len(longest := max(texts, key=len, default="")) > limits.MAX_TEXT_CHARACTERS:
        raise CellError(
            f'the text "{shorten(longest)}" is longer than the limit of '
            f"{limits.MAX_TEXT_CHARACTERS:,} characters. Shorten or split it."
        )
    return [text if text.isascii() and "\r" not in text else _normalize(text) for text in texts]


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _label(cell: Any) -> str:
    return _normalize(as_text(cell)).strip()


def single_labels(cells: list[Any]) -> list[str]:
    """Return one label for each cell, or "" where it has none."""
    kinds = set(map(type, cells))
    if list in kinds:
        if any(isinstance(cell, list) and len(cell) > 1 for cell in cells):
            raise CellError("a row has several labels. Set data.multilabel=true.")
        cells = [next(iter(cell), None) if isinstance(cell, list) else cell for cell in cells]
    if kinds not in ({str}, {int}):
        cells = as_strings(cells)
    # Each distinct label is cleaned once, and its rows share one string.
    cleaned = {cell: _label(cell) for cell in set(cells)}
    return [cleaned[cell] for cell in cells]


def label_lists(cells: list[Any], separator: str | None) -> list[list[str]]:
    """Return the distinct labels of each cell: a list, a written-out list or separated text."""
    return [
        _distinct(cell) if isinstance(cell, list) else list(_split(as_text(cell), separator))
        for cell in cells
    ]


def _distinct(items: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_label, items))))


@lru_cache(maxsize=4096)
def _split(cell: str, separator: str | None) -> tuple[str, ...]:
    items = parse_list(cell)
    if items is None:
        items = cell.split(separator) if separator else [cell]
    return tuple(_distinct(items))


def parse_list(cell: Any) -> list[Any] | None:
    """Return the list that a cell holds, or spells out as JSON or as pandas writes one."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    if cell.strip()[:1] != "[":
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            items = parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return items if isinstance(items, list) else None
    return None


def all_lists(cells: list[Any]) -> bool:
    """Tell whether the filled cells are all lists, and there is at least one."""
    filled = [cell for cell in cells if cell not in (None, "")]
    return bool(filled) and all(parse_list(cell) is not None for cell in filled)


def flagged_labels(chunk: Chunk, columns: Sequence[str]) -> list[list[str]]:
    """Return, for each row, the names of the 0/1 columns that are set."""
    rows: list[list[str]] = [[] for _ in chunk[columns[0]]]
    for name in dict.fromkeys(columns):
        cells, label = as_strings(chunk[name]), _label(name)
        flags = {cell: _FLAGS.get(cell.strip().lower()) for cell in dict.fromkeys(cells)}
        if bad := [cell for cell, flag in flags.items() if flag is None]:
            raise CellError(
                f'the column "{name}" holds "{shorten(bad[0])}". A list in data.label names '
                "columns of 0 and 1; for a column of class names, give it alone."
            )
        for row, cell in zip(rows, cells, strict=True):
            if flags[cell]:
                row.append(label)
    return rows
