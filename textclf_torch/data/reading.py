"""Read a source's rows in the form that a command needs.

Training and evaluation get a labelled `Corpus`, whole or in batches. Prediction gets batches of
texts, with any of the input's columns that are to be copied to the output.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from textclf_torch._kernels.packed_texts import Texts
from textclf_torch.data import cells, label_forms
from textclf_torch.data.corpus import Corpus, LabelForm, TextBatch, concatenate
from textclf_torch.data.label_names import LabelSpellings
from textclf_torch.data.open_files import STDIN
from textclf_torch.data.readers.request import (
    CHUNK_ROWS,
    FILE,
    LINE,
    ROW,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    normalize_name,
    require_shared_columns,
)
from textclf_torch.data.row_filter import RowFilter, hard_rows, marker_columns, select_rows
from textclf_torch.data.sources import Paths
from textclf_torch.data.table import Table, TableFile, naming_file
from textclf_torch.data.vote_counts import SHARE_OF, majority, shares_of_votes
from textclf_torch.data.weak_labels import PLACEHOLDER, vote_of
from textclf_torch.data.writers.values import json_values, unique_names
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.settings.data import ReadOptions


def read_corpus(
    path: Paths | Table,
    options: ReadOptions,
    *,
    training: bool,
    labels: Paths | None = None,
    like: LabelForm | None = None,
    other: Mapping[str, str] | None = None,
    id_column: str | None = None,
) -> Corpus:
    """Read labelled texts into memory. Rows that are skipped are counted in a warning.

    Parameters
    ----------
    path
        A file, a folder of classes, a glob of shards, or a list of these.
    options
        The names of the text and label columns, the encoding, and other details of the format.
    training
        Whether these are training rows. If so, rows with no text are skipped, and a warning names
        any label that cannot be learnt. Pass False for validation and test rows.
    labels
        If `path` holds only texts, the files of labels: one for each file of texts, with a label on
        each line.
    like
        The training corpus's `form`, so that a test file's labels are read in the same way.
    other
        More columns to keep in the corpus's `columns`. Each maps to the setting that named it, as
        in `{"price": "numeric", "author": "group"}`.
    id_column
        A column to keep as the corpus's `ids`, if the file has it.

    Examples
    --------
    >>> from textclf_torch.data import SAMPLE_PATH
    >>> len(read_corpus(SAMPLE_PATH, ReadOptions(), training=True))
    1100
    """
    table = Table.of(path, options)
    try:
        return concatenate(_usable_rows(table, training, labels, like, other or {}, id_column))
    except label_forms.SeveralLabelsError:
        if like is not None or options.multilabel is not None:
            raise
        # The first rows had one label each, but a later row has several. So start again.
        options = replace(options, multilabel=True)
        return read_corpus(
            table, options, training=training, labels=labels, other=other, id_column=id_column
        )


def iter_corpus(
    path: Paths | Table,
    options: ReadOptions,
    *,
    training: bool,
    batch_size: int,
    labels: Paths | None = None,
    like: LabelForm | None = None,
    other: Mapping[str, str] | None = None,
) -> Iterator[Corpus]:
    """Yield the rows of `read_corpus` in batches, without holding the whole file.

    Parameters
    ----------
    path, options, training, labels, like, other
        As for `read_corpus`.
    batch_size
        The number of rows in each batch. The last may have fewer.

    Examples
    --------
    >>> from textclf_torch.data import SAMPLE_PATH
    >>> list(map(len, iter_corpus(SAMPLE_PATH, ReadOptions(), training=True, batch_size=1000)))
    [1000, 100]
    """
    table = Table.of(path, options)
    yield from _rebatch(_usable_rows(table, training, labels, like, other or {}), batch_size)


def iter_texts(
    path: Paths, options: ReadOptions, *, id_column: str | None = None, batch_size: int
) -> Iterator[TextBatch]:
    """Yield batches of texts to classify: one text for each input row, even an empty one.

    Parameters
    ----------
    path
        A file, a folder, a glob, a list of these, or "-" for lines of standard input.
    options
        The name of the text column, the encoding, and other details of the format.
    id_column
        A column to return beside the texts, as `ids`.
    batch_size
        The number of rows in each batch. The last may have fewer.

    Examples
    --------
    >>> from textclf_torch.data import SAMPLE_PATH
    >>> [len(batch.texts) for batch in iter_texts(SAMPLE_PATH, ReadOptions(), batch_size=1000)]
    [1000, 100]
    """
    other = {} if id_column is None else {str(id_column): "id_column"}
    for rows in iter_unlabelled(path, options, other, batch_size):
        yield TextBatch(rows.texts, rows.columns.get(str(id_column)))


def iter_unlabelled(
    path: Paths | Table, options: ReadOptions, other: Mapping[str, str], batch_size: int
) -> Iterator[Corpus]:
    """Yield every row of an input in batches, with "" for each label.

    `other` maps further columns to read to the settings that named them.
    """
    table = Table.of(path, options)
    # From standard input, do not wait for more lines than one batch needs.
    size = max(batch_size, 1) if STDIN in table.paths else CHUNK_ROWS
    request = ColumnRequest(
        options.text_columns, other=dict(other), keep_blank=True, chunk_rows=size
    )

    def parts() -> Iterator[Corpus]:
        for file, chunk in _chunks_with_origins(table, request):
            with naming_file(file):
                rows = _unlabelled_corpus(chunk, request.text, other)
            yield rows

    return _rebatch(parts(), batch_size)


def _usable_rows(
    table: Table,
    training: bool,
    labels: Paths | None,
    like: LabelForm | None,
    other: Mapping[str, str],
    id_column: str | None = None,
) -> Iterator[Corpus]:
    """Yield the table's labelled rows that can be used, or raise InputError if there are none.

    The first chunk decides the `LabelForm` in which all the labels are read.
    """
    options = table.options
    request = ColumnRequest(
        options.text_columns,
        options.label_columns,
        other={**dict.fromkeys(options.conditions, "where"), **other},
        optional=(*marker_columns(options), *filter(None, [id_column])),
        classes=like.classes if like else (),
    )
    label = options.label_columns[0]
    has_weak_labels = "weak_labels" in other.values()
    if has_weak_labels and options.label == ReadOptions.label:
        # A file with no trusted rows needs no column of labels.
        request = replace(request, labels=(), optional=(label, *request.optional))
    if shared := set(map(normalize_name, request.text)) & set(map(normalize_name, request.labels)):
        raise InputError(f'`text` and `label` both name the column "{shared.pop()}". Change one.')
    row_filter = RowFilter(options, training, other)
    form = None
    for file, chunk in _chunks_with_origins(table, request, labels):
        with naming_file(file):
            if has_weak_labels:
                trusted = map(vote_of, chunk.get(label, [""] * len(chunk[ROW])))
                chunk[label] = [cell or PLACEHOLDER for cell in trusted]
            chunk = select_rows(chunk, options, row_filter.skipped)
            if not chunk[ROW]:
                continue
            # A column of whole numbers that has gaps is often saved with 12.0 for 12.
            written = cells.as_strings(chunk.get(id_column or "", []))
            ids = [cell.strip().removesuffix(".0") for cell in written]
            if options.votes:
                yield row_filter.keep(replace(_voted_rows(chunk, options, like, other), ids=ids))
                continue
            if form is None and len(request.labels) > 1:
                form = label_forms.form_of_columns(chunk, options, like)
            elif form is None and (
                separator := options.level_separator or (like and like.level_separator)
            ):
                form = LabelForm(False, 0, request.classes, level_separator=separator)
            elif form is None:
                form = label_forms.find_form(file, chunk[label], options, like)
                if not (form.multilabel or like or labels) and options.multilabel is None:
                    form = form._replace(multilabel=table.has_multilabel_fasttext(request))
            rows = _unlabelled_corpus(chunk, request.text, other)
            row_labels = label_forms.labels_of(chunk, options, form)
            rows = replace(rows, labels=row_labels, form=form, hard=hard_rows(chunk), ids=ids)
        yield row_filter.keep(rows)
    row_filter.report(table.name)


def _voted_rows(
    chunk: Chunk, options: ReadOptions, like: LabelForm | None, other: Iterable[str]
) -> Corpus:
    """Label each row with the class that has the most votes, and keep every class's share."""
    shares = shares_of_votes({name: chunk[name] for name in options.label_columns}, options.decimal)
    spellings = LabelSpellings(like.classes if like else (), options.merge_labels)
    spellings.learn(names := list(map(cells.as_label, options.label_columns)))
    names = [spellings.chosen[name] for name in names]
    rows = _unlabelled_corpus(chunk, options.text_columns, other)
    for name, column in zip(names, shares.T.tolist(), strict=True):
        rows.columns[SHARE_OF + name] = list(map(repr, column))
    labels = [names[index] if index >= 0 else "" for index in majority(shares).tolist()]
    form = LabelForm(False, 0, spellings.classes)
    return replace(rows, labels=labels, form=form, hard=hard_rows(chunk))


