"""Read and split a run's rows in memory, once for all the jobs of a sweep that share them."""

import time
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from textclf_torch._core.copies import copy_keys, is_copied, unseen_mask
from textclf_torch._core.formatting import listing, shorten, warn
from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch.data import SAMPLE_PATH, Corpus, ReadOptions, iter_corpus, read_corpus
from textclf_torch.data.checks import check_training_labels
from textclf_torch.data.corpus import LabelForm
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.data.sources import Paths, find_files, name_of
from textclf_torch.data.splits import too_few_to_test
from textclf_torch.errors import InputError
from textclf_torch.runs.config_file import absolute
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows import row_columns
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.declaration import settings_of

T = TypeVar("T")
# Maps each column to read besides the texts and labels to the setting that named it.
OtherColumns = dict[str, str]

# The most corpora and count matrices that a workspace caches at one time.
_MAX_CACHED = 20
BATCH_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Dataset:
    """A run's split rows. `copied` marks the test rows that are copies of training rows.

    `left_out` counts the rows that no part has. `too_few` says why no rows were held out.
    """

    train: Corpus
    validation: Corpus | None
    test: Corpus | None
    copied: np.ndarray | None
    left_out: int
    too_few: str | None
    seconds: float

    @cached_property
    def checksum(self) -> int:
        total = checksum(self.train)
        return total if self.validation is None else checksum(self.validation, total)


class Workspace:
    """A cache of corpora and term counts, which repeats an entry's warnings at each use.

    If a sweep's jobs share it (`shared`), it caches the counts of held-out texts too.
    """

    def __init__(self, *, shared: bool = False) -> None:
        self.shared = shared
        self._cache: dict[Hashable, tuple[Any, list[str]]] = {}

    def dataset(self, data: DataSettings, options: ReadOptions, other: OtherColumns) -> Dataset:
        started = time.perf_counter()
        base = replace(data, test_size=DataSettings.test_size, validation_size=None, split_seed=0)
        with explain_out_of_memory("reading all the rows", "Try `streaming=True`."):
            key = repr((base, options, other, "read"))
            corpora = self.once(key, lambda: _read(data, options, other))
        key = repr((data, options, other))
        return self.once(key, lambda: _split(data, other, *corpora, started))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
            with collecting_warnings(shown=False) as notes:
                self._cache[key] = make(), notes
        value, notes = self._cache[key] = self._cache.pop(key)  # The latest use goes last.
        for note in notes:
            warn(note)
        return value  # type: ignore[no-any-return]


def checksum(corpus: Corpus, start: int = 0) -> int:
    for text in corpus.texts:
        start = zlib.crc32(text.encode("utf-8", "surrogatepass"), start)
    for cells in corpus.labels, *corpus.columns.values():
        start = zlib.crc32(ascii(cells).encode(), start)
    return start


def require_task(corpus: Corpus, multilabel: bool, name: str) -> Corpus:
    if corpus.multilabel != multilabel:
        has, wanted = ("one label", "lists of labels")[:: 1 if multilabel else -1]
        raise InputError(
            f"{name} has {has} per row, but the model is for {wanted}. "
            "Check `label`, `label_separator` and `multilabel`."
        )
    return corpus


def without_copies(validation: Corpus, unique: np.ndarray) -> Corpus:
    """Return the validation rows that `unique` marks as not being copies. There must be some."""
    if not unique.any():
        raise InputError(
            "Every validation row is a copy of a training row, so none can be used. Give "
            "other rows, or set `group_duplicates=False`."
        )
    return validation.take(np.flatnonzero(unique))


def read_held_out(
    path: Paths | None,
    labels: Paths | None,
    options: ReadOptions,
    like: LabelForm | None,
    other: OtherColumns | None = None,
) -> Corpus | None:
    if path is None:
        return None
    corpus = read_corpus(path, options, training=False, labels=labels, like=like, other=other)
    return require_task(corpus, like is not None and like.multilabel, name_of(path))


