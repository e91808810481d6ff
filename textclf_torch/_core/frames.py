"""Take columns and tables from pandas, polars, Arrow or NumPy, without importing any of them."""

from collections.abc import Mapping
from typing import Any


def column_names(table: Any) -> list[Any] | None:
    """Return the names of a table's columns, or None if `table` is not a table or a mapping."""
    if isinstance(table, Mapping):
        return list(table)
    # An Arrow table's `columns` are its arrays, and not their names.
    for attribute in "column_names", "columns":
        if hasattr(type(table), attribute) or attribute in getattr(table, "__dict__", ()):
            return list(getattr(table, attribute))
    return None


def python_values(column: Any) -> list[Any]:
    """Return a column's cells as plain Python values, with a list for a cell that holds several."""
    for method in "to_pylist", "tolist", "to_list":
        if hasattr(type(column), method):
            return list(getattr(column, method)())
    return list(column)
