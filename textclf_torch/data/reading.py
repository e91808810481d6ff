"""Files to corpora and to batches of texts, through one streaming reader for each format."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

from textclf_torch.data import cells
from textclf_torch.data.columns import CHUNK_ROWS, Chunk, Request, fold
from textclf_torch.data.corpus import Corpus, Labels, TextBatch
from textclf_torch.data.formats import choose_reader
from textclf_torch.data.lines import has_several_labels, read_fasttext
from textclf_torch.data.options import ReadOptions
from textclf_torch.data.sources import STDIN, PathLike, find_files
from textclf_torch.errors import InputError
from textclf_torch.phrasing import count_of, shorten, warn

# Texts, and beside them their labels or ids.
_Pair = tuple[list[str], list[Any]]


def read_corpus(path: PathLike, options: ReadOptions, *, training: bool) -> Corpus:
    """Read a file, a folder of classes or a glob of shards.

    Rows with no label are dropped and reported, unless the corpus is multilabel. So are rows
    with no text, but only for `training`.
    """
    texts: list[str] = []
    labels: list[Any] = []
    for more_texts, more_labels in _usable_rows(path, options, training):
        texts += more_texts
        labels += more_labels
    return Corpus(texts, labels)


def iter_corpus(
    path: PathLike, options: ReadOptions, *, training: bool, batch_size: int
) -> Iterator[Corpus]:
    """Yield the rows of `read_corpus`, `batch_size` at a time."""
    for texts, labels in _rebatch(_usable_rows(path, options, training), batch_size):
        yield Corpus(texts, labels)


def iter_texts(
    path: PathLike, options: ReadOptions, *, id_column: str | None = None, batch_size: int
) -> Iterator[TextBatch]:
    """Yield one text for each input row, empty ones too. The path "-" is standard input."""
    request = Request(
        options.text_columns,
        other={} if id_column is None else {str(id_column): "id_column"},
        keep_blank=True,
        # A pipe must not wait for more lines than a batch needs.
        chunk_rows=max(batch_size, 1) if Path(path) == STDIN else CHUNK_ROWS,
    )

    def pairs() -> Iterator[_Pair]:
        for file, chunk in read_chunks(find_files(path), options, request):
            with naming(file):
                texts = cells.texts_of(chunk, request.text)
                yield texts, [] if id_column is None else cells.as_strings(chunk[str(id_column)])

    for texts, ids in _rebatch(pairs(), batch_size):
        yield TextBatch(texts, None if id_column is None else ids)


def read_chunks(
    files: list[Path], options: ReadOptions, request: Request
) -> Iterator[tuple[Path, Chunk]]:
    for file in files:
        for chunk in choose_reader(file, options, request)(file, options, request):
            if any(chunk.values()):
                yield file, chunk


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Put the file's name on the complaint about a cell."""
    try:
        yield
    except cells.CellError as error:
        raise InputError(f"{file}: {error}") from None


def _rebatch(pairs: Iterator[_Pair], size: int) -> Iterator[_Pair]:
    if size < 1:
        raise InputError(f"The batch size must be at least 1, not {size}.")
    texts: list[str] = []
    others: list[Any] = []
    for more_texts, more_others in pairs:
        texts += more_texts
        others += more_others
        full = len(texts) - len(texts) % size
        for start in range(0, full, size):
            yield texts[start : start + size], others[start : start + size]
        del texts[:full], others[:full]
    if texts:
        yield texts, others


def _usable_rows(path: PathLike, options: ReadOptions, training: bool) -> Iterator[_Pair]:
    kept = no_text = no_label = 0
    for texts, labels in _labelled_rows(path, options):
        if training and not all(map(str.strip, texts)):
            no_text += len(texts)
            texts, labels = _select(texts, labels, [bool(text.strip()) for text in texts])
            no_text -= len(texts)
        if unlabelled := labels.count(""):
            no_label += unlabelled
            texts, labels = _select(texts, labels, [label != "" for label in labels])
        kept += len(texts)
        yield texts, labels
    counts = {"text": no_text, "label": no_label}
    dropped = " and ".join(f"{count_of(n, 'row')} with no {k}" for k, n in counts.items() if n)
    if not kept and not dropped:
        raise InputError(f"{path} is empty: it has no rows of data. Add one for each text.")
    if not kept:
        raise InputError(f"{path} has no usable row: {dropped}. Check data.text= and data.label=.")
    if dropped:
        warn(f"{path}: skipped {dropped}, and kept {kept:,}.")


def _select(texts: list[str], labels: list[Any], keep: list[bool]) -> _Pair:
    return list(compress(texts, keep)), list(compress(labels, keep))


def _labelled_rows(path: PathLike, options: ReadOptions) -> Iterator[_Pair]:
    request = Request(options.text_columns, options.label_columns)
    if shared := set(map(fold, request.text)) & set(map(fold, request.labels)):
        raise InputError(f'data.text and data.label both name "{shared.pop()}". Change one.')
    files = find_files(path)
    multilabel = True if options.asks_for_multilabel else options.multilabel
    for file, chunk in read_chunks(files, options, request):
        if multilabel is None:
            multilabel = _shows_multilabel(files, options, request, chunk[request.labels[0]])
        with naming(file):
            yield cells.texts_of(chunk, request.text), _labels(chunk, options, multilabel)


def _shows_multilabel(
    files: list[Path], options: ReadOptions, request: Request, first_cells: list[Any]
) -> bool:
    """Decide once, so that every batch of a stream has labels of one kind."""
    if any(isinstance(cell, list) for cell in first_cells):
        return True
    if cells.all_lists(first_cells):
        example = shorten(next(filter(None, first_cells)))
        warn(
            f"{files[0]}: cells such as {example} are read as lists of labels. Set "
            "data.multilabel=true to confirm this, or data.multilabel=false if each is one label."
        )
        return True
    fasttext = (file for file in files if choose_reader(file, options, request) is read_fasttext)
    return any(has_several_labels(file, options) for file in fasttext)


def _labels(chunk: Chunk, options: ReadOptions, multilabel: bool) -> Labels:
    columns = options.label_columns
    if len(columns) > 1:
        return cells.flagged_labels(chunk, columns)
    if multilabel:
        return cells.label_lists(chunk[columns[0]], options.label_separator)
    return cells.single_labels(chunk[columns[0]])
