"""Label some files into one table, a batch at a time. Reading and writing overlap with scoring."""

import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from textclf_torch._core.formatting import shorten, warn
from textclf_torch.data import ReadOptions
from textclf_torch.data.readers.arrow import read_arrow, read_parquet
from textclf_torch.data.readers.formats import choose_reader
from textclf_torch.data.readers.json_records import read_json
from textclf_torch.data.readers.request import LINES, ColumnRequest, TablePart
from textclf_torch.data.sources import STDIN
from textclf_torch.data.whole_tables import InputBatch, TableLayout, iter_batches, iter_parts
from textclf_torch.data.writers import Header, column_types, format_of, open_table
from textclf_torch.data.writers.values import without_clashes
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.prediction.labeller import Labeller, select_cells
from textclf_torch.runs.saved_model import with_training_hint

# A check takes the target, its columns' names, and the input's cells if the output keeps them all.
Check = Callable[[Path, list[str], Iterator[TablePart] | None], None]


def write_table(
    labeller: Labeller,
    files: list[Path],
    target: Path | None,
    *,
    check: Check | None = None,
    is_shard: bool = False,
) -> None:
    """Write the files' rows to `target`, or to standard output. `check` may refuse the target."""
    from textclf_torch._kernels.threads import in_background, read_ahead

    options = labeller.read_options(files)
    request = labeller.column_request(options, labeller.keeps_columns)
    request = replace(request, may_be_empty=is_shard or labeller.filters)
    pipes = [file == STDIN or not (file.is_file() or file.is_dir()) for file in files]
    # A file that cannot be read should fail before a header is written.
    with with_training_hint(labeller.values["model"], options, "predict"):
        if request.whole and any(pipes):
            if not all(pipes):
                raise InputError(
                    "Whole rows cannot be kept from both pipes and files. Save the pipe to a file."
                )
            # A pipe has only one column to keep, which is its text.
            request = replace(request, whole=False, other={"text": "id_column", **request.other})
        elif request.whole and (is_shard or labeller.filters) and format_of(target) == "jsonl":
            readers = {choose_reader(file, options, request) for file in files}
            request = replace(request, lines=readers == {read_json})
        ids = ["text"] if labeller.keeps_columns else labeller.ids
        layout = _layout(files, options, request, ids, target)
        batches = _batches(files, options, request, ids)
        first = list(islice(batches, 1))
    header = _header(layout, labeller.added, target)
    if target and check:
        rereads = request.whole and all(file.is_file() for file in files)
        with collecting_warnings(shown=False):
            check(target, header.names, iter_parts(files, options, request) if rereads else None)
    with open_table(target, header) as write, ExitStack() as threads:

        def finish(batch: InputBatch, predictions: Any, mask: Any) -> None:
            own = (select_cells(one, mask) for one in layout.columns(batch.part, len(batch.texts)))
            if mask is None or mask.any():
                write([*own, *predictions.to_dict().values()])

        # A thread that waits for a pipe or a terminal could not be interrupted.
        if not any(pipes):
            batches = threads.enter_context(closing(read_ahead(batches)))
        hand_over = threads.enter_context(in_background(finish)) if target else finish
        for batch in chain((first.pop() for _ in range(len(first))), batches):
            hand_over(batch, *labeller.label(batch))


def _layout(
    files: list[Path],
    options: ReadOptions,
    request: ColumnRequest,
    ids: list[str],
    target: Path | None,
) -> TableLayout:
    """Return the layout of the input's columns that are copied to the output."""
    if request.lines or not request.whole:
        names = [LINES] if request.lines else ids
        return TableLayout.of([TablePart(names, [[""]] * len(names))], column_types(target))
    # This takes a first pass, since a late row or file may add a column or a type.
    with collecting_warnings(shown=False):
        parts = iter_parts(files, options, request)
        # One file with a schema needs none, unless the rows must be counted or checked in advance.
        if len(files) == 1 and target and format_of(target) != "xlsx":
            has_schema = choose_reader(files[0], options, request) in (read_parquet, read_arrow)
            if has_schema:
                parts = islice(iter_parts(files, options, replace(request, chunk_rows=1)), 1)
        return TableLayout.of(parts, column_types(target))


def _header(layout: TableLayout, added: dict[str, Any], target: Path | None) -> Header:
    """Return the input's columns, then the `added` ones. A clashing name gets the prefix input_."""
    names = without_clashes(layout.names, list(added))
    for old, new in zip(layout.names, names, strict=True):
        if old != new:
            warn(f'The input\'s column "{shorten(old)}" is written as "{shorten(new)}".')
    examples = TablePart(list(added), [[cell] for cell in added.values()])
    types = [
        *layout.types.values(),
        *TableLayout.of([examples], column_types(target)).types.values(),
    ]
    metadata = layout.metadata if names == layout.names else None
    return Header([*names, *added], types, layout.n_rows, metadata)


def _batches(
    files: list[Path], options: ReadOptions, request: ColumnRequest, ids: list[str]
) -> Iterator[InputBatch]:
    """Yield full batches. From standard input, also yield whenever no further line is waiting."""
    if files != [STDIN]:
        yield from (one for one in iter_batches(files, options, request, ids) if len(one.texts))
        return
    rows: list[InputBatch] = []
    for row in iter_batches(files, options, replace(request, chunk_rows=1)):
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
