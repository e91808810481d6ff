"""Read Parquet and Arrow files, and the folders that Hugging Face's `save_to_disk` writes."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import listing
from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data.readers import nested
from textclf_torch.data.readers.request import WHOLE, Chunk, ColumnRequest, TablePart
from textclf_torch.data.sources import unreadable
from textclf_torch.data.writers.values import to_microseconds
from textclf_torch.errors import InputError
from textclf_torch.settings.reading import ReadOptions

# A function from the columns to read, or None for all, to record batches.
Batches = Callable[[list[str] | None], Iterable[Any]]
# Packed texts are read in batches of about this size, however long each is.
_BATCH_BYTES = 1 << 24


def read_parquet(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    import pyarrow.parquet

    def batches(columns: list[str] | None) -> Any:
        size = request.chunk_rows
        if request.packed and file.num_row_groups:
            first = file.metadata.row_group(0)
            size = min(size, _BATCH_BYTES * first.num_rows // max(first.total_byte_size, 1) or size)
        return file.iter_batches(size, columns=columns, use_threads=False)

    try:
        # Buffered reads keep a huge row group from being loaded whole.
        with (
            path.open("rb", buffering=0) as stream,
            pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield from _chunks(path, file.schema_arrow, batches, request)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error, "Parquet") from None


def read_arrow(
    path: Path, options: ReadOptions, request: ColumnRequest, info: Any = None
) -> Iterator[Chunk]:
    """Read Arrow's file or stream layout. `info` is Hugging Face's description of the columns."""
    import pyarrow.ipc

    try:
        with (
            pyarrow.memory_map(str(path))
            if isinstance(path, Path)
            else path.open("rb", 0) as source
        ):
            is_stream = source.read_at(6, 0) != b"ARROW1"
            open_ipc = pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file
            table = open_ipc(source).read_all()
            if info:
                table = table.replace_schema_metadata({"huggingface": json.dumps({"info": info})})
            yield from table_chunks(path, table, request)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error, "an Arrow file") from None


def table_chunks(name: Path, table: Any, request: ColumnRequest) -> Iterator[Chunk]:
    """Read an Arrow table that is in memory. `name` stands for it in messages."""
    return _chunks(name, table.schema, lambda _: table.to_batches(request.chunk_rows), request)


def read_saved_dataset(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    if (path / "dataset_dict.json").is_file():
        splits = sorted(str(one) for one in path.iterdir() if one.is_dir())
        raise InputError(f"{path} holds several splits. Give one of them: {listing(splits)}.")
    try:
        state, info = (
            json.loads((path / name).read_bytes()) for name in ("state.json", "dataset_info.json")
        )
        files = [path / Path(one["filename"]).name for one in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise unreadable(path, error, "a saved data set") from None
    for file in files:
        yield from read_arrow(file, options, request, info)


def _chunks(path: Path, schema: Any, batches: Batches, request: ColumnRequest) -> Iterator[Chunk]:
    import pyarrow

    names = schema.names
    # For each dotted path into a nested column: that column, and the rest of the path.
    paths = {
        name: start
        for name in (*request.required, *request.optional)
        if (start := nested.root(names, name))
        and start[1]
        and _has_path(schema.types[names.index(start[0])], start[1])
    }
    located = request.locate(path, [*names, *paths])
    stored = {name: paths.get(name) or (names[i], "") for name, i in located.items()}
    classes = {
        name: _class_names(schema, stored[name][0], request.classes) for name in request.labels
    }
    n_rows = 0
    for batch in batches(None if request.whole else list({one for one, _ in stored.values()})):
        chunk: dict[str, Any] = {}
        for name, (column, rest) in stored.items():
            if name == request.packed_column and (texts := _packed(batch.column(column), rest)):
                chunk[name] = texts
                continue
            cells = _cells(batch.column(column))
            chunk[name] = [nested.find(cell, rest) for cell in cells] if rest else cells
        if len(classes) == 1 and (known := classes[label := request.labels[0]]):
            chunk[label] = [_class_name(path, cell, known) for cell in chunk[label]]
        if request.whole:
            chunk[WHOLE] = [TablePart(names, batch.columns, schema.metadata)]
        n_rows += len(batch)
        yield chunk
    if request.whole and not n_rows:
        columns = pyarrow.RecordBatch.from_pylist([], schema).columns
        yield {name: [] for name in stored} | {WHOLE: [TablePart(names, columns, schema.metadata)]}


def _packed(column: Any, path: str) -> PackedTexts | None:
    """Return a column of text, or a field of its structs, without copying it. Else return None."""
    while path and str(column.type).startswith("struct<"):
        names = [one.name for one in column.type]
        name, path = nested.root(names, path) or (None, path)
        if names.count(name) != 1:
            return None
        column = column.flatten()[names.index(name)]
    return None if path else PackedTexts.from_arrow(column)


def _has_path(kind: Any, path: str) -> bool:
    if not path or str(kind).startswith("map<"):
        return True
    if "list<" in str(kind).partition(":")[0] and not str(kind).startswith("struct<"):
        index, _, rest = path.partition(".")
        return index.removeprefix("-").isdecimal() and _has_path(kind.value_type, rest)
    fields = {kind.field(i).name: kind.field(i).type for i in range(kind.num_fields)}
    return bool((start := nested.root(fields, path)) and _has_path(fields[start[0]], start[1]))


def _class_names(schema: Any, column: str | None, known: tuple[str, ...]) -> dict[Any, Any]:
    """Return the names of a Hugging Face ClassLabel by id, or nothing for another column."""
    with suppress(KeyError, IndexError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = feature["names"]
        ids = list(map(str, range(len(names))))
        # A column that was rewritten as text may still have its old ClassLabel metadata.
        if "int" in str(schema.field(column).type) or "double" in str(schema.field(column).type):
            # A model that was trained on the ids is tested on them.
            by_id = not set(known) <= set(names) and set(known) <= {*ids, "-1"}
            return {None: None, -1: None, **dict(enumerate(ids if by_id else names))}
    return {}


def _class_name(path: Path, cell: Any, classes: dict[Any, Any]) -> Any:
    if isinstance(cell, list):
        return [_class_name(path, item, classes) for item in cell]
    if cell == cell and cell not in classes:
        raise InputError(f"{path}: the label {cell} has no name in its ClassLabel. Add the name.")
    return classes.get(cell)


def _cells(column: Any) -> list[Any]:
    if str(column.type).startswith("map<"):
        return [pairs and dict(pairs) for pairs in column.to_pylist()]
    if getattr(column.type, "unit", None) == "ns":
        # Python's times hold microseconds, and pyarrow would need pandas for anything finer.
        column = to_microseconds(column)
    # Some writers store strings without marking them as such.
    kind = column.type.value_type if hasattr(column, "dictionary") else column.type
    binary = str(kind) in ("binary", "large_binary")
    return (column.cast("large_string") if binary else column).to_pylist()
