"""Convert a DataFrame, or a dictionary of columns, to a model's inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from textclf_torch.data.numbers import as_numbers
from textclf_torch.data.readers.request import ColumnRequest
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs, as_texts


def table_inputs(
    X: Any, columns: Mapping[str, Sequence[str]], decimals: Mapping[str, str]
) -> Inputs:
    """Find the `text`, `numeric` and `categorical` columns by name, as the file readers do."""
    keys = list(X if isinstance(X, Mapping) else X.columns)
    other = {name: role for role in ("numeric", "categorical") for name in columns.get(role, ())}
    request = ColumnRequest(tuple(columns["text"]), other=dict(other))
    positions = request.locate(Path("X"), list(map(str, keys)))
    cells = {name: _as_list(X[keys[position]], name) for name, position in positions.items()}
    if len(set(map(len, cells.values()))) > 1:
        raise InputError("The columns of X differ in length. Give each a cell for every row.")
    for name in columns.get("numeric", ()):
        as_numbers(cells[name], name, trained=decimals.get(name))
    parts = zip(*(as_texts(cells[name]) for name in request.text), strict=True)
    texts = ["\n".join(filter(None, row)) for row in parts]
    return Inputs(texts, columns={name: cells[name] for name in other})


def _as_list(column: Any, name: str) -> list[Any]:
    if isinstance(column, str) or not hasattr(column, "__len__"):
        raise InputError(f'Column "{name}" of X is a single value. Give a list, one cell per row.')
    return column.tolist() if hasattr(column, "tolist") else list(column)