def all_cells(table: Table, places: Sequence[tuple[str, int]]) -> dict[str, list[Any]]:
    """Return every column's cells in a few rows, which are given as (file, position) pairs.

    The result is {} for a pipe, which cannot be read twice, and for a folder of texts.
    """
    if not places or not all(file.is_regular for file in table.files):
        return {}
    wanted = {place: number for number, place in enumerate(places)}
    columns: dict[str, list[Any]] = {}
    request = ColumnRequest(table.options.text_columns, keep_blank=True, whole=True)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        for _, chunk in _chunks_with_origins(table, request):
            origins = enumerate(zip(chunk[FILE], chunk[ROW], strict=True))
            rows = [(row, wanted[place]) for row, place in origins if place in wanted]
            part = chunk[WHOLE][0] if WHOLE in chunk and rows else TablePart([], [])
            for name, column in zip(unique_names(part.names), part.columns, strict=True):
                filled = columns.setdefault(name, [None] * len(places))
                for row, number in rows:
                    filled[number] = json_values(column[row : row + 1])[0]
    return columns


def _chunks_with_origins(
    table: Table, request: ColumnRequest, labels: Paths | None = None
) -> Iterator[tuple[Path, Chunk]]:
    """Yield `table.chunks`, and fill in each row's file, index and line if the reader did not."""
    start, previous_file = 0, None
    for file, chunk in table.chunks(replace(request, origins=True), labels):
        if file is not previous_file:
            start, previous_file = 0, file
        size = max(len(column) for name, column in chunk.items() if name != WHOLE)
        defaults: Chunk = {ROW: list(range(start, start + size)), FILE: [str(file)] * size}
        chunk = defaults | chunk
        if LINE not in chunk:
            chunk[LINE] = [row + 1 for row in chunk[ROW]]
        yield file, chunk
        start += size


