"""Let a command take a DataFrame, an Arrow table or a Hugging Face Dataset in place of a path."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ParamSpec, TypeVar

from textclf_torch.data.cells import as_text
from textclf_torch.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")
_TABLE_SETTINGS = "train", "validation", "test", "input", "unlabelled", "label_names"


def accepts_tables(command: Callable[P, T]) -> Callable[P, T]:
    """Pass each table to the command as a temporary Arrow file, so it needs no other reader."""

    @wraps(command)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = inspect.signature(command).bind(*args, **kwargs)
        with ExitStack() as stack:
            for arguments in bound.arguments, bound.arguments.get("settings", {}):
                for name in _TABLE_SETTINGS:
                    table = arguments.get(name)
                    if hasattr(table, "columns") or hasattr(table, "column_names"):
                        folder = stack.enter_context(TemporaryDirectory(prefix="textclf-"))
                        arguments[name] = _write_arrow(table, Path(folder, f"{name} table.arrow"))
            return command(*bound.args, **bound.kwargs)

    return wrapper


def _write_arrow(rows: Any, file: Path) -> Path:
    import pyarrow.ipc

    if isinstance(rows, dict):
        raise InputError(f"The data set has the splits {', '.join(rows)}. Give one of them.")
    if hasattr(rows, "with_format"):
        # Slicing applies any selection or shuffle. The metadata has the names of ClassLabel ids.
        metadata = rows.features.arrow_schema.metadata
        table = rows.with_format("arrow")[:].replace_schema_metadata(metadata)
    elif hasattr(rows, "iloc"):
        rows = rows.reset_index([name for name in rows.index.names if name and name not in rows])
        table = pyarrow.table([_column(one) for _, one in rows.items()], list(map(str, rows)))
    else:
        table = pyarrow.table(rows)
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    return file


def _column(series: Any) -> Any:
    import pyarrow

    try:
        return pyarrow.array(series, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError):
        # A column of mixed types is read as it would be from a CSV file.
        non_scalar = list | dict | bytes
        return [str(cell) if isinstance(cell, non_scalar) else as_text(cell) for cell in series]
