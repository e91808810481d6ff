"""Numbers as people write them, with a decimal comma, thousands marks, a currency or a percent."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch._core.label_cells import CellError
from textclf_torch.data.cells import as_text

# As R, pandas, SQL and spreadsheets write an empty cell, and a flag.
_WORDS = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), np.nan)
_WORDS |= {"false": 0, "true": 1}
_LARGEST, _LONGEST = 1e100, 400
_CURRENCY = r"(?:[a-z]{0,2}[$£¥\u0e3f\u20a0-\u20c0]|usd|eur|gbp|chf|jpy|cny|inr|cad|aud)"
_DRESSED = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])?(?:{_CURRENCY} ?)?(?P<later>[+-])?(?P<digits>[\d.,][\d.,' ]*?)"
    rf"(?P<power>e[+-]?\d+)? ?(?:(?P<percent>%)|{_CURRENCY})?(?(open)\))"
)
# For each decimal mark, the digits that it can be found in. India groups them in twos.
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<by>[{other}' ])(?:\d{{2,3}}(?P=by))*\d{{3}})"
        rf"(?:[{mark}](?P<fraction>\d*))?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


def read_number(cell: Any, decimal: str) -> float | None:
    """Return a cell's value with this decimal mark: NaN if it is empty, None if it is no number."""
    text, decimal = as_text(cell).strip(), decimal if isinstance(cell, str) else "."
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    if len(text) > _LONGEST or "No" in map(unicodedata.category, text):  # Such as the ² of 10².
        return None
    text = unicodedata.normalize("NFKC", text).lower().translate({0x2212: "-", 0x2019: "'"})
    if not (found := _DRESSED.fullmatch(text)):
        return _WORDS.get(text)
    signs = list(filter(None, [found["sign"], found["later"], found["open"] and "-"]))
    if not (parts := _DIGITS[decimal].fullmatch(found["digits"])) or len(signs) > 1:
        return None
    whole, fraction = re.sub(r"\D", "", parts["whole"]), parts["fraction"] or ""
    if not whole + fraction:
        return None
    power = int((found["power"] or "e0")[1:]) - 2 * bool(found["percent"])
    value = float(f"{''.join(signs)}{whole}.{fraction}e{power}")
    return value if abs(value) <= _LARGEST else None


def respelt(cell: Any, decimal: str) -> Any:
    """Return a number's cell with a decimal point and nothing else, and any other cell as it is."""
    if not isinstance(cell, str) or (decimal == "." and _PLAIN.fullmatch(cell)):
        return cell
    value = read_number(cell, decimal) if any(map(str.isdecimal, cell)) else None
    return cell if value is None else as_text(value)


def depends_on_mark(cell: Any) -> bool:
    return isinstance(cell, str) and ("." in cell or "," in cell)


def decimal_of(cells: Iterable[Any], column: str, delimiter: str | None = None) -> str:
    """Return a column's decimal mark, from all its cells. `delimiter` is that of a text file.

    In 1.234 the point is decimal, unless it has a currency, the file has semicolons, or other cells
    of a text file are whole numbers below 1,000, as where a point marks thousands.
    """
    needing: dict[str, str] = {}
    doubtful, has_small = "", False
    for cell in cells:
        if not depends_on_mark(cell):
            has_small |= (
                isinstance(cell, str)
                and cell.strip("+- ").isdecimal()
                and len(cell.strip("+- ")) < 4
            )
            continue
        fitting = [mark for mark in ".," if read_number(cell, mark) is not None]
        if len(fitting) == 1:
            needing.setdefault(fitting[0], cell)
        elif fitting and "," not in doubtful:
            doubtful = cell
    if len(needing) > 1:
        both = " and ".join(f'"{shorten(cell)}"' for cell in needing.values())
        raise CellError(f'The column "{column}" has both {both}. Use one decimal mark in it.')
    suspect = (
        re.search(f"(?i),|{_CURRENCY}", doubtful) or delimiter == ";" or (delimiter and has_small)
    )
    if doubtful and suspect and not needing:
        raise CellError(
            f'In the column "{column}", the mark in "{shorten(doubtful)}" could be decimal, or '
            'could mark thousands. Say which is the decimal mark: `decimal="."` or `decimal=","`.'
        )
    return next(iter(needing), ".")


def as_numbers(
    cells: Sequence[Any], column: str, first_row: int = 0, decimal: str | None = None
) -> np.ndarray:
    """Return float64 values, with NaN for an empty cell. `first_row` is for the message.

    With no `decimal` it is a point, and a cell such as 1,234 is refused. So a cell's value never
    depends on the others in its batch.
    """
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        value = read_number(cell, decimal or ".")
        if not decimal and "," in as_text(cell) and read_number(cell, ",") is not None:
            value = None
        if value is None:
            raise CellError(
                f'Row {first_row + row + 1:,} of the data has "{shorten(as_text(cell))}" in the '
                f'column "{column}", where `numeric` needs a number such as 1234{decimal or "."}5. '
                "Correct or empty the cell, or use `categorical`."
            )
        values[row] = value
    return values
