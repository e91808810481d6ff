"""Label rows a batch at a time, and write them to a table.

`Labeller` predicts for one batch, and counts the outcomes. `write_table` runs it over whole files,
with reading and writing on other threads so that they overlap with prediction.
"""

import os
import select
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._kernels.packed_texts import sizes_of
from textclf_torch.data import ReadOptions
from textclf_torch.data.open_files import STDIN
from textclf_torch.data.readers.arrow import read_arrow, read_parquet
from textclf_torch.data.readers.formats import Reader
from textclf_torch.data.readers.json_records import read_json
from textclf_torch.data.readers.request import LINES, ColumnRequest, TablePart
from textclf_torch.data.reading import InputBatch, TableLayout, iter_batches, iter_parts
from textclf_torch.data.sources import partition_values
from textclf_torch.data.table import choose_reader
from textclf_torch.data.writers import TableFormat, column_types, open_table
from textclf_torch.data.writers.values import Header, without_clashes
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.saved_model import options_like_training, with_training_hint
from textclf_torch.settings.run_config import RunConfig

if TYPE_CHECKING:  # These modules are slow to import, and a mistake should be reported at once.
    from textclf_torch.features.base import Inputs
    from textclf_torch.model.decision import Predictions
    from textclf_torch.model.model import Model


class LabellingCounts(NamedTuple):
    """What `predict` did.

    Attributes
    ----------
    rows : int
        The number of input rows that the model read. Rows of skipped input files are not counted.
    abstained : int
        The number of rows that got no label, because their confidence was below `min_confidence`.
    min_confidence : float or None
        The confidence below which the model abstained, if it had such a limit.
    written : int
        The number of rows in the output. It is less than `rows` if `keep` filtered some out.
    shards : int
        If the output is a folder, the number of input files that this process labelled.
    skipped : int
        If the output is a folder, the number of input files that an earlier run had finished.
    """

    rows: int
    abstained: int
    min_confidence: float | None
    written: int = 0
    shards: int = 0
    skipped: int = 0


class Labeller:
    """Predicts for batches of rows with one model and the settings of the predict command.

    It also counts the rows across batches, such as those with no text, for `report` to warn of.
    """

    def __init__(
        self, model: "Model", config: RunConfig, extra: dict[str, str] | None = None
    ) -> None:
        #: Further columns to read, each mapped to the setting that named it.
        self.extra = extra or {}
        self.model = model
        self.config = config
        settings = config.predict
        #: Whether `keep` is set, so that only the rows with certain labels are written.
        self.filters = settings.keep is not None
        self._kept_classes: list[int] = []
        if self.filters:
            labels = settings.keep if isinstance(settings.keep, list) else [settings.keep]
            self._kept_classes = [model.labels.index(label, "`keep`") for label in labels]
        #: Whether all the input's columns are copied to the output, and not just `id_columns`.
        self.keeps_columns = settings.keep_columns or (self.filters and settings.id_column is None)
        self.id_columns = [] if settings.id_column is None else [str(settings.id_column)]

        # Predicting for no rows checks the settings, and shows which columns the output will have.
        empty = self._predict(model.inputs([], {}))
        self._min_confidence = empty.min_confidence
        #: The columns of predictions, each with an example of a cell, which shows its type.
        self.added_columns = {name: self._example_cell(name) for name in empty.to_dict()}

        self._text_columns: dict[str, None] = {}  # This is an ordered set.
        self._counts: Counter[str] = Counter()
        self._new_categories: Counter[str] = Counter()

    def read_options(self, file: Path) -> ReadOptions:
        """Return the options for reading one input file.

        Unless the user named the text column, it is the model's training column if this file has
        that column, and otherwise "text".
        """
        roles = [] if "text" in self.config.given else ["text"]
        return options_like_training(self.model, [file], self.config.reading, roles)

    def column_request(self, options: ReadOptions, whole: bool) -> ColumnRequest:
        """Say which columns to read: the text, id and feature columns, or all with `whole`."""
        self._text_columns |= dict.fromkeys(options.text_columns)
        return ColumnRequest(
            options.text_columns,
            other={
                **dict.fromkeys(self.id_columns, "id_column"),
                **self.extra,
                **self.model.other_columns,
            },
            keep_blank=True,
            chunk_rows=self.model.batch_rows,
            whole=whole,
            packed=True,
        )

    def label(self, batch: InputBatch) -> tuple["Predictions", np.ndarray | None]:
        """Return the predictions for the batch's rows that will be written, and a mask of them.

        The mask is None if every row is written, which is the case unless `keep` is set.
        """
        inputs = self.model.inputs(batch.texts, batch.columns)
        predictions = self._predict(inputs)
        if block := self.model.column_block:
            self._new_categories.update(block.count_unseen_categories(inputs))
        has_text = sizes_of(batch.texts) > 0
        mask = None
        if self.filters:
            mask = predictions.has_any(self._kept_classes)
            if not self.model.other_columns:
                # The bias alone labels a row with no text, which is no reason to keep the row.
                mask = mask & has_text
        n_abstained = int((~predictions.answered).sum())
        if predictions.parents:
            n_abstained = predictions.answers()[0].count(None)
        self._counts.update(
            rows=len(inputs),
            no_text=int((~has_text).sum()),
            unknown=int((~predictions.has_known_feature).sum()),
            abstained=n_abstained,
            written=len(inputs) if mask is None else int(mask.sum()),
        )
        return predictions if mask is None else predictions.take(mask), mask

    def report(self, consequence: str = "") -> LabellingCounts:
        """Return the counts so far.

        Warn if any rows have no text, no feature that the model knows, or an unknown category.
        `consequence` ends the sentence about the rows with no text.
        """
        counts = self._counts
        n_rows = counts["rows"]
        if counts["no_text"]:
            columns = listing([f'"{name}"' for name in self._text_columns])
            if self.filters and not self.model.other_columns:
                consequence = ", so `keep` leaves them out"
            warn(
                f"{counts['no_text']:,} of {n_rows:,} rows have no text in {columns}"
                f"{consequence}. If some rows have their text "
                "in another column, name both columns, as in `text=['text', 'content']`."
            )
        if counts["unknown"]:
            warn(
                f"{counts['unknown']:,} of {n_rows:,} texts have no feature that the model knows, "
                "so the model's bias alone decides their labels. The output marks these rows in "
                "its column no_known_feature."
            )
        for name, n_new in self._new_categories.items():
            warn(
                f'{n_new:,} of {n_rows:,} rows have a category in "{name}" that the model does not '
                "know, so that column adds nothing to their scores."
            )
        return LabellingCounts(
            rows=n_rows,
            abstained=counts["abstained"],
            min_confidence=self._min_confidence,
            written=counts["written"],
        )

    def _predict(self, inputs: "Inputs") -> "Predictions":
        settings = self.config.predict
        return self.model.predict(
            inputs,
            top_k=settings.top_k,
            with_probabilities=settings.probabilities,
            min_confidence=settings.min_confidence,
        )

    def _example_cell(self, column: str) -> list[str] | str | float | bool:
        if column == "predicted":
            return [""] if self.model.labels.multilabel else ""
        if column == "no_known_feature":
            return False
        return "" if column.startswith("label_") else 0.0


