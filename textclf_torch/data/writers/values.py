"""Cells of any type, as the formats that lack their type hold them."""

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
    import pyarrow as pa

    # Python's times stop at microseconds. Finer ones become text.
    kind = column.type
    coarse = pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
    if pa.types.is_timestamp(kind):
        coarse = pa.timestamp("us", kind.tz)
    rounded = column.cast(coarse, safe=False)
    return (rounded if rounded.cast(kind).equals(column) else column.cast("string")).to_pylist()


def plain(cell: Any) -> Any:
    """Return a value of JSON: NaN is null, and dates, decimals, bytes and infinities are text."""
    if cell is None or isinstance(cell, str | int):
        return cell
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None if math.isnan(cell) else str(cell)
    if isinstance(cell, list | tuple):
        return list(map(plain, cell))
    if isinstance(cell, dict):
        return {str(key): plain(item) for key, item in cell.items()}
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)


def text_of(cell: Any) -> str | None:
    """Return a cell as text that UTF-8 can hold. A list, an object or a bool is JSON."""
    if (cell := plain(cell)) is None:
        return None
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def distinct(names: list[str]) -> list[str]:
    """Number the repeats of a name, as in `note`, `note_2`."""
    taken, found = set(names), dict[str, None]()
    for name in names:
        own, number = name, 1
        while own in found or (number > 1 and own in taken):
            number += 1
            own = f"{name}_{number}"
        found[own] = None
    return list(found)
