"""Read files into corpora, or into batches of texts, with each format's streaming reader."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path

from textclf_torch._core.label_cells import CellError
from textclf_torch.data import cells, label_forms, numbers
from textclf_torch.data.annotations import hard_rows, marker_columns, select_rows
from textclf_torch.data.corpus import Corpus, LabelForm, TextBatch, concatenate
from textclf_torch.data.readers.delimited import choose_dialect, read_delimited
from textclf_torch.data.readers.formats import choose_reader
from textclf_torch.data.readers.lines import has_several_labels, read_fasttext, read_lines
from textclf_torch.data.readers.parallel_files import find_label_files, read_parallel
from textclf_torch.data.readers.request import (
    CHUNK_ROWS,
    FILE,
    LINE,
    REPEAT,
    ROW,
    WHOLE,
    Chunk,
    ColumnRequest,
    normalize_name,
)
from textclf_torch.data.row_filter import RowFilter
from textclf_torch.data.shard_folders import partition_values
from textclf_torch.data.sources import STDIN, Paths, find_files, name_of
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.settings.reading import ReadOptions


def read_corpus(
    path: Paths,
    options: ReadOptions,
    *,
    training: bool,
    labels: Paths | None = None,
    like: LabelForm | None = None,
    other: Mapping[str, str] | None = None,
) -> Corpus:
    """Read labelled texts into memory. Rows that are skipped are counted in a warning.

    Parameters
    ----------
    path
        A file, a folder of classes, a glob of shards, or a list of these.
    options
        How to read it.
    training
        Skip rows with no text, and warn of labels that cannot be learnt.
    labels
        A file with a label on each line, for each file of texts in `path`.
    like
        The training corpus's `form`, so that a test file's labels are read in the same way.
    other
        More columns to keep in the corpus's `columns`, each mapped to the setting that named it.

    Examples
    --------
    >>> from textclf_torch.data import SAMPLE_PATH
    >>> len(read_corpus(SAMPLE_PATH, ReadOptions(), training=True))
    300
    """
    try:
        return concatenate(_usable_rows(path, options, training, labels, like, other))
    except label_forms.SeveralLabelsError:
        if like is not None or options.multilabel is not None:
            raise
        # A late row has several labels. Unlike a stream, this function can read the file again.
        options = replace(options, multilabel=True)
        return read_corpus(path, options, training=training, labels=labels, other=other)


def iter_corpus(
    path: Paths,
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
    >>> list(map(len, iter_corpus(SAMPLE_PATH, ReadOptions(), training=True, batch_size=200)))
    [200, 100]
    """
    yield from _rebatch(_usable_rows(path, options, training, labels, like, other), batch_size)


def iter_texts(
    path: Paths, options: ReadOptions, *, id_column: str | None = None, batch_size: int
) -> Iterator[TextBatch]:
    """Yield batches of texts to classify: one text for each input row, even an empty one.

    Parameters
    ----------
    path
        A file, a folder, a glob, a list of these, or "-" for lines of standard input.
    options
        How to read it.
    id_column
        A column to return beside the texts, as `ids`.
    batch_size
        The number of rows in each batch. The last may have fewer.

    Examples
    --------
    >>> from textclf_torch.data import SAMPLE_PATH
    >>> [len(batch.texts) for batch in iter_texts(SAMPLE_PATH, ReadOptions(), batch_size=200)]
    [200, 100]
    """
    other = {} if id_column is None else {str(id_column): "id_column"}
    for rows in iter_unlabelled(path, options, other, batch_size):
        yield TextBatch(rows.texts, rows.columns.get(str(id_column)))


def iter_unlabelled(
    path: Paths, options: ReadOptions, other: Mapping[str, str], batch_size: int
) -> Iterator[Corpus]:
    """Yield every input row with its `other` columns, in batches whose labels are all empty."""
    files = find_files(path)
    # A pipe must not wait for more lines than a batch needs.
    size = max(batch_size, 1) if STDIN in files else CHUNK_ROWS
    request = ColumnRequest(
        options.text_columns, other=dict(other), keep_blank=True, chunk_rows=size
    )

    def parts() -> Iterator[Corpus]:
        for file, chunk in _chunks_with_origins(files, options, request):
            with naming_file(file):
                rows = corpus_of(chunk, request)
            yield rows

    return _rebatch(parts(), batch_size)


