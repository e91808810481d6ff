"""Each row's group and time as numbers, from cells of any type."""

import re
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from textclf_torch._core.formatting import shorten
from textclf_torch.errors import InputError

_YEAR_FIRST = re.compile(r"(\d{4})[-/](\d{1,2})(?:[-/](\d{1,2}))?(?=$|[ T])")


def group_numbers(groups: Any, n_rows: int) -> np.ndarray:
    """Number the groups from 0, by first appearance. A row with none is a group of its own."""
    numbers: dict[Any, int] = {}
    names = enumerate(map(group_name, _cells(groups, n_rows, "groups")))
    return np.array([numbers.setdefault(name or row, len(numbers)) for row, name in names], int)


def group_name(cell: Any) -> str:
    missing = cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))
    return "" if missing else str(cell).strip()


def time_numbers(times: Any, n_rows: int) -> np.ndarray:
    """Return numbers as they are, or dates as seconds. A time with no zone is taken as UTC."""
    cells = _cells(times, n_rows, "times")
    try:
        found = np.array([float(cell) for cell in cells])
    except (TypeError, ValueError):
        found = np.array([_seconds(cell) for cell in cells])
    if not (valid := np.isfinite(found)).all():
        # Among numbers, the one cell that is no number is the culprit.
        bad = [cell for cell, good in zip(cells, valid, strict=True) if not good]
        cell = next((cell for cell in bad if not re.fullmatch(r"[\d.+-]+", str(cell))), bad[0])
        raise InputError(
            f'The time "{shorten(str(cell))}" cannot be read. Give every row a number, or every '
            "row a date with the year first, such as 2024-03-31 or 2024-03-31T14:05:00Z."
        )
    return found


def _seconds(cell: Any) -> float:
    try:
        if not isinstance(cell, datetime):
            text = cell.isoformat() if isinstance(cell, date) else str(cell).strip()
            if found := _YEAR_FIRST.match(text):
                year, month, day = found.groups("1")
                text = f"{year}-{month:0>2}-{day:0>2}{text[found.end() :]}"
            cell = datetime.fromisoformat(text.removesuffix(" UTC"))
        return (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        return np.nan


def _cells(cells: Any, n_rows: int, name: str) -> list[Any]:
    if isinstance(cells, str) or not hasattr(cells, "__len__") or len(cells) != n_rows:
        raise InputError(f"`{name}` must have a value for each of the {n_rows:,} rows.")
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)
