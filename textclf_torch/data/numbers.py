"""Parse numbers with a decimal comma, thousands separators, a currency or a percent sign."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch.data.cells import BOOLEANS, as_text

# These are how R, pandas, SQL and spreadsheets write missing values and booleans.
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), np.nan)
_WORDS |= BOOLEANS
_MAX_VALUE, _MAX_LENGTH = 1e100, 400
_CURRENCY = r"(?:[a-z]{0,2}[$£¥\u0e3f\u20a0-\u20c0]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_FORMATTED = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])?(?:{_CURRENCY} ?)?(?P<sign2>[+-])?(?P<digits>[\d.,][\d.,' ]*?)"
    rf"(?P<power>e[+-]?\d+)? ?(?:(?P<percent>%)|{_CURRENCY})?(?(open)\))"
)
# For each decimal mark, the pattern of a number's digits. India groups them in twos.
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<by>[{other}' ])(?:\d{{2,3}}(?P=by))*\d{{3}})"
        rf"(?:[{mark}](?P<fraction>\d*))?"
    )
    for mark, other in (".,", ",.")
}
# Before an amount, these currencies go with a decimal point, so a comma separates thousands.
_POINT_CURRENCY = re.compile(
    r"(?i)[-+( ]*(?:[£¥₹₩฿₪₱]|(?:us|ca?|au?|nz|hk|s)?\$|usd|gbp|jpy|cny|inr|aud)"
)
_PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


class _Plain(str):
    """A number from a file, in plain digits with a decimal point. `mark` is the one that it had."""

    mark: str | None = None


class _ReadWithPoint(_Plain):
    mark = "."


class _ReadWithComma(_Plain):
    mark = ","


def read_number(cell: Any, decimal: str) -> float | None:
    """Return a cell's value with this decimal mark: NaN if it is empty, None if it is no number."""
    text, decimal = as_text(cell).strip(), decimal if isinstance(cell, str) else "."
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    if len(text) > _MAX_LENGTH or "No" in map(unicodedata.category, text):  # Such as ² in 10².
        return None
    text = unicodedata.normalize("NFKC", text).lower().translate({0x2212: "-", 0x2019: "'"})
    if not (match := _FORMATTED.fullmatch(text)):
        return _WORDS.get(text)
    signs = list(filter(None, [match["sign"], match["sign2"], match["open"] and "-"]))
    if not (parts := _DIGITS[decimal].fullmatch(match["digits"])) or len(signs) > 1:
        return None
    if parts["by"] and match["power"]:  # In 1.335e3, the point never separates thousands.
        return None
    whole, fraction = re.sub(r"\D", "", parts["whole"]), parts["fraction"] or ""
    if not whole + fraction:
        return None
    power = int((match["power"] or "e0")[1:]) - 2 * bool(match["percent"])
    value = float(f"{''.join(signs)}{whole}.{fraction}e{power}")
    return value if abs(value) <= _MAX_VALUE else None


def normalize_number(cell: Any, decimal: str) -> Any:
    """Rewrite a number as plain digits with a decimal point. Other cells are returned unchanged.

    The result remembers the mark that it was read with, so that it is never read a second time
    with another mark, and so that a model can save the mark of its training file.
    """
    if not isinstance(cell, str):
        return _Plain(as_text(cell)) if isinstance(cell, float | Decimal) else cell
    plain = cell
    if not (decimal == "." and _PLAIN.fullmatch(cell)):
        value = read_number(cell, decimal) if any(map(str.isdecimal, cell)) else None
        if value is None:
            return cell
        plain = as_text(value)
    if not has_point_or_comma(cell):
        return _Plain(plain)
    return _ReadWithPoint(plain) if decimal == "." else _ReadWithComma(plain)


def decimal_marks(columns: Mapping[str, Iterable[Any]]) -> dict[str, str]:
    """Return the mark of each column whose cells were all read from files with the same mark."""
    marks = {
        name: {cell.mark for cell in cells if isinstance(cell, _Plain)} - {None}
        for name, cells in columns.items()
    }
    return {name: str(found.pop()) for name, found in marks.items() if len(found) == 1}


def has_point_or_comma(cell: Any) -> bool:
    return isinstance(cell, str) and ("." in cell or "," in cell)


def infer_decimal(
    cells: Iterable[Any], column: str, delimiter: str | None = None, trained: str | None = None
) -> str:
    """Infer a column's decimal mark from all its cells. Only a text file has a `delimiter`.

    If no cell decides it, the mark is `trained`, the one that the training file had. Without that,
    the point in 1.234 is taken as decimal unless there is a sign that it may separate thousands: a
    currency, a semicolon as the delimiter, or whole numbers below 1,000 in a text file's column.
    Money rarely has three decimals, so the mark separates thousands in £1,234, and in €1.234 if the
    column also has whole amounts from 100 to 999.
    """
    evidence: dict[str, str] = {}  # For each mark, a cell that can be read only with that mark.
    ambiguous, has_small, has_hundreds = "", False, False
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
        raise CellError(f'The column "{column}" has both {both}. Use one decimal mark in it.')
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
            f'In the column "{column}", the mark in "{shorten(ambiguous)}" could be decimal, or '
            'could mark thousands. Say which is the decimal mark: `decimal="."` or `decimal=","`.'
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
    """Return float64 values, with NaN for an empty cell. `first_row` numbers rows in messages.

    Without `decimal`, each cell is read alone, so its value never depends on its batch. A cell such
    as 1,234 is then read with the `trained` mark, and is refused if there is none.
    """
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        value = read_number(cell, decimal or ".")
        doubtful = not decimal and "," in as_text(cell) and not _POINT_CURRENCY.match(as_text(cell))
        if doubtful and read_number(cell, ",") is not None:
            value = None
        if trained and not isinstance(cell, _Plain):
            readings = (read_number(cell, mark) for mark in (trained, ".", ","))
            value = next((reading for reading in readings if reading is not None), None)
        if value is None:
            raise CellError(
                f'Row {first_row + row + 1:,} of the data has "{shorten(as_text(cell))}" in the '
                f'column "{column}", where `numeric` needs a number such as 1234{decimal or "."}5. '
                "Correct or empty the cell, or use `categorical`."
            )
        values[row] = value
    return values
