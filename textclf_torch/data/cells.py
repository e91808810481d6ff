"""Convert a table's cells, of any type, to texts, labels and numbers.

A number may be written with a decimal comma, thousands separators, a currency or a percent sign.
The "decimal mark" is the character before its fraction: "." in 1,234.5 and "," in 1.234,5.
"""

import datetime
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np

from textclf_torch._core import limits
from textclf_torch._core.copies import unicode_form
from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch._kernels.packed_texts import PackedTexts, Texts, sizes_of
from textclf_torch.data.readers.request import Chunk

# How spreadsheets write true and false in the commonest languages, in lower case.
_TRUE = "true wahr vrai verdadero verdadeiro vero waar sant sand sann tosi prawda pravda igaz doğru"
_FALSE = "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş"
BOOLEANS = dict.fromkeys([*_TRUE.split(), "истина"], 1)
BOOLEANS |= dict.fromkeys([*_FALSE.split(), "ложь"], 0)

# The words that R, pandas, SQL and spreadsheets write for missing values and booleans.
_NUMBER_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), np.nan)
_NUMBER_WORDS |= BOOLEANS
_MAX_VALUE, _MAX_LENGTH = 1e100, 400
_CURRENCY = r"(?:[a-z]{0,2}[$£¥\u0e3f\u20a0-\u20c0]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_FORMATTED = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])?(?:{_CURRENCY} ?)?(?P<sign2>[+-])?(?P<digits>[\d.,][\d.,' ]*?)"
    rf"(?P<power>e[+-]?\d+)? ?(?:(?P<percent>%)|{_CURRENCY})?(?(open)\))"
)
# For each decimal mark, the pattern of a number's digits and thousands separators. Groups of two
# digits are allowed, as in India's 1,23,456.
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<by>[{other}' ])(?:\d{{2,3}}(?P=by))*\d{{3}})"
        rf"(?:[{mark}](?P<fraction>\d*))?"
    )
    for mark, other in (".,", ",.")
}
# Amounts that start with one of these currencies use a decimal point, so $1,234 is 1234.
_POINT_CURRENCY = re.compile(
    r"(?i)[-+( ]*(?:[£¥₹₩฿₪₱]|(?:us|ca?|au?|nz|hk|s)?\$|usd|gbp|jpy|cny|inr|aud)"
)
_PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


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
    """Return each row's text, with Unicode in NFC form and every line end as a line feed.

    If there are several text columns, their cells are joined by line breaks.
    """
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
    """Return the texts as `texts_of` does, but keep a `PackedTexts` column as a UTF-8 buffer."""
    texts: Any = chunk[columns[0]]
    if not isinstance(texts, PackedTexts):
        return texts_of(chunk, columns)
    if sizes_of(texts).max() > limits.MAX_TEXT_CHARACTERS:  # These sizes are in bytes.
        # The limit is in characters, so only `texts_of` can check it.
        return texts_of({columns[0]: list(texts)}, columns)
    return _normalize_packed()(texts)


@cache
def _normalize_packed() -> Callable[[PackedTexts], PackedTexts]:
    # Import this only when it is needed, because loading the numba kernels is slow.
    from textclf_torch._kernels.character_map import CharacterMap

    return CharacterMap(_normalize, "\r".__eq__)


