"""What the table writers share: the header, column names, and conversions of cells.

A cell is converted when the output format lacks its type. For example, JSON has no dates.
"""

import datetime
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

# A function that writes one batch of rows, given as columns. A column is a list or an Arrow array.
Write = Callable[[list[Any]], None]


class Header(NamedTuple):
    """What a writer must know about a table before it writes the first row."""

    names: list[str]
    #: A `ColumnType` for each column. Only Parquet and Arrow use these.
    types: list[Any]
    #: The number of rows, or 0 if it is unknown. A workbook checks it against Excel's limit.
    n_rows: int = 0
    #: The input's schema metadata, such as pandas' index, to copy to Parquet or Arrow.
    metadata: dict[bytes, bytes] | None = None
    #: Whether the first column holds the input's JSON objects as bytes, for JSON Lines to extend.
    starts_with_json: bool = False


def python_cells(column: Any) -> list[Any]:
    """Convert an Arrow array to a list of Python values. A list is returned unchanged."""
    if isinstance(column, list):
        return column
    if getattr(column.type, "unit", None) != "ns":
        return column.to_pylist()
    # Python's datetime has no nanoseconds, so a column that uses them becomes text.
    rounded = to_microseconds(column)
    is_exact = rounded.cast(column.type).equals(column)
    return (rounded if is_exact else column.cast("string")).to_pylist()


def to_microseconds(column: Any) -> Any:
    """Cast an Arrow array of timestamps, times or durations to microsecond precision."""
    import pyarrow as pa

    kind = pa.duration("us") if pa.types.is_duration(column.type) else pa.time64("us")
    if pa.types.is_timestamp(column.type):
        kind = pa.timestamp("us", column.type.tz)
    return column.cast(kind, safe=False)


def json_value(cell: Any) -> Any:
    """Convert a cell for JSON. NaN is null, and dates, decimals, bytes and infinities are text."""
    if cell is None or isinstance(cell, str | int):
        return cell
    if isinstance(cell, float):
        if math.isfinite(cell):
            return cell
        return None if math.isnan(cell) else str(cell)
    if isinstance(cell, list | tuple):
        return list(map(json_value, cell))
    if isinstance(cell, dict):
        return {str(key): json_value(item) for key, item in cell.items()}
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)


def json_values(column: Any) -> list[Any]:
    """Apply `json_value` to a list or an Arrow array. Most columns need no change."""
    cells = python_cells(column)
    kinds = set(map(type, cells))
    if kinds <= {str, int, bool, type(None)} or (kinds == {float} and math.isfinite(sum(cells))):
        return cells
    return list(map(json_value, cells))


def text_of(cell: Any) -> str | None:
    """Return a cell as a valid Unicode string, or None if missing. A list or dict becomes JSON."""
    if (cell := json_value(cell)) is None:
        return None
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def without_clashes(names: list[str], added: list[str]) -> list[str]:
    """Return the input's column `names`, with the prefix input_ on any that is also in `added`."""
    taken = {*names, *added}
    renamed = {}
    for name in taken.intersection(names, added):
        renamed[name] = name
        while renamed[name] in taken:
            renamed[name] = f"input_{renamed[name]}"
    return [renamed.get(name, name) for name in names]


def unique_names(names: list[str]) -> list[str]:
    """Make column names unique by numbering the repeats: note, note become note, note_2."""
    taken = set(names)
    last_number: dict[str, int] = {}
    unique = []
    for name in names:
        candidate = name
        while name in last_number and candidate in taken:
            last_number[name] += 1
            candidate = f"{name}_{last_number[name]}"
        last_number.setdefault(name, 1)
        taken.add(candidate)
        unique.append(candidate)
    return unique
