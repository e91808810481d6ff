"""Number the groups of rows, from cells of any type."""

import re
from typing import Any

import numpy as np

from textclf_torch._core.copies import normalize_text
from textclf_torch.errors import InputError

_WHOLE = re.compile(r"-?\d+\.0+")


def group_numbers(groups: Any, n_rows: int) -> np.ndarray:
    """Number groups from 0 by first appearance. Each row with an empty cell is its own group."""
    numbers: dict[Any, int] = {}
    names = enumerate(
        normalize_category(group_name(cell)) for cell in cells_of(groups, n_rows, "groups")
    )
    return np.array([numbers.setdefault(name or row, len(numbers)) for row, name in names], int)


def group_name(cell: Any) -> str:
    missing = cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))
    return "" if missing else str(cell).strip()


def normalize_category(cell: str) -> str:
    """Normalize a value, so that spellings such as TRUE and True, or 3 and 3.0, are equal."""
    text = normalize_text(cell)
    return text.rstrip("0").removesuffix(".") if _WHOLE.fullmatch(text) else text


def cells_of(cells: Any, n_rows: int, name: str) -> list[Any]:
    if isinstance(cells, str) or not hasattr(cells, "__len__") or len(cells) != n_rows:
        raise InputError(f"`{name}` must have a value for each of the {n_rows:,} rows.")
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)
