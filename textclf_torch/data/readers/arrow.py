"""Read Arrow data: Parquet and Arrow files, saved Hugging Face data sets, and tables in memory."""

import io
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from textclf_torch._core.formatting import listing
from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data.cells import as_text
from textclf_torch.data.open_files import unreadable
from textclf_torch.data.readers.request import (
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    find_nested,
    split_nested_path,
)
from textclf_torch.data.writers.values import to_microseconds
from textclf_torch.errors import InputError
from textclf_torch.settings.data import ReadOptions
from textclf_torch.settings.declaration import IN_MEMORY

if TYPE_CHECKING:
    import pyarrow

# A function that takes the names of the columns to read, or None for all, and yields their batches.
Batches = Callable[[list[str] | None], Iterable["pyarrow.RecordBatch"]]
# When texts are read as `PackedTexts`, a batch is cut to about this size if its texts are long.
_BATCH_BYTES = 1 << 24


class TableInMemory(str):
    """A DataFrame, Arrow table or Hugging Face Dataset that a user gave in place of a path.

    It is a `str` whose value is a name such as "<train table in memory>". So any setting that takes
    a path accepts it, and messages and config.yaml show that name. `read_arrow` reads the rows
    straight from the attribute `arrow`.

    It also has the few methods of `Path` that are called on input files. They present it as an
    Arrow file, which is serialized in memory only if a caller needs a checksum or a size.
    """

    arrow: "pyarrow.Table"
    name: str
    suffix = ".arrow"

    @classmethod
    def of(cls, rows: Any, setting: str) -> Self:
        """Convert `rows` to Arrow, and name the table after the `setting` that it was given for."""
        table = cls(f"<{setting}{IN_MEMORY}")
        table.arrow = _to_arrow(rows)
        table.name = f"{setting} table.arrow"
        return table

    def exists(self) -> bool:
        return True

    def is_file(self) -> bool:
        return True

    def is_dir(self) -> bool:
        return False

    def resolve(self) -> str:
        """Stand in for `Path.resolve`: identify the table by its name and a checksum of it."""
        return f"{self} {zlib.crc32(self._serialized):08x}"

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._serialized.size, st_mtime_ns=time.time_ns())

    def open(self, mode: str = "rb", buffering: int = 0) -> io.IOBase:
        import pyarrow

        return pyarrow.BufferReader(self._serialized)

    @cached_property
    def _serialized(self) -> "pyarrow.Buffer":
        import pyarrow.ipc

        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, self.arrow.schema) as writer:
            writer.write_table(self.arrow)
        return sink.getvalue()


def _to_arrow(rows: Any) -> "pyarrow.Table":
    import pyarrow

    if isinstance(rows, dict):  # A Hugging Face DatasetDict.
        raise InputError(f"The data set has the splits {', '.join(rows)}. Give one of them.")
    if hasattr(rows, "with_format"):  # A Hugging Face Dataset.
        # Slicing applies any selection or shuffle. The metadata has the names of ClassLabel ids.
        metadata = rows.features.arrow_schema.metadata
        return rows.with_format("arrow")[:].replace_schema_metadata(metadata)
    if hasattr(rows, "iloc"):  # A pandas DataFrame, whose named index levels become columns.
        rows = rows.reset_index([name for name in rows.index.names if name and name not in rows])
        columns = [_series_to_arrow(series) for _, series in rows.items()]
        return pyarrow.table(columns, list(map(str, rows)))
    return pyarrow.table(rows)


def _series_to_arrow(series: Any) -> "pyarrow.Array | list[str]":
    import pyarrow

    try:
        return pyarrow.array(series, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError):
        # Arrow refuses a column of mixed types, so its cells become text, as in a CSV file.
        non_scalar = list | dict | bytes
        return [str(cell) if isinstance(cell, non_scalar) else as_text(cell) for cell in series]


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
    """Read an Arrow IPC file or stream, or a `TableInMemory`.

    `info` is the content of a Hugging Face dataset_info.json, which gives the names of label ids.
    """
    import pyarrow.ipc

    try:
        if isinstance(path, TableInMemory):
            yield from table_chunks(path, path.arrow, request)
            return
        # Windows could not replace or delete the file while any of its rows were still mapped.
        open_local = pyarrow.OSFile if os.name == "nt" else pyarrow.memory_map
        source = open_local(str(path)) if isinstance(path, Path) else path.open("rb", 0)
        with source:
            is_stream = source.read_at(6, 0) != b"ARROW1"
            source.seek(0)  # On Windows, `read_at` leaves the file with no position.
            open_ipc = pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file
            table = open_ipc(source).read_all()
            if info:
                table = table.replace_schema_metadata({"huggingface": json.dumps({"info": info})})
            yield from table_chunks(path, table, request)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise unreadable(path, error, "an Arrow file") from None


def table_chunks(name: Path, table: "pyarrow.Table", request: ColumnRequest) -> Iterator[Chunk]:
    """Yield the requested columns of an Arrow table. `name` is what messages call the table."""
    return _chunks(name, table.schema, lambda _: table.to_batches(request.chunk_rows), request)


