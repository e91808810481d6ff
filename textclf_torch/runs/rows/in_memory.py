"""Let a job take a DataFrame, an Arrow table or a Hugging Face Dataset in place of a path."""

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
_ROWS = "train", "validation", "test", "input"


def accepts_tables(job: Callable[P, T]) -> Callable[P, T]:
    """Give the job each table as an Arrow file that lasts for the call, so one reader serves."""

    @wraps(job)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = inspect.signature(job).bind(*args, **kwargs)
        with ExitStack() as stack:
            for given in bound.arguments, bound.arguments.get("settings", {}):
                for name in _ROWS:
                    if _is_table(given.get(name)):
                        folder = stack.enter_context(TemporaryDirectory(prefix="textclf-"))
                        given[name] = _saved(given[name], Path(folder, f"{name} table.arrow"))
            return job(*bound.args, **bound.kwargs)

    return wrapper


def _is_table(value: Any) -> bool:
    return hasattr(value, "columns") or hasattr(value, "column_names")


def _saved(rows: Any, file: Path) -> Path:
    import pyarrow.ipc

    if isinstance(rows, dict):
        raise InputError(f"That data set has the splits {', '.join(rows)}. Give one of them.")
    if hasattr(rows, "with_format"):
        # The slice follows any selection or shuffle, and the metadata names a ClassLabel's ids.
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
        return [
            str(one) if isinstance(one, list | dict | bytes) else as_text(one) for one in series
        ]
