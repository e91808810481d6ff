"""Cells, as any format types them, to texts and labels."""

import datetime
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch.data import limits
from textclf_torch.data.columns import Chunk

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
# As R, pandas, SQL and spreadsheets write an empty cell, and a flag.
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), np.nan)
_WORDS |= {"false": 0, "true": 1}
_LARGEST_NUMBER = 1e100


def as_text(cell: Any) -> str:
    """Return a cell as a CSV would hold it: the number 1.0 is "1", and a null is empty."""
    if isinstance(cell, str):
        return cell
    # pandas' NA goes by name, because it cannot be compared and pandas need not be installed.
    if cell is None or type(cell).__name__ == "NAType" or cell != cell:
        return ""
    if isinstance(cell, float | Decimal) and abs(float(cell)) < 1e16 and cell == int(cell):
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, list | dict | bytes):
        raise CellError(
            f"A cell holds {shorten(str(cell))} where one text or value belongs. "
            "Check `text=` and `label=`."
        )
    return str(cell)


def is_blank(cell: Any) -> bool:
    return not isinstance(cell, list | dict | bytes) and not as_text(cell).strip()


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
            f'The text "{shorten(longest)}" is longer than the limit of '
            f"{limits.MAX_TEXT_CHARACTERS:,} characters. Shorten or split it."
        )
    return [text if text.isascii() and "\r" not in text else _normalize(text) for text in texts]


def as_numbers(cells: Sequence[Any], column: str, first_row: int = 0) -> np.ndarray:
    """Return float64 values, with NaN for an empty cell. `first_row` is for the message."""
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        text = as_text(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
        values[row] = float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, np.inf)
        if abs(values[row]) > _LARGEST_NUMBER:
            raise CellError(
                f'Row {first_row + row + 1:,} of the data has "{shorten(as_text(cell))}" in the '
                f'column "{column}", where `numeric` needs a number such as 1234.5, with a decimal '
                "point and no unit. Correct or empty the cell, or use `categorical`."
            )
    return values


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def as_label(cell: Any) -> str:
    return _normalize(as_text(cell)).strip()
