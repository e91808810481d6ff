"""Parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from textclf_torch.data.columns import Chunk, Request
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import unreadable


def read_parquet(path: Path, options: ReadOptions, request: Request) -> Iterator[Chunk]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Buffered reads keep a huge row group from being loaded whole.
        with (
            path.open("rb") as stream,
            pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            names = file.schema_arrow.names
            stored = {name: names[i] for name, i in request.locate(path, names).items()}
            columns = list(set(stored.values()))
            for batch in file.iter_batches(request.chunk_rows, columns=columns, use_threads=False):
                yield {name: _cells(batch.column(column)) for name, column in stored.items()}
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error, "Parquet") from None


def _cells(column: Any) -> list[Any]:
    # Some writers store strings without marking them as such.
    kind = column.type.value_type if hasattr(column, "dictionary") else column.type
    binary = str(kind) in ("binary", "large_binary")
    return (column.cast("large_string") if binary else column).to_pylist()
