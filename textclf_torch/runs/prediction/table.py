"""Label some files into one table, a batch at a time. Reading and writing overlap with scoring."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._core.formatting import shorten, warn
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers.arrow import read_arrow, read_parquet
from textclf_torch.data.readers.formats import Reader, choose_reader
from textclf_torch.data.readers.json_records import read_json
from textclf_torch.data.readers.request import LINES, ColumnRequest, TablePart
from textclf_torch.data.shard_folders import partition_values
from textclf_torch.data.sources import STDIN
from textclf_torch.data.whole_tables import InputBatch, TableLayout, iter_batches, iter_parts
from textclf_torch.data.writers import Header, TableFormat, column_types, open_table
from textclf_torch.data.writers.values import without_clashes
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.prediction.labeller import Labeller, select_cells
from textclf_torch.runs.saved_model import with_training_hint


class _Input(NamedTuple):
    """A file and how to read it. Files may differ in the name of their text column."""

    file: Path
    options: ReadOptions
    request: ColumnRequest

    @property
    def reader(self) -> Reader:
        return choose_reader(*self)


def write_table(
    labeller: Labeller,
    files: list[Path],
    target: Path | None,
    format: TableFormat,
    *,
    is_shard: bool = False,
) -> None:
    """Write the files' rows to the local file `target`, or to standard output."""
    from textclf_torch._kernels.threads import in_background, read_ahead

    pipes = [file == STDIN or not (file.is_file() or file.is_dir()) for file in files]
    ids = ["text"] if labeller.keeps_columns else labeller.ids
    # A file that cannot be read should fail before a header is written.
    with with_training_hint(labeller.config.saved.folder, labeller.config.reading, "predict"):
        if labeller.keeps_columns and any(pipes) and not all(pipes):
            raise InputError(
                "Whole rows cannot be kept from both pipes and files. Save the pipe to a file."
            )
        inputs = [_input(labeller, file, any(pipes), is_shard) for file in files]
        if format.name == "jsonl" and all(map(_can_copy_lines, inputs)):
            inputs = [item._replace(request=replace(item.request, lines=True)) for item in inputs]
        layout = _layout(inputs, ids, format, to_file=target is not None)
        batches = (batch for item in inputs for batch in _batches(*item, ids))
        first = list(islice(batches, 1))
    header = _header(layout, labeller.added, format)
    with open_table(target, format, header) as write, ExitStack() as threads:

        def finish(batch: InputBatch, predictions: Any, mask: Any) -> None:
            own = (
                select_cells(column, mask)
                for column in layout.columns(batch.part, len(batch.texts))
            )
            if mask is None or mask.any():
                write([*own, *predictions.to_dict().values()])

        # A thread that waits for a pipe or a terminal could not be interrupted.
        if not any(pipes):
            batches = threads.enter_context(closing(read_ahead(batches)))
        hand_over = threads.enter_context(in_background(finish)) if target else finish
        for batch in chain((first.pop() for _ in range(len(first))), batches):
            hand_over(batch, *labeller.label(batch))


def _input(labeller: Labeller, file: Path, is_pipe: bool, is_shard: bool) -> _Input:
    options = labeller.read_options(file)
    request = labeller.column_request(options, labeller.keeps_columns)
    # A shard's output lies in folders of the same names, which hold the partitions' columns.
    request = replace(request, may_be_empty=labeller.filters, with_partitions=not is_shard)
    if request.whole and is_pipe:  # A pipe has only one column to keep, which is its text.
        request = replace(request, whole=False, other={"text": "id_column", **request.other})
    return _Input(file, options, request)


def _can_copy_lines(item: _Input) -> bool:
    """Tell whether the input's rows are JSON objects, which can be written out as they came."""
    gains_columns = item.request.with_partitions and partition_values(item.file)
    return item.request.whole and not gains_columns and item.reader is read_json


def _layout(
    inputs: list[_Input], ids: list[str], format: TableFormat, to_file: bool
) -> TableLayout:
    """Return the layout of the input's columns that are copied to the output."""
    copies_lines = any(item.request.lines for item in inputs)
    if copies_lines or not any(item.request.whole for item in inputs):
        names = [LINES] if copies_lines else ids
        return TableLayout.of([TablePart(names, [[""]] * len(names))], column_types(format))
    # This takes a first pass, since a late row or file may add a column or a type.
    with collecting_warnings(shown=False):
        parts: Iterator[TablePart] = chain.from_iterable(iter_parts(*item) for item in inputs)
        # One file with a schema needs none, unless the rows must be counted or checked in advance.
        is_one_file = len(inputs) == 1 and to_file and format.name != "xlsx"
        if is_one_file and inputs[0].reader in (read_parquet, read_arrow):
            file, options, request = inputs[0]
            parts = islice(iter_parts(file, options, replace(request, chunk_rows=1)), 1)
        return TableLayout.of(parts, column_types(format))


def _header(layout: TableLayout, added: dict[str, Any], format: TableFormat) -> Header:
    """Return the input's columns, then the `added` ones. A clashing name gets the prefix input_."""
    names = without_clashes(layout.names, list(added))
    for old, new in zip(layout.names, names, strict=True):
        if old != new:
            warn(f'The input\'s column "{shorten(old)}" is written as "{shorten(new)}".')
    examples = TablePart(list(added), [[cell] for cell in added.values()])
    types = [
        *layout.types.values(),
        *TableLayout.of([examples], column_types(format)).types.values(),
    ]
    metadata = layout.metadata if names == layout.names else None
    return Header([*names, *added], types, layout.n_rows, metadata)


def _batches(
    file: Path, options: ReadOptions, request: ColumnRequest, ids: list[str]
) -> Iterator[InputBatch]:
    """Yield full batches. From standard input, also yield whenever no further line is waiting."""
    if file != STDIN:
        yield from (
            batch for batch in iter_batches(file, options, request, ids) if len(batch.texts)
        )
        return
    rows: list[InputBatch] = []
    for row in iter_batches(file, options, replace(request, chunk_rows=1)):
        rows.append(row)
        is_full = len(rows) == request.chunk_rows
        if is_full or os.name != "posix" or not select.select([sys.stdin], [], [], 0)[0]:
            yield _joined(rows, ids)
            rows = []
    if rows:
        yield _joined(rows, ids)


def _joined(rows: list[InputBatch], ids: list[str]) -> InputBatch:
    columns = {name: [row.columns[name][0] for row in rows] for name in rows[0].columns}
    texts = [text for row in rows for text in row.texts]
    return InputBatch(texts, columns, TablePart(ids, [columns[name] for name in ids]))