def read_saved_dataset(path: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Read the folder that Hugging Face's `save_to_disk` writes for one split."""
    if (path / "dataset_dict.json").is_file():
        splits = sorted(str(entry) for entry in path.iterdir() if entry.is_dir())
        raise InputError(f"{path} holds several splits. Give one of them: {listing(splits)}.")
    try:
        state, info = (
            json.loads((path / name).read_bytes()) for name in ("state.json", "dataset_info.json")
        )
        files = [path / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise unreadable(path, error, "a saved data set") from None
    for file in files:
        yield from read_arrow(file, options, request, info)


def _chunks(
    path: Path, schema: "pyarrow.Schema", batches: Batches, request: ColumnRequest
) -> Iterator[Chunk]:
    import pyarrow

    names = schema.names
    # Map each requested path such as "meta.author" to its column and the rest: ("meta", "author").
    paths = {
        name: start
        for name in (*request.required, *request.optional)
        if (start := split_nested_path(names, name))
        and start[1]
        and _has_path(schema.types[names.index(start[0])], start[1])
    }
    located = request.locate(path, [*names, *paths])
    stored = {name: paths.get(name) or (names[i], "") for name, i in located.items()}
    classes = {
        name: _class_names(schema, stored[name][0], request.classes) for name in request.labels
    }
    n_rows = 0
    for batch in batches(
        None if request.whole else list({column for column, _ in stored.values()})
    ):
        chunk: dict[str, Any] = {}
        for name, (column, rest) in stored.items():
            if name == request.packed_column and (texts := _packed(batch.column(column), rest)):
                chunk[name] = texts
                continue
            cells = _cells(batch.column(column))
            chunk[name] = [find_nested(cell, rest) for cell in cells] if rest else cells
        for label, names_by_id in classes.items():
            if names_by_id and len(classes) == 1:
                chunk[label] = [_class_name(path, cell, names_by_id) for cell in chunk[label]]
        if request.whole:
            chunk[WHOLE] = [TablePart(names, batch.columns, schema.metadata)]
        n_rows += len(batch)
        yield chunk
    if request.whole and not n_rows:
        columns = pyarrow.RecordBatch.from_pylist([], schema).columns
        yield {name: [] for name in stored} | {WHOLE: [TablePart(names, columns, schema.metadata)]}


def _packed(column: "pyarrow.Array", path: str) -> PackedTexts | None:
    """Return a string column as `PackedTexts` without copying it, or None if it has another type.

    If the column holds structs, `path` is the dotted path of the string field to return.
    """
    while path and str(column.type).startswith("struct<"):
        names = [field.name for field in column.type]
        name, path = split_nested_path(names, path) or (None, path)
        if names.count(name) != 1:
            return None
        column = column.flatten()[names.index(name)]
    return None if path else PackedTexts.from_arrow(column)


def _has_path(kind: "pyarrow.DataType", path: str) -> bool:
    """Tell whether a dotted path such as "0.content" can exist inside values of an Arrow type."""
    if not path or str(kind).startswith("map<"):
        return True
    if "list<" in str(kind).partition(":")[0] and not str(kind).startswith("struct<"):
        index, _, rest = path.partition(".")
        return index.removeprefix("-").isdecimal() and _has_path(kind.value_type, rest)
    fields = {kind.field(i).name: kind.field(i).type for i in range(kind.num_fields)}
    return bool(
        (start := split_nested_path(fields, path)) and _has_path(fields[start[0]], start[1])
    )


def _class_names(
    schema: "pyarrow.Schema", column: str | None, known: tuple[str, ...]
) -> dict[Any, Any]:
    """Map the ids of a Hugging Face ClassLabel column to names. Any other column gives {}.

    `known` are the classes of the model being tested. If they are ids and not names, each id maps
    to itself as a string. The id -1 means no label, and maps to None.
    """
    with suppress(KeyError, IndexError, TypeError, ValueError, AttributeError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = feature["names"]
        ids = list(map(str, range(len(names))))
        # A column that was rewritten as text may still have its old ClassLabel metadata.
        if "int" in str(schema.field(column).type) or "double" in str(schema.field(column).type):
            # If the model's classes are the ids and not the names, the labels stay ids.
            by_id = not set(known) <= set(names) and set(known) <= {*ids, "-1"}
            return {None: None, -1: None, **dict(enumerate(ids if by_id else names))}
    return {}


def _class_name(path: Path, cell: Any, classes: dict[Any, Any]) -> Any:
    if isinstance(cell, list):
        return [_class_name(path, item, classes) for item in cell]
    if cell == cell and cell not in classes:
        raise InputError(
            f"{path}: the label id {cell} is not among the names of the column's Hugging Face "
            "ClassLabel. Correct the id, or add its name to the ClassLabel."
        )
    return classes.get(cell)


def _cells(column: "pyarrow.Array") -> list[Any]:
    if str(column.type).startswith("map<"):
        return [pairs and dict(pairs) for pairs in column.to_pylist()]
    if getattr(column.type, "unit", None) == "ns":
        # Python's times hold microseconds, and pyarrow would need pandas for anything finer.
        column = to_microseconds(column)
    # Some programs store text in columns of the binary type.
    kind = column.type.value_type if hasattr(column, "dictionary") else column.type
    binary = str(kind) in ("binary", "large_binary")
    return (column.cast("large_string") if binary else column).to_pylist()