def _unlabelled_corpus(chunk: Chunk, text_columns: Sequence[str], other: Iterable[str]) -> Corpus:
    texts = cells.texts_of(chunk, text_columns)
    return Corpus(
        texts,
        [""] * len(texts),
        columns={name: cells.as_strings(chunk[name]) for name in other},
        positions=chunk[ROW],
        files=chunk[FILE],
        lines=chunk[LINE],
    )


def _rebatch(parts: Iterator[Corpus], size: int) -> Iterator[Corpus]:
    """Regroup corpora of any sizes into batches of exactly `size` rows, and a shorter last one."""
    if size < 1:
        raise InputError(f"The batch size must be at least 1, not {size}.")
    pending: list[Corpus] = []
    for part in parts:
        pending.append(part)
        if (n_rows := sum(map(len, pending))) >= size:
            rows = concatenate(pending)
            full = n_rows - n_rows % size
            for start in range(0, full, size):
                yield rows.take(range(start, start + size))
            pending = [rows.take(range(full, n_rows))]
    if rest := concatenate(pending):
        yield rest


class InputBatch(NamedTuple):
    """A batch of input rows for prediction.

    `columns` holds the requested columns other than the text, such as numeric features, as strings.
    `part` holds the cells to copy to the output. That is every column, with its original type, if
    the request was for whole rows, and otherwise just the id column.
    """

    texts: Texts
    columns: dict[str, list[str]]
    part: TablePart

    @classmethod
    def of(cls, chunk: Chunk, request: ColumnRequest, ids: list[str]) -> "InputBatch":
        columns = {name: cells.as_strings(chunk[name]) for name in request.other}
        if not request.whole:
            part = TablePart(ids, [columns[name] for name in ids])
        elif WHOLE in chunk:
            part = chunk[WHOLE][0]
        else:  # A reader that ignores `request.whole` returns only the requested columns.
            part = TablePart(list(chunk), list(chunk.values()))
        return cls(cells.packed_texts_of(chunk, request.text), columns, part)


