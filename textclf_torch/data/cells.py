"""Convert cells of any type to texts and labels."""

import datetime
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from textclf_torch._core import limits
from textclf_torch._core.copies import unicode_form
from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch._kernels.packed_texts import PackedTexts, Texts, sizes_of
from textclf_torch.data.readers.request import Chunk

# How spreadsheets write true and false in the commonest languages, in lower case.
_TRUE = "true wahr vrai verdadero verdadeiro vero waar sant sand sann tosi prawda pravda igaz doğru"
_FALSE = "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş"
BOOLEANS = dict.fromkeys([*_TRUE.split(), "истина"], 1) | dict.fromkeys(
    [*_FALSE.split(), "ложь"], 0
)


def as_text(cell: Any) -> str:
    """Return a cell as a CSV would hold it: the number 1.0 is "1", and a null is empty."""
    if isinstance(cell, str):
        return cell
    # pandas' NA is recognised by name, since it cannot be compared and pandas is optional.
    if cell is None or type(cell).__name__ == "NAType" or cell != cell:
        return ""
    if isinstance(cell, float | Decimal) and abs(float(cell)) < 1e16 and cell == int(cell):
        return str(int(cell))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, list | dict | bytes):
        raise CellError(
            f"A cell holds {shorten(str(cell))} where one text or value belongs. "
            "Check `text=`, `label=` and any other columns that you named."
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


def packed_texts_of(chunk: Chunk, columns: Sequence[str]) -> Texts:
    """Return the texts of `texts_of`, which stay packed if the reader packed them."""
    texts: Any = chunk[columns[0]]
    if not isinstance(texts, PackedTexts):
        return texts_of(chunk, columns)
    if sizes_of(texts).max() > limits.MAX_TEXT_CHARACTERS:  # The limit counts characters.
        return texts_of({columns[0]: list(texts)}, columns)
    return _normalize_packed()(texts)


@cache
def _normalize_packed() -> Callable[[PackedTexts], PackedTexts]:
    # This import is late, because it loads the kernels.
    from textclf_torch._kernels.character_map import CharacterMap

    return CharacterMap(_normalize, "\r".__eq__)


def _normalize(text: str) -> str:
    return unicode_form("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def as_label(cell: Any) -> str:
    return _normalize(as_text(cell)).strip()
