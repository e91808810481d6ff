"""Convert cells of any type for output formats that lack that type."""

import datetime
import json
import math
from typing import Any


def python_cells(column: Any) -> list[Any]:
    """Return a list or an Arrow array as a list."""
    if isinstance(column, list):
        return column
    if getattr(column.type, "unit", None) != "ns":
        return column.to_pylist()
    # Python's times stop at microseconds, so finer ones become text.
    rounded = to_microseconds(column)
    is_exact = rounded.cast(column.type).equals(column)
    return (rounded if is_exact else column.cast("string")).to_pylist()


def to_microseconds(column: Any) -> Any:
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
        return cell if math.isfinite(cell) else None if math.isnan(cell) else str(cell)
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
    """Return a cell as text that UTF-8 can hold. A list, an object or a bool is JSON."""
    if (cell := json_value(cell)) is None:
        return None
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def without_clashes(names: list[str], added: list[str]) -> list[str]:
    """Return the input's column names. One that is also in `added` gets the prefix input_."""
    taken, renamed = {*names, *added}, {}
    for name in taken.intersection(names, added):
        renamed[name] = name
        while renamed[name] in taken:
            renamed[name] = f"input_{renamed[name]}"
    return [renamed.get(name, name) for name in names]


def unique_names(names: list[str]) -> list[str]:
    """Number the repeats of a name, as in `note`, `note_2`."""
    taken, last_number, unique = set(names), dict[str, int](), []
    for name in names:
        candidate = name
        while name in last_number and candidate in taken:
            last_number[name] += 1
            candidate = f"{name}_{last_number[name]}"
        last_number.setdefault(name, 1)
        taken.add(candidate)
        unique.append(candidate)
    return unique
