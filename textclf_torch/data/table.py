"""`Table`: a source of rows, with what has been found out about how to read it.

A source is a path, a glob pattern, a URL, a list of these, or a table in memory. To read it, we
must find its files, and then infer each file's reader, CSV dialect, columns and decimal marks. Some
of that needs a pass over the whole file, so a `Table` remembers each answer. Make one for each
source, and pass it to whatever asks about that source or reads it.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Self

from textclf_torch._core.formatting import count_of
from textclf_torch._core.label_cells import CellError
from textclf_torch.data import cells
from textclf_torch.data.open_files import STDIN
from textclf_torch.data.readers.arrow import TableInMemory, read_arrow, read_saved_dataset
from textclf_torch.data.readers.delimited import (
    Dialect,
    choose_dialect,
    read_delimited,
    with_checked_quotes,
)
from textclf_torch.data.readers.folders import read_folder
from textclf_torch.data.readers.formats import READERS, Reader, reader_for_file, reader_for_labels
from textclf_torch.data.readers.plain_text import has_several_labels, read_fasttext, read_lines
from textclf_torch.data.readers.request import (
    LINE,
    ORIGINS,
    REPEAT,
    ROW,
    WHOLE,
    Chunk,
    ColumnRequest,
    TablePart,
    batched,
    normalize_name,
)
from textclf_torch.data.remote import RemotePath
from textclf_torch.data.sources import (
    Paths,
    find_files,
    is_saved_dataset,
    name_of,
    partition_values,
)
from textclf_torch.errors import DataWarning, InputError
from textclf_torch.settings.data import ReadOptions

_Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """The files of one source of rows, with the options to read them. `name` is for messages."""

    name: str
    options: ReadOptions
    files: list["TableFile"]

    @classmethod
    def of(cls, source: "Paths | Table", options: ReadOptions) -> Self:
        """Find a source's files, or raise InputError if there are none.

        If the source is already a `Table`, its files are not searched for again. Their inferred
        readers, dialects and decimal marks are kept too, if `options` differs from the table's
        options only in `text`, `label` or `trained_decimals`.
        """
        if not isinstance(source, Table):
            files = [TableFile(path, options) for path in find_files(source)]
            return cls(name_of(source), options, files)
        with_new_columns = replace(
            source.options,
            text=options.text,
            label=options.label,
            trained_decimals=options.trained_decimals,
        )
        if with_new_columns == options:
            files = [replace(file, options=options) for file in source.files]
        else:
            files = [TableFile(file.path, options) for file in source.files]
        return cls(source.name, options, files)

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    def columns_present(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """Return the entries of `wanted` whose keys are columns of the first file.

        The result is {} for a folder, and for a pipe, since looking into a pipe would consume rows.
        """
        first = self.files[0]
        if not wanted or not first.is_regular:
            return {}
        return {name: setting for name, setting in wanted.items() if first.has_columns([name])}

    def has_multilabel_fasttext(self, request: ColumnRequest) -> bool:
        """Tell whether any file is in fastText's format and has a line with several labels."""
        return any(
            file.reader(request) is read_fasttext and has_several_labels(file.path, self.options)
            for file in self.files
        )

    def chunks(
        self, request: ColumnRequest, labels: Paths | None = None
    ) -> Iterator[tuple[Path, Chunk]]:
        """Yield (file, chunk) for each chunk of rows. The file is the one to name in messages.

        If the table's files hold only texts, `labels` names a file of labels for each of them. The
        label file is then the one that is yielded.
        """
        if labels is None:
            for file in self.files:
                yield from ((file.path, chunk) for chunk in file.chunks(request))
            return
        for file, label_file in zip(self.files, find_label_files(labels, self.paths), strict=True):
            yield from ((label_file, chunk) for chunk in file.chunks(request, label_file))


@dataclass
class _Probes:
    """A cache of what has been inferred about one file.

    `readers` and `dialects` are keyed by the required columns' names, because both are inferred by
    searching the file for a header with those names.
    """

    readers: dict[tuple[tuple[str, ...], bool], Reader] = field(default_factory=dict)
    dialects: dict[tuple[str, ...], Dialect] = field(default_factory=dict)
    # Each dialect that the first lines suggested, mapped to the result of checking all the quotes.
    checked_dialects: dict[Dialect, Dialect] = field(default_factory=dict)
    has_columns: dict[tuple[str, ...], bool] = field(default_factory=dict)
    # The keys are a column's name and the decimal mark that it had in the training file.
    decimal_marks: dict[tuple[str, str | None], str] = field(default_factory=dict)


