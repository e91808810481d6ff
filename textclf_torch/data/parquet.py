"""Parquet."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from textclf_torch.data.columns import WHOLE, Chunk, Request, TablePart
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import unreadable
from textclf_torch.errors import InputError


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
            columns = None if request.whole else list(set(stored.values()))
            label = request.labels[0] if len(request.labels) == 1 else ""
            classes = _class_names(file.schema_arrow, stored.get(label), request.classes)
            batches = file.iter_batches(request.chunk_rows, columns=columns, use_threads=False)
            if request.whole and not file.metadata.num_rows:
                batches = [pyarrow.RecordBatch.from_pylist([], file.schema_arrow)]
            for batch in batches:
                chunk = {name: _cells(batch.column(column)) for name, column in stored.items()}
                if classes:
                    chunk[label] = [_named(path, cell, classes) for cell in chunk[label]]
                if request.whole:
                    chunk[WHOLE] = [TablePart(names, batch.columns, file.schema_arrow.metadata)]
                yield chunk
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error, "Parquet") from None


def _class_names(schema: Any, column: str | None, known: tuple[str, ...]) -> dict[Any, Any]:
    """Return the names of a Hugging Face ClassLabel by id, or nothing for another column."""
    with suppress(KeyError, IndexError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = feature["names"]
        ids = list(map(str, range(len(names))))
        # The metadata outlives a column that was rewritten as text.
        if "int" in str(schema.field(column).type) or "double" in str(schema.field(column).type):
            # A model that was trained on the ids is tested on them.
            by_id = not set(known) <= set(names) and set(known) <= {*ids, "-1"}
            return {None: None, -1: None, **dict(enumerate(ids if by_id else names))}
    return {}


def _named(path: Path, cell: Any, classes: dict[Any, Any]) -> Any:
    if isinstance(cell, list):
        return [_named(path, item, classes) for item in cell]
    if cell == cell and cell not in classes:
        raise InputError(f"{path}: the label {cell} has no name in its ClassLabel. Add the name.")
    return classes.get(cell)


def _cells(column: Any) -> list[Any]:
    if str(column.type).startswith("map<"):
        return [pairs and dict(pairs) for pairs in column.to_pylist()]
    # Some writers store strings without marking them as such.
    kind = column.type.value_type if hasattr(column, "dictionary") else column.type
    binary = str(kind) in ("binary", "large_binary")
    return (column.cast("large_string") if binary else column).to_pylist()