def has_columns(file: Path, options: ReadOptions, names: list[str]) -> bool:
    """Tell whether a file can be read, and has all these columns by name."""
    in_path = set(map(normalize_name, partition_values(file)))
    others = [name for name in names if normalize_name(name) not in in_path]
    return not others or _stores_columns(file, options, others)


def _stores_columns(file: Path, options: ReadOptions, names: list[str]) -> bool:
    request = ColumnRequest(other=dict.fromkeys(names), keep_blank=True)
    try:
        reader = choose_reader(file, options, request)
        if file.is_dir() or reader in (read_lines, read_fasttext):
            return False
        return any(any(chunk.values()) for chunk in reader(file, options, request))
    except InputError:
        return False


def _read_file(file: Path, options: ReadOptions, request: ColumnRequest) -> Iterator[Chunk]:
    """Yield a file's chunks. A column that it lacks may come from a folder such as label=spam/."""
    partitions = partition_values(file)
    if partitions and (file.is_dir() or choose_reader(file, options, request) is read_fasttext):
        partitions = {}  # These have labels of their own, though not in named columns.
    in_path = {normalize_name(name): value for name, value in partitions.items()}
    constants = {
        name: in_path[normalize_name(name)]
        for name in (*request.labels, *request.other)
        if normalize_name(name) in in_path and not _stores_columns(file, options, [name])
    }
    stored = replace(
        request,
        labels=tuple(name for name in request.labels if name not in constants),
        other={name: key for name, key in request.other.items() if name not in constants},
    )
    for chunk in choose_reader(file, options, stored)(file, options, stored):
        if partitions:
            n_rows = max((len(chunk[name]) for name in stored.required), default=0)
            chunk |= {name: [value] * n_rows for name, value in constants.items()}
            if WHOLE in chunk and request.with_partitions:
                part = chunk[WHOLE][0]
                taken = set(map(normalize_name, part.names))
                names = [name for name in partitions if normalize_name(name) not in taken]
                columns = [[partitions[name]] * n_rows for name in names]
                chunk[WHOLE] = [
                    part._replace(names=part.names + names, columns=part.columns + columns)
                ]
        yield chunk


def read_chunks(
    files: list[Path], options: ReadOptions, request: ColumnRequest, labels: Paths | None = None
) -> Iterator[tuple[Path, Chunk]]:
    """Yield (file, chunk) for each chunk with rows. `file` is the one to name in an error."""
    label_files = files if labels is None else find_label_files(labels, files)
    for file, label_file in zip(files, label_files, strict=True):
        if labels is None:
            chunks = _read_file(file, options, request)
        else:
            chunks = read_parallel(file, label_file, options, request)
        start, decimal_of_column = 0, cache(partial(_decimal_in, file, options, request))
        for chunk in filter(lambda chunk: any(chunk.values()), chunks):
            if repeats := [chunk.pop(name) for name in list(chunk) if name.startswith(REPEAT)]:
                rows = zip(chunk[request.labels[0]], *repeats, strict=True)
                chunk[request.labels[0]] = [list(filter(str.strip, row)) for row in rows]
            for name in request.number_columns:
                with naming_file(file):
                    marked = any(map(numbers.has_point_or_comma, chunk[name]))
                    decimal = options.decimal or (decimal_of_column(name) if marked else ".")
                    # Rows that `where` drops may hold anything, so the model checks the rest later.
                    if request.other[name] == "numeric" and "where" not in request.other.values():
                        numbers.as_numbers(chunk[name], name, start, decimal)
                chunk[name] = [numbers.normalize_number(cell, decimal) for cell in chunk[name]]
            start += max(map(len, chunk.values()))
            yield label_file, chunk


def _decimal_in(file: Path, options: ReadOptions, request: ColumnRequest, column: str) -> str:
    """Infer a column's decimal mark. The whole file is read, since any cell may decide it."""
    request = replace(request, labels=(), optional=(), whole=False)
    reader, delimiter = choose_reader(file, options, request), None
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        if reader is read_delimited:
            delimiter = choose_dialect(file, options, request).delimiter
        chunks = _read_file(file, options, request)
        column_cells = chain.from_iterable(chunk[column] for chunk in chunks)
        trained = (options.trained_decimals or {}).get(column)
        return numbers.infer_decimal(column_cells, column, delimiter, trained)