@dataclass(frozen=True)
class TableFile:
    """One file of a `Table`. It may also be a folder of classes, a pipe or a table in memory."""

    path: Path
    options: ReadOptions
    _probes: _Probes = field(default_factory=_Probes, repr=False, compare=False)

    @property
    def is_regular(self) -> bool:
        """Whether this is neither a folder nor a pipe, so that it can be opened more than once."""
        return self.path != STDIN and self.path.is_file()

    def reader(self, request: ColumnRequest) -> Reader:
        key = tuple(request.required), bool(request.labels)
        if key not in self._probes.readers:
            self._probes.readers[key] = choose_reader(self.path, self.options, request)
        return self._probes.readers[key]

    def has_columns(self, names: Iterable[str]) -> bool:
        """Tell whether the file can be read and has all these columns. This never warns or raises.

        Partition columns in the file's path, such as year=2024/, count too.
        """
        partitions = set(map(normalize_name, partition_values(self.path)))
        others = tuple(name for name in names if normalize_name(name) not in partitions)
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return not others or self._stores_columns(others)

    def chunks(self, request: ColumnRequest, label_file: Path | None = None) -> Iterator[Chunk]:
        """Yield the requested columns in chunks of rows, with labels from `label_file` if given.

        Columns of numbers are rewritten in plain digits with a decimal point. Several columns that
        have the label column's name become one column of lists.
        """
        if label_file is None:
            chunks = self._chunks_with_partitions(request)
        else:
            chunks = self._chunks_with_labels(label_file, request)
        n_rows = 0
        for chunk in chunks:
            if not any(chunk.values()):
                continue
            if repeats := [chunk.pop(name) for name in list(chunk) if name.startswith(REPEAT)]:
                rows = zip(chunk[request.labels[0]], *repeats, strict=True)
                chunk[request.labels[0]] = [list(filter(str.strip, row)) for row in rows]
            for name in request.number_columns:
                chunk[name] = self._plain_numbers(chunk[name], name, request, n_rows)
            n_rows += max(map(len, chunk.values()))
            yield chunk

    def _dialect(self, request: ColumnRequest) -> Dialect:
        probes = self._probes
        key = tuple(request.required)
        if key not in probes.dialects:
            guess = choose_dialect(self.path, self.options, request)
            if guess not in probes.checked_dialects:
                probes.checked_dialects[guess] = with_checked_quotes(self.path, self.options, guess)
            probes.dialects[key] = probes.checked_dialects[guess]
        return probes.dialects[key]

    def _read(self, request: ColumnRequest) -> Iterator[Chunk]:
        """Yield chunks just as the file's reader gives them."""
        reader = self.reader(request)
        if reader is read_delimited:
            return read_delimited(self.path, self.options, request, self._dialect(request))
        return reader(self.path, self.options, request)

    def _stores_columns(self, names: tuple[str, ...]) -> bool:
        """Tell whether the file has a row and these columns, ignoring partitions in its path."""
        if names not in self._probes.has_columns:
            request = ColumnRequest(other=dict.fromkeys(names), keep_blank=True)
            try:
                if self.reader(request) in (read_lines, read_fasttext) or self.path.is_dir():
                    is_stored = False
                else:
                    is_stored = any(any(chunk.values()) for chunk in self._read(request))
            except InputError:
                is_stored = False
            self._probes.has_columns[names] = is_stored
        return self._probes.has_columns[names]

    def _chunks_with_partitions(self, request: ColumnRequest) -> Iterator[Chunk]:
        """Yield chunks, taking any column that the file lacks from a folder such as label=spam/."""
        partitions = partition_values(self.path)
        # Class folders and fastText files have labels of their own, though not in named columns.
        if not partitions or self.path.is_dir() or self.reader(request) is read_fasttext:
            yield from self._read(request)
            return
        by_name = {normalize_name(name): value for name, value in partitions.items()}
        constants = {
            name: by_name[normalize_name(name)]
            for name in (*request.labels, *request.other)
            if normalize_name(name) in by_name and not self._stores_columns((name,))
        }
        stored = replace(
            request,
            labels=tuple(name for name in request.labels if name not in constants),
            other={name: key for name, key in request.other.items() if name not in constants},
        )
        for chunk in self._read(stored):
            n_rows = max((len(chunk[name]) for name in stored.required), default=0)
            chunk |= {name: [value] * n_rows for name, value in constants.items()}
            if WHOLE in chunk and request.with_partitions:
                chunk[WHOLE] = [_with_partition_columns(chunk[WHOLE][0], partitions, n_rows)]
            yield chunk

    def _chunks_with_labels(self, label_file: Path, request: ColumnRequest) -> Iterator[Chunk]:
        """Yield chunks that pair this file's texts with the labels of another, row for row."""
        texts = self._read(replace(request, labels=(), keep_blank=True))
        label_request = ColumnRequest(
            labels=request.labels, classes=request.classes, keep_blank=True, origins=request.origins
        )
        # These three options describe the file of texts, and need not fit the file of labels.
        options = replace(self.options, columns=None, delimiter=None, format="auto")
        reader = reader_for_labels(label_file, options, label_request)
        labels = reader(label_file, options, label_request)
        pairs = _pair_rows(self.path, label_file, _rows_of(texts), _rows_of(labels))
        for rows in batched(pairs, request.chunk_rows):
            yield {name: [row[name] for row in rows] for name in rows[0]}

    def _plain_numbers(
        self, column: list[Any], name: str, request: ColumnRequest, first_row: int
    ) -> list[Any]:
        """Check one chunk's cells in a column of numbers, and rewrite them as plain digits."""
        with naming_file(self.path):
            decimal: str | None = self.options.decimal
            if decimal is None:
                has_marks = any(map(cells.has_point_or_comma, column))
                decimal = self._decimal_mark(name, request) if has_marks else "."
            # Rows that `where` will drop may hold anything. With it, the model checks cells later.
            if request.other[name] == "numeric" and "where" not in request.other.values():
                cells.as_numbers(column, name, first_row, decimal)
        return [cells.normalize_number(cell, decimal) for cell in column]

    def _decimal_mark(self, name: str, request: ColumnRequest) -> str:
        """Infer a column's decimal mark. The whole file is read, since any cell may decide it."""
        trained = (self.options.trained_decimals or {}).get(name)
        if (name, trained) not in self._probes.decimal_marks:
            request = replace(request, labels=(), optional=(), whole=False)
            is_delimited = self.reader(request) is read_delimited
            delimiter = self._dialect(request).delimiter if is_delimited else None
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                chunks = self._chunks_with_partitions(request)
                column = chain.from_iterable(chunk[name] for chunk in chunks)
                mark = cells.infer_decimal(column, name, delimiter, trained)
            self._probes.decimal_marks[name, trained] = mark
        return self._probes.decimal_marks[name, trained]