def select_cells(cells: Any, mask: np.ndarray | None) -> Any:
    """Return the cells of a list or an Arrow array where `mask` is true. None selects them all."""
    if mask is None:
        return cells
    if isinstance(cells, list):
        return list(compress(cells, mask.tolist()))
    import pyarrow as pa

    try:
        return cells.filter(pa.array(mask))
    except pa.ArrowNotImplementedError:  # Arrow cannot filter some types, such as string views.
        rows = np.flatnonzero(mask).tolist()
        return pa.concat_arrays([cells[:0], *(cells[row : row + 1] for row in rows)])


class _InputFile(NamedTuple):
    """An input file and how to read it. Files may differ in the name of their text column."""

    file: Path
    options: ReadOptions
    request: ColumnRequest

    @property
    def reader(self) -> Reader:
        return choose_reader(self.file, self.options, self.request)


def write_table(
    labeller: Labeller,
    files: list[Path],
    target: Path | None,
    format: TableFormat,
    *,
    is_shard: bool = False,
) -> None:
    """Label the rows of `files`, and write them to the local file `target` or to standard output.

    Each output row has the columns that are copied from the input, and then the predictions.
    `is_shard` is true when `output` is a folder. Partition folders in the input's path, such as
    year=2024/, then add no column, because the output's path repeats them.
    """
    from textclf_torch._kernels.threads import in_background, read_ahead

    is_pipe = list(map(_is_pipe, files))
    has_pipes = any(is_pipe)
    # These columns are copied if whole rows are not read. A pipe's whole row is just its text.
    ids = ["text"] if labeller.keeps_columns else labeller.id_columns
    with with_training_hint(labeller.config.saved.folder, labeller.config.reading, "predict"):
        if labeller.keeps_columns and has_pipes and not all(is_pipe):
            raise InputError(
                "The input's columns cannot be copied to the output when `input` mixes pipes with "
                "files. Save the piped text to a file first."
            )
        inputs = [_input_file(labeller, file, has_pipes, is_shard) for file in files]
        if format.name == "jsonl" and all(map(_can_copy_lines, inputs)):
            inputs = [item._replace(request=replace(item.request, lines=True)) for item in inputs]
        layout = _layout(inputs, ids, format, to_file=target is not None)
        batches = (batch for item in inputs for batch in _batches(item, ids))
        # Read one batch now, so that an unreadable file fails before a header is written.
        first = list(islice(batches, 1))
    header = _header(layout, labeller.added_columns, format)
    with open_table(target, format, header) as write, ExitStack() as threads:

        def finish(batch: InputBatch, predictions: "Predictions", mask: np.ndarray | None) -> None:
            if mask is None or mask.any():
                columns = layout.columns(batch.part, len(batch.texts))
                copied = [select_cells(column, mask) for column in columns]
                write([*copied, *predictions.to_dict().values()])

        # A pipe is read on this thread, because Ctrl-C cannot interrupt another thread's read.
        if not has_pipes:
            batches = threads.enter_context(closing(read_ahead(batches)))
        hand_over = threads.enter_context(in_background(finish)) if target else finish
        # Popping the first batch lets its memory be freed once it has been written.
        for batch in chain((first.pop() for _ in range(len(first))), batches):
            hand_over(batch, *labeller.label(batch))