def iter_test(
    data: DataSettings, options: ReadOptions, like: LabelForm, other: OtherColumns | None = None
) -> Iterator[Corpus]:
    """Yield the rows of `data.test`."""
    path, labels = data.test or "", data.test_labels
    return iter_corpus(
        path, options, training=False, batch_size=BATCH_ROWS, labels=labels, like=like, other=other
    )


def _read(
    data: DataSettings, options: ReadOptions, other: OtherColumns
) -> tuple[Corpus, Corpus | None, Corpus | None]:
    test: Corpus | None

    def columns_of(path: Paths | None) -> OtherColumns:
        return row_columns.columns_present(path, options, data.row_columns) | other

    if data.newsgroups:
        train, test = load_newsgroups(data.archive, data.strip)
    else:
        path = data.train or SAMPLE_PATH
        train = read_corpus(
            path, options, training=True, labels=data.train_labels, other=data.row_columns | other
        )
        check_training_labels(train)
        # These two calls only check the columns, so that a bad cell is reported early.
        row_columns.weights_of(train, data)
        row_columns.groups_and_times(train, data)
        files = data.test, data.test_labels
        test = read_held_out(*files, options, train.form, columns_of(data.test))
    files = data.validation, data.validation_labels
    return train, read_held_out(*files, options, train.form, columns_of(data.validation)), test


def _label_names(corpus: Corpus) -> set[str]:
    labels: Any = corpus.labels
    return set(chain.from_iterable(labels) if corpus.multilabel else labels)


def _split(
    data: DataSettings,
    other: OtherColumns,
    train: Corpus,
    validation: Corpus | None,
    test: Corpus | None,
    started: float,
) -> Dataset:
    def keys_of(corpus: Corpus) -> np.ndarray:
        return copy_keys(corpus.texts, [corpus.columns[name] for name in other])

    from_files, keys, left_out = {"validation": validation, "test": test}, keys_of(train), 0

    def hold_out(share: float) -> Corpus:
        nonlocal train, keys, left_out
        kept, held = row_columns.split(train, keys if data.group_duplicates else None, share, data)
        left_out += len(train) - len(kept) - len(held)
        train, keys, held_rows = train.take(kept), keys[kept], train.take(held)
        return held_rows

    copies = keys if data.group_duplicates else None
    too_few = too_few_to_test(train.labels, copies, data.min_class_rows)
    if validation is not None and data.group_duplicates:
        unique = unseen_mask(keys_of(validation), keys)
        left_out, validation = int((~unique).sum()), without_copies(validation, unique)
    if data.held_out_share and not too_few:
        test = hold_out(data.test_size)
    if data.validation_size:
        if too_few:
            raise InputError(f"{too_few} Give `validation` rows, or set `min_class_rows=0`.")
        validation = hold_out(data.validation_size)
    for part, rows in from_files.items():
        if rows and data.row_columns:
            row_columns.warn_of_leaks(train, rows, part, data)
    if validation is not None and (new := _label_names(validation) - _label_names(train)):
        warn(
            "The validation rows have labels that are not in the training rows "
            f"({listing(sorted(map(shorten, new)), 5)}). They count as wrong."
        )
    copied = None if test is None else is_copied(keys_of(test), keys)
    if copied is not None and copied.any():
        warn(
            f"{copied.sum():,} of the {len(copied):,} test texts are also training texts, "
            "which can inflate the scores."
        )
    seconds = time.perf_counter() - started
    return Dataset(train, validation, test, copied, left_out, too_few, seconds)


def absolute_paths(data: DataSettings) -> dict[str, Any]:
    """Check that the data's files exist, and return their absolute paths by setting."""
    names = [one.name for one in settings_of(DataSettings) if one.takes_path]
    names.remove("scratch")  # A run makes this folder itself.
    paths = {name: path for name in names if (path := getattr(data, name)) is not None}
    for name, path in paths.items():
        try:
            find_files(path)
        except InputError as error:
            raise InputError(f"`{name}`: {error}") from None
    return {name: absolute(path) for name, path in paths.items()}
