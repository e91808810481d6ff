"""Write Parquet and Arrow files, in which each column has one type."""

import datetime
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet

from textclf_torch._kernels.packed_texts import PackedTexts
from textclf_torch.data.readers.request import MAX_UNSHARED_COLUMNS
from textclf_torch.data.writers.values import Header, Write, python_cells, text_of, unique_names
from textclf_torch.errors import InputError

_ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)
# Columns of predictions have these types. We build such arrays from buffers, because the first call
# of `pa.array` imports pandas, which is slow.
_PLAIN_TYPES: dict[type, Any] = {str: pa.string(), float: pa.float64(), bool: pa.bool_()}


class ColumnType:
    """Infers the Arrow type of one output column from all of its cells.

    Call `add` with each batch of cells, and then `resolve`. The result is a type that holds every
    cell without loss, or string if there is none.
    """

    def __init__(self) -> None:
        self._types: set[Any] = set()
        self._needs_text = False
        self._largest_integer = 0
        self._nested_keys: set[tuple[Any, ...]] = set()

    def add(self, cells: Any) -> None:
        if self._needs_text:
            return
        if not isinstance(cells, list):
            return self._add_array(cells)
        # Convert each Python type separately. In a list of both dates and datetimes, Arrow would
        # take the first cell's type, and drop the time of day.
        for kind in set(map(type, cells)) - {type(None)}:
            if kind in _PLAIN_TYPES:
                self._types.add(_PLAIN_TYPES[kind])
                continue
            alike = [cell for cell in cells if type(cell) is kind]
            if kind in (dict, list) and not self._has_few_keys(alike):
                self._needs_text = True
                return
            try:
                self._add_array(pa.array(alike))
            except _ARROW_ERRORS:
                self._needs_text = True

    def _has_few_keys(self, cells: list[Any]) -> bool:
        """Tell whether the column's nested dicts have few enough distinct keys to form a struct.

        An Arrow struct stores every key in every row, so it would be huge if each row had different
        keys.
        """
        pending: list[tuple[tuple[Any, ...], Any]] = [((), cell) for cell in cells]
        while pending and len(self._nested_keys) <= MAX_UNSHARED_COLUMNS:
            path, value = pending.pop()
            if isinstance(value, dict):
                children = [((*path, key), child) for key, child in value.items()]
                self._nested_keys.update(child_path for child_path, _ in children)
                pending += children
            elif isinstance(value, list):
                pending += ((path, item) for item in value if isinstance(item, (dict, list)))
        return len(self._nested_keys) <= MAX_UNSHARED_COLUMNS

    def _add_array(self, array: Any) -> None:
        self._types.add(_map_dictionaries(array.type, _without_views))
        if pa.types.is_integer(array.type):
            from pyarrow.compute import min_max

            ends = min_max(array).as_py().values()
            self._largest_integer = max(self._largest_integer, *(abs(end or 0) for end in ends))

    def resolve(self) -> pa.DataType:
        """Return the type for all the cells that were added."""
        types = self._types - {pa.date32()} if pa.timestamp("us") in self._types else self._types
        schemas = [pa.schema({"cells": kind}) for kind in types or [pa.null()]]
        try:
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            # Parquet lacks some of Arrow's types, such as an object with no keys.
            pyarrow.parquet.ParquetWriter(pa.BufferOutputStream(), schema).close()
        except _ARROW_ERRORS:
            return pa.string()
        would_round = pa.types.is_floating(schema[0].type) and self._largest_integer > 2**53
        return pa.string() if self._needs_text or would_round else schema[0].type


@contextmanager
def open_parquet(file: Path, header: Header) -> Iterator[Write]:
    schema = _schema(header, [column.resolve() for column in header.types])
    with file.open("wb") as stream, pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        yield lambda columns: writer.write_batch(_batch(columns, schema))


@contextmanager
def open_arrow(file: Path, header: Header) -> Iterator[Write]:
    # Categorical columns are stored as plain values. An Arrow file allows only one dictionary of
    # categories for a column, but each batch may bring a different one.
    types = [
        _map_dictionaries(column.resolve(), attrgetter("value_type")) for column in header.types
    ]
    schema = _schema(header, types)
    with file.open("wb") as stream, pyarrow.ipc.new_file(stream, schema) as writer:
        yield lambda columns: writer.write_batch(_batch(columns, schema))


def _schema(header: Header, types: list[pa.DataType]) -> pa.Schema:
    names = unique_names([text_of(name) or "" for name in header.names])
    return pa.schema(zip(names, types, strict=True), header.metadata)


def _batch(columns: list[Any], schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch(list(map(_array, columns, schema)), schema=schema)


def _map_dictionaries(
    kind: pa.DataType, change: Callable[[pa.DictionaryType], pa.DataType]
) -> pa.DataType:
    """Apply `change` to each dictionary (categorical) type within an Arrow type, at any depth."""
    if pa.types.is_dictionary(kind):
        return change(kind)
    fields = [kind.field(number) for number in range(kind.num_fields)]
    fields = [field.with_type(_map_dictionaries(field.type, change)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_large_list(kind):
        return pa.large_list(*fields)
    return pa.list_(*fields) if pa.types.is_list(kind) else kind


def _without_views(dictionary: pa.DictionaryType) -> pa.DictionaryType:
    """Turn a dictionary of string views, which Parquet cannot store, into one of plain strings.

    A Categorical column of polars has that type.
    """
    if not pa.types.is_string_view(dictionary.value_type):
        return dictionary
    return pa.dictionary(dictionary.index_type, pa.string(), dictionary.ordered)


def _are_short_and_ascii(cells: list[str]) -> bool:
    return all(map(str.isascii, cells)) and sum(map(len, cells)) < 2**31


def _plain_array(cells: list[Any], kind: pa.DataType) -> pa.Array:
    """Build an Arrow array from a list of floats, bools or strings that has no missing values."""
    if kind == pa.string():
        texts = PackedTexts.of(cells)
        buffers = [texts.offsets.astype(np.int32), texts.data]
    else:
        buffers = [np.packbits(cells, bitorder="little") if kind == pa.bool_() else np.array(cells)]
    return pa.Array.from_buffers(kind, len(cells), [None, *map(pa.py_buffer, buffers)])


def _array(cells: Any, field: pa.Field) -> pa.Array:
    """Convert one column of a batch, a list or an Arrow array, to the type of `field`."""
    if not isinstance(cells, list) and cells.type == field.type:
        return cells
    if hasattr(cells, "dictionary") and pa.types.is_dictionary(field.type):
        return cells.cast(field.type)  # This keeps the order of the categories.
    cells = python_cells(cells)
    kind = type(cells[0]) if len(set(map(type, cells))) == 1 else object
    if _PLAIN_TYPES.get(kind) == field.type and (kind is not str or _are_short_and_ascii(cells)):
        return _plain_array(cells, field.type)
    if field.type == pa.string():
        cells = list(map(text_of, cells))
    elif pa.types.is_timestamp(field.type):
        midnight, combine = datetime.time(), datetime.datetime.combine
        cells = [combine(cell, midnight) if type(cell) is datetime.date else cell for cell in cells]
    try:
        return pa.array(cells, field.type)
    except _ARROW_ERRORS as error:
        raise InputError(
            f'The column "{field.name}" mixes types that one Parquet or Arrow column cannot hold '
            f"({error}). Write a .jsonl file instead."
        ) from None