@contextmanager
def reading_batches(labeller: Labeller, files: list[Path]) -> Iterator[Iterator[InputBatch]]:
    """Yield the batches of all the files, with all their columns. Another thread reads ahead."""
    from textclf_torch._kernels.threads import read_ahead

    with with_training_hint(labeller.config.saved.folder, labeller.config.reading, "predict"):
        inputs = [_input_file(labeller, file, _is_pipe(file), is_shard=False) for file in files]
        batches = (batch for item in inputs for batch in _batches(item, ["text"]))
        with closing(batches if any(map(_is_pipe, files)) else read_ahead(batches)) as stream:
            yield stream


def _is_pipe(file: Path) -> bool:
    return file == STDIN or not (file.is_file() or file.is_dir())


def _input_file(labeller: Labeller, file: Path, is_pipe: bool, is_shard: bool) -> _InputFile:
    options = labeller.read_options(file)
    request = labeller.column_request(options, labeller.keeps_columns)
    request = replace(request, may_be_empty=labeller.filters, with_partitions=not is_shard)
    if request.whole and is_pipe:  # A pipe has only one column to keep, which is its text.
        request = replace(request, whole=False, other={"text": "id_column", **request.other})
    return _InputFile(file, options, request)


def _can_copy_lines(item: _InputFile) -> bool:
    """Tell whether a file's rows are JSON objects whose bytes can be copied to a .jsonl output."""
    gains_columns = item.request.with_partitions and partition_values(item.file)
    return item.request.whole and not gains_columns and item.reader is read_json


def _layout(
    inputs: list[_InputFile], ids: list[str], format: TableFormat, to_file: bool
) -> TableLayout:
    """Return the names and types of the input columns that are copied to the output."""
    copies_lines = any(item.request.lines for item in inputs)
    if copies_lines or not any(item.request.whole for item in inputs):
        names = [LINES] if copies_lines else ids
        return TableLayout.of([TablePart(names, [[""]] * len(names))], column_types(format))
    # The whole input is read an extra time, because a late row or file may add a column or a type.
    with collecting_warnings(shown=False):
        parts: Iterator[TablePart] = chain.from_iterable(
            iter_parts(item.file, item.options, item.request) for item in inputs
        )
        # A single Parquet or Arrow file has a schema, so its first row is enough. But a workbook
        # needs the number of rows, and standard output cannot take back rows after a late error.
        schema_is_enough = len(inputs) == 1 and to_file and format.name != "xlsx"
        if schema_is_enough and inputs[0].reader in (read_parquet, read_arrow):
            file, options, request = inputs[0]
            parts = islice(iter_parts(file, options, replace(request, chunk_rows=1)), 1)
        return TableLayout.of(parts, column_types(format))


def _header(layout: TableLayout, added: dict[str, Any], format: TableFormat) -> Header:
    """Return the output's header: the columns copied from the input, and then the `added` ones.

    An input column that has the name of an added one, such as "confidence", gets the prefix input_.
    """
    names = without_clashes(layout.names, list(added))
    for old, new in zip(layout.names, names, strict=True):
        if old != new:
            warn(
                f'The input\'s column "{shorten(old)}" is written as "{shorten(new)}", because a '
                "column of predictions has the same name."
            )
    examples = TablePart(list(added), [[cell] for cell in added.values()])
    added_layout = TableLayout.of([examples], column_types(format))
    return Header(
        names=[*names, *added],
        types=[*layout.types.values(), *added_layout.types.values()],
        n_rows=layout.n_rows,
        metadata=layout.metadata if names == layout.names else None,
        starts_with_json=layout.names[:1] == [LINES],
    )


def _batches(item: _InputFile, ids: list[str]) -> Iterator[InputBatch]:
    """Yield a file's rows in batches.

    From standard input, a batch also ends whenever no further line is waiting. So someone who types
    a line gets its label at once.
    """
    file, options, request = item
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
    """Join batches of one row each into a single batch."""
    columns = {name: [row.columns[name][0] for row in rows] for name in rows[0].columns}
    texts = [text for row in rows for text in row.texts]
    return InputBatch(texts, columns, TablePart(ids, [columns[name] for name in ids]))