def iter_batches(
    file: Path, options: ReadOptions, request: ColumnRequest, ids: Iterable[str] = ()
) -> Iterator[InputBatch]:
    """Yield one file's rows for prediction.

    `ids` names the columns to copy to the output if the request is not for whole rows. They must be
    among the request's `other` columns.
    """
    for chunk in TableFile(file, options).chunks(request):
        with naming_file(file):
            batch = InputBatch.of(chunk, request, list(ids))
        yield batch


def iter_parts(file: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[TablePart]:
    """Yield all the columns of a file in batches of rows, with the cells' original types."""
    request = replace(request, whole=True, lines=False)
    return (batch.part for batch in iter_batches(file, options, request))


@dataclass
class TableLayout:
    """All the columns that occur in a prediction's input, in order, to be copied to its output.

    Different files, and different rows of a JSON file, may have different columns. `types` maps
    each column to its `ColumnType`, or to None if the output format has no schema. Its keys are
    (name, occurrence), since names may repeat: ("note", 1), ("note", 2). `metadata` is the Arrow
    schema's metadata, or None if that differs between batches.
    """

    types: dict[tuple[str, int], Any] = field(default_factory=dict)
    n_rows: int = 0
    metadata: Any = None

    @classmethod
    def of(cls, parts: Iterable[TablePart], new_type: Callable[[], Any] | None) -> "TableLayout":
        """Scan an input's batches for their columns.

        `new_type` is the class `ColumnType`, which infers a column's Arrow type, or None if the
        output format has no schema.
        """
        layout = cls()
        widest = 0
        for number, part in enumerate(parts):
            for key, column in _by_key(part).items():
                if key not in layout.types:
                    layout.types[key] = new_type() if new_type else None
                if new_type:
                    layout.types[key].add(column)
            widest = max(widest, len(part.names))
            require_shared_columns("The input", len(layout.types), widest)
            layout.n_rows += len(part.columns[0]) if part.columns else 0
            same = number == 0 or layout.metadata == part.metadata
            layout.metadata = part.metadata if same else None
        return layout

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.types]

    def columns(self, part: TablePart, n_rows: int) -> list[Any]:
        """Return a batch's columns in this layout's order, and fill any missing one with None."""
        by_key = _by_key(part)
        return [by_key[key] if key in by_key else [None] * n_rows for key in self.types]


def _by_key(part: TablePart) -> dict[tuple[str, int], Any]:
    seen: Counter[str] = Counter()
    by_key = {}
    for name, column in zip(part.names, part.columns, strict=True):
        seen[name] += 1
        by_key[name, seen[name]] = column
    return by_key