@contextmanager
def naming_file(file: Path) -> Iterator[None]:
    """Add the file's name to the message of any CellError."""
    try:
        yield
    except CellError as error:
        raise type(error)(f"{file}: {error}") from None


def _chunks_with_origins(
    files: list[Path], options: ReadOptions, request: ColumnRequest, labels: Paths | None = None
) -> Iterator[tuple[Path, Chunk]]:
    """Like `read_chunks`, but add each row's file, index and line where the reader did not."""
    start, last = 0, None
    for file, chunk in read_chunks(files, options, replace(request, origins=True), labels):
        size, start = max(map(len, chunk.values())), start if file is last else 0
        origins: Chunk = {ROW: list(range(start, start + size)), FILE: [str(file)] * size}
        chunk = origins | chunk
        yield file, chunk if LINE in chunk else chunk | {LINE: [row + 1 for row in chunk[ROW]]}
        start, last = start + size, file


def corpus_of(chunk: Chunk, request: ColumnRequest) -> Corpus:
    texts = cells.texts_of(chunk, request.text)
    columns = {name: cells.as_strings(chunk[name]) for name in request.other}
    rows, files, lines = (chunk.get(key, []) for key in (ROW, FILE, LINE))
    labels = [""] * len(texts)
    return Corpus(texts, labels, columns=columns, positions=rows, files=files, lines=lines)


def _rebatch(parts: Iterator[Corpus], size: int) -> Iterator[Corpus]:
    if size < 1:
        raise InputError(f"The batch size must be at least 1, not {size}.")
    pending: list[Corpus] = []
    for part in parts:
        pending.append(part)
        if (n_rows := sum(map(len, pending))) >= size:
            rows, full = concatenate(pending), n_rows - n_rows % size
            for start in range(0, full, size):
                yield rows.take(range(start, start + size))
            pending = [rows.take(range(full, n_rows))]
    if rest := concatenate(pending):
        yield rest


def _usable_rows(
    path: Paths,
    options: ReadOptions,
    training: bool,
    labels: Paths | None,
    like: LabelForm | None,
    other: Mapping[str, str] | None,
) -> Iterator[Corpus]:
    """Yield at least one batch, or raise. The first batch decides the form of all the labels."""
    classes = like.classes if like else ()
    wanted: dict[str, str | None] = {**dict.fromkeys(options.conditions, "where"), **(other or {})}
    request = ColumnRequest(
        options.text_columns, options.label_columns, wanted, marker_columns(options), classes
    )
    if shared := set(map(normalize_name, request.text)) & set(map(normalize_name, request.labels)):
        raise InputError(f'`text` and `label` both name "{shared.pop()}". Change one.')
    row_filter = RowFilter(options, training, other or {})
    files, form = find_files(path), None
    for file, chunk in _chunks_with_origins(files, options, request, labels):
        with naming_file(file):
            chunk = select_rows(chunk, options, row_filter.skipped)
            if not chunk[ROW]:
                continue
            if form is None and len(request.labels) > 1:
                form = label_forms.form_of_columns(chunk, options, like)
            elif form is None:
                form = label_forms.find_form(file, chunk[request.labels[0]], options, like)
                if not (form.multilabel or like or labels) and options.multilabel is None:
                    form = form._replace(multilabel=_fasttext_has_lists(files, options, request))
            rows = corpus_of(chunk, replace(request, other={**(other or {})}))
            row_labels = label_forms.labels_of(chunk, options, form)
            rows = replace(rows, labels=row_labels, form=form, hard=hard_rows(chunk))
        yield row_filter.keep(rows)
    row_filter.report(name_of(path))


def _fasttext_has_lists(files: list[Path], options: ReadOptions, request: ColumnRequest) -> bool:
    fasttext = (file for file in files if choose_reader(file, options, request) is read_fasttext)
    return any(has_several_labels(file, options) for file in fasttext)