def _normalize(text: str) -> str:
    return unicode_form("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def as_label(cell: Any) -> str:
    return _normalize(as_text(cell)).strip()


class _PlainNumber(str):
    """A number from a file, rewritten in plain digits with a decimal point, such as "1234.5".

    `mark` is the decimal mark that the original cell was read with. It is None if the cell had no
    point or comma.
    """

    mark: str | None = None


class _ReadWithPoint(_PlainNumber):
    mark = "."


class _ReadWithComma(_PlainNumber):
    mark = ","


def read_number(cell: Any, decimal: str) -> float | None:
    """Parse a cell as a number, given its decimal mark.

    Return NaN for an empty cell or a word such as "NA", and None if the cell is not a number.
    """
    text = as_text(cell).strip()
    if not isinstance(cell, str):
        decimal = "."
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    if len(text) > _MAX_LENGTH or "No" in map(unicodedata.category, text):  # Such as ² in 10².
        return None
    text = unicodedata.normalize("NFKC", text).lower().translate({0x2212: "-", 0x2019: "'"})
    if not (match := _FORMATTED.fullmatch(text)):
        return _NUMBER_WORDS.get(text)
    signs = list(filter(None, [match["sign"], match["sign2"], match["open"] and "-"]))
    if not (parts := _DIGITS[decimal].fullmatch(match["digits"])) or len(signs) > 1:
        return None
    if parts["by"] and match["power"]:  # In 1.335e3, the point never separates thousands.
        return None
    whole = re.sub(r"\D", "", parts["whole"])
    fraction = parts["fraction"] or ""
    if not whole + fraction:
        return None
    power = int((match["power"] or "e0")[1:])
    if match["percent"]:
        power -= 2
    value = float(f"{''.join(signs)}{whole}.{fraction}e{power}")
    return value if abs(value) <= _MAX_VALUE else None


def normalize_number(cell: Any, decimal: str) -> Any:
    """Rewrite a number in plain digits with a decimal point: "1.234,5 €" becomes "1234.5".

    Other cells are returned unchanged. The result is a `_PlainNumber`, so that it is never parsed
    again with another decimal mark, and so that a model can save the mark that its training file
    used.
    """
    if not isinstance(cell, str):
        return _PlainNumber(as_text(cell)) if isinstance(cell, float | Decimal) else cell
    plain = cell
    if not (decimal == "." and _PLAIN.fullmatch(cell)):
        value = read_number(cell, decimal) if any(map(str.isdecimal, cell)) else None
        if value is None:
            return cell
        plain = as_text(value)
    if not has_point_or_comma(cell):
        return _PlainNumber(plain)
    return _ReadWithPoint(plain) if decimal == "." else _ReadWithComma(plain)


def plain_number(cell: str) -> str:
    """Restore a result of `normalize_number` that was stored as an ordinary string."""
    return _PlainNumber(cell) if _PLAIN.fullmatch(cell) else cell


def decimal_marks(columns: Mapping[str, Iterable[Any]]) -> dict[str, str]:
    """Return the decimal mark that each column of `normalize_number`'s results was read with.

    A column is left out if none of its cells had a mark, or if its cells came from files with
    different marks.
    """
    marks = {
        name: {cell.mark for cell in cells if isinstance(cell, _PlainNumber)} - {None}
        for name, cells in columns.items()
    }
    return {name: str(seen.pop()) for name, seen in marks.items() if len(seen) == 1}


def has_point_or_comma(cell: Any) -> bool:
    return isinstance(cell, str) and ("." in cell or "," in cell)


def infer_decimal(
    cells: Iterable[Any], column: str, delimiter: str | None = None, trained: str | None = None
) -> str:
    """Infer whether a column's decimal mark is "." or ",", from all its cells.

    `delimiter` is the file's delimiter if it is a CSV file. `trained` is the mark that the column
    had in the training file. The first of these rules that applies decides:

    - If some cell can be read with only one mark, as 2,5 and 1,234.5 can, that is the mark.
    - The mark is `trained`, if that is given.
    - Money rarely has three decimals. So £1,234 is 1234, and so is €1.234 if the column also has
      whole amounts from 100 to 999.
    - A cell such as 1,234 is ambiguous, and raises CellError. So does 1.234 if it may well mean
      1234: if it has a currency, if the file is delimited by semicolons, or if it is in a CSV
      column with whole numbers below 1,000, as in 870, 950, 1.234.
    - Otherwise the mark is ".".
    """
    evidence: dict[str, str] = {}  # For each mark, a cell that can be read only with that mark.
    ambiguous = ""  # A cell that can be read with either mark, such as 1,234.
    has_small = has_hundreds = False
    for cell in cells:
        if not has_point_or_comma(cell):
            digits = cell.strip("+- ") if isinstance(cell, str) else ""
            has_small |= digits.isdecimal() and len(digits) < 4
            if digits and not has_hundreds:
                has_hundreds = 100 <= abs(read_number(cell, ".") or 0) < 1000
            continue
        marks = [mark for mark in ".," if read_number(cell, mark) is not None]
        if len(marks) == 1:
            evidence.setdefault(marks[0], cell)
        elif marks and "," not in ambiguous:
            ambiguous = cell
    if len(evidence) > 1:
        both = " and ".join(f'"{shorten(cell)}"' for cell in evidence.values())
        raise CellError(
            f'The column "{column}" has both {both}. Use one decimal mark in the whole column.'
        )
    if trained and not evidence:
        return trained
    is_money = re.search(f"(?i){_CURRENCY}", ambiguous)
    if is_money and not evidence:
        if _POINT_CURRENCY.match(ambiguous):
            if "," in ambiguous:
                return "."
        elif has_hundreds:
            return "." if "," in ambiguous else ","
    risky = is_money or "," in ambiguous or delimiter == ";"
    if ambiguous and not evidence and (risky or (delimiter and has_small)):
        raise CellError(
            f'In the column "{column}", the mark in "{shorten(ambiguous)}" could be a decimal '
            'mark or a thousands separator. Give the decimal mark with `decimal="."` or '
            '`decimal=","`.'
        )
    return next(iter(evidence), ".")


def as_numbers(
    cells: Sequence[Any],
    column: str,
    first_row: int = 0,
    decimal: str | None = None,
    *,
    trained: str | None = None,
) -> np.ndarray:
    """Parse a column's cells as float64 numbers, with NaN for an empty cell.

    If `decimal` is None, the mark is not inferred from the other cells, so that a cell's value
    never depends on its batch. An ambiguous cell such as 1,234 is then read with `trained`, the
    training file's mark, and raises CellError if there is none. `first_row` is the index of the
    first cell in its file, for messages.
    """
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        value = read_number(cell, decimal or ".")
        doubtful = not decimal and "," in as_text(cell) and not _POINT_CURRENCY.match(as_text(cell))
        if doubtful and read_number(cell, ",") is not None:
            value = None
        if trained and not isinstance(cell, _PlainNumber):
            readings = (read_number(cell, mark) for mark in (trained, ".", ","))
            value = next((reading for reading in readings if reading is not None), None)
        if value is None:
            raise CellError(
                f'Row {first_row + row + 1:,} of the data has "{shorten(as_text(cell))}" in the '
                f'column "{column}", where `numeric` needs a number such as 1234{decimal or "."}5. '
                "Correct or empty the cell, or list the column in `categorical` instead."
            )
        values[row] = value
    return values