def choose_reader(path: Path, options: ReadOptions, request: ColumnRequest) -> Reader:
    """Return the function that reads a file, a folder, a pipe or a table in memory."""
    if options.format not in (names := ("auto", *READERS)):
        raise InputError(f"`format={options.format!r}` is not one of: {', '.join(names)}.")
    if isinstance(path, TableInMemory):
        return read_arrow
    if path.is_dir():
        if isinstance(path, RemotePath):
            raise InputError(f"{path} is a folder. Give a pattern, such as {path}/*.parquet.")
        return read_saved_dataset if is_saved_dataset(path) else read_folder
    if not path.is_file() or path == STDIN:
        # Other readers look at a file's start before they read it, which a pipe does not allow.
        if request.labels or options.format not in ("auto", "lines"):
            raise InputError(
                f"{path} is a pipe, which can be read only as unlabelled lines of text. "
                "Save the data to a file, and give its path."
            )
        return read_lines
    return reader_for_file(path, options, request)


@contextmanager
def naming_file(file: Path) -> Iterator[None]:
    """Add the file's name to the message of any CellError."""
    try:
        yield
    except CellError as error:
        raise type(error)(f"{file}: {error}") from None


def find_label_files(labels: Paths, files: list[Path]) -> list[Path]:
    """Return the files that `labels` names. There must be one for each of the text `files`."""
    label_files = find_files(labels)
    if len(label_files) != len(files):
        raise InputError(
            f"The texts are in {count_of(len(files), 'file')}, but the labels are in "
            f"{count_of(len(label_files), 'file')}. Give one file of labels for each file of "
            "texts, in the same order."
        )
    for file in (*files, *label_files):
        if not file.is_file():
            raise InputError(
                f"{file} is not a file. When the labels are given separately, neither the texts "
                "nor the labels can be in a folder or a pipe."
            )
    return label_files


def _with_partition_columns(
    part: TablePart, partitions: Mapping[str, str | None], n_rows: int
) -> TablePart:
    """Append a constant column for each partition, such as year=2024/, that `part` lacks."""
    taken = set(map(normalize_name, part.names))
    names = [name for name in partitions if normalize_name(name) not in taken]
    columns = [[partitions[name]] * n_rows for name in names]
    return part._replace(names=part.names + names, columns=part.columns + columns)


def _rows_of(chunks: Iterator[Chunk]) -> Iterator[_Row]:
    for chunk in chunks:
        yield from (dict(zip(chunk, row, strict=True)) for row in zip(*chunk.values(), strict=True))


def _pair_rows(
    text_file: Path, label_file: Path, texts: Iterator[_Row], labels: Iterator[_Row]
) -> Iterator[_Row]:
    """Join each text's row to its label's row. Raises InputError if one file has more rows.

    Blank lines at the end of either file do not count.
    """
    n_texts = n_labels = 0
    for number, (text, label) in enumerate(zip_longest(texts, labels), 1):
        if text is not None and label is not None:
            n_texts = n_labels = number
            if _is_filled(text) or _is_filled(label):
                # Messages about a row name its file of labels, so the line is that file's too.
                origins = {ROW: text.get(ROW, number - 1), LINE: label.get(LINE, number)}
                yield text | label | origins
        elif text is not None and _is_filled(text):
            n_texts = number
        elif label is not None and _is_filled(label):
            n_labels = number
    if n_texts != n_labels:
        raise InputError(
            f"{text_file} has {count_of(n_texts, 'text')}, but {label_file} has "
            f"{count_of(n_labels, 'label')}. They must match line for line."
        )


def _is_filled(row: _Row) -> bool:
    values = (cell for name, cell in row.items() if name not in ORIGINS)
    return any(cell is not None and str(cell).strip() for cell in values)
