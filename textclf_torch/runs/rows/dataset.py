"""Read and split a run's rows in memory, once for all the jobs of a sweep that share them."""

import time
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from textclf_torch._core.copies import is_copied, unseen_mask
from textclf_torch._core.formatting import warn
from textclf_torch._core.out_of_memory import explain_out_of_memory
from textclf_torch.auditing.random_sample import random_sample
from textclf_torch.data import SAMPLE_PATH, Corpus, ReadOptions, iter_corpus, read_corpus
from textclf_torch.data.checks import check_training_labels
from textclf_torch.data.copies import copy_keys, new_texts
from textclf_torch.data.corpus import LabelForm, concatenate
from textclf_torch.data.label_names import read_label_names, with_listed_spelling
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.data.numbers import decimal_marks
from textclf_torch.data.sources import Paths, find_files, name_of
from textclf_torch.data.splits import too_few_to_test
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows import row_columns
from textclf_torch.runs.rows.unlabelled import read_unlabelled
from textclf_torch.settings.data import DataSettings

T = TypeVar("T")
# Maps each column to read besides the texts and labels to the setting that named it.
OtherColumns = dict[str, str]

# The most corpora and count matrices that a workspace caches at one time.
_MAX_CACHED = 20
BATCH_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Dataset:
    """A run's split rows. `copied` marks the test rows that are copies of training rows.

    `left_out` counts the rows that no part has. `too_few` says why no rows were held out. If
    nothing else can score the model, `sample` has random texts that were taken out of `unlabelled`.
    """

    train: Corpus
    validation: Corpus | None
    test: Corpus | None
    copied: np.ndarray | None
    left_out: int
    too_few: str | None
    seconds: float
    descriptions: dict[str, str] | None = None
    unlabelled: Corpus | None = None
    sample: Corpus | None = None

    @cached_property
    def checksum(self) -> int:
        total = zlib.crc32(ascii(self.descriptions).encode()) if self.descriptions else 0
        for part in filter(None, (self.train, self.validation, self.unlabelled)):
            total = checksum(part, total)
        return total


class _Files(NamedTuple):
    """What a run's files hold, before any split."""

    train: Corpus
    validation: Corpus | None
    test: Corpus | None
    descriptions: dict[str, str] | None
    unlabelled: Corpus | None


class Workspace:
    """A cache of corpora and term counts, which repeats an entry's warnings at each use.

    If a sweep's jobs share it (`shared`), it caches the counts of held-out texts too.
    """

    def __init__(self, *, shared: bool = False) -> None:
        self.shared = shared
        self._cache: dict[Hashable, tuple[Any, list[str]]] = {}

    def dataset(
        self,
        data: DataSettings,
        options: ReadOptions,
        other: OtherColumns,
        slices: OtherColumns | None = None,
    ) -> Dataset:
        """Read and split the rows. `other` are feature columns, and only test rows get `slices`."""
        started = time.perf_counter()
        extra = {name: role for name, role in (slices or {}).items() if name not in other}
        base = replace(data, test_size=DataSettings.test_size, validation_size=None, split_seed=0)
        with explain_out_of_memory("reading all the rows", "Try `streaming=True`."):
            key = repr((base, options, other, extra, "read"))
            files = self.once(key, lambda: _read(data, options, other, extra))
        key = repr((data, options, other, extra))
        return self.once(key, lambda: _split(data, other, files, started))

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
    data: DataSettings, options: ReadOptions, other: OtherColumns, slices: OtherColumns
) -> _Files:
    def held_out(
        path: Paths | None, labels: Paths | None, extra: OtherColumns, like: Corpus
    ) -> Corpus | None:
        columns = extra | row_columns.columns_present(path, options, data.row_columns) | other
        like_train = replace(options, trained_decimals=decimal_marks(train.columns))
        return read_held_out(path, labels, like_train, like.form, columns)

    train, test, descriptions, unlabelled = Corpus([], []), None, None, None
    if data.newsgroups:
        train, test = load_newsgroups(data.archive, data.strip)
    elif data.train or data.uses_sample:
        path = data.train or SAMPLE_PATH
        columns = (slices if data.test is None else {}) | data.row_columns | other
        train = read_corpus(path, options, training=True, labels=data.train_labels, other=columns)
        # These two calls only check the columns, so that a bad cell is reported early.
        row_columns.weights_of(train, data)
        row_columns.groups_and_times(train, data)
    elif options.multilabel or options.label_separator:
        raise InputError(
            "`label_names` alone gives each text one label. For several, give `train` rows too."
        )
    if data.label_names is not None:
        descriptions = read_label_names(data.label_names, options)
        train = with_listed_spelling(train, descriptions, options.merge_labels)
    if not data.newsgroups:
        check_training_labels(train, descriptions or ())
        test = held_out(data.test, data.test_labels, slices, train)
    if data.unlabelled is not None:
        unlabelled = read_unlabelled(data.unlabelled, "unlabelled", data, options, {})
    # A label that only held-out rows have, such as `out_of_scope`, takes the test rows' spelling.
    validation = held_out(data.validation, data.validation_labels, {}, test or train)
    if descriptions:
        validation, test = (
            rows and with_listed_spelling(rows, descriptions, options.merge_labels)
            for rows in (validation, test)
        )
    return _Files(train, validation, test, descriptions, unlabelled)


def _split(data: DataSettings, other: OtherColumns, files: _Files, started: float) -> Dataset:
    train, validation, test, descriptions, *_ = files

    def keys_of(*parts: Corpus) -> list[np.ndarray]:
        """Return each part's copy keys, which can be compared with those of the other parts."""
        rows = concatenate(parts)
        cells = [rows.columns[name] for name in other if rows]
        keys = copy_keys(rows.texts, cells, near=data.group_near_duplicates)
        return np.split(keys, np.cumsum([len(part) for part in parts[:-1]], dtype=int))

    from_files, left_out = {"validation": validation, "test": test}, 0
    keys, *of_test = keys_of(train, test) if test else keys_of(train)
    test_keys = next(iter(of_test), None)

    def hold_out(share: float) -> tuple[Corpus, np.ndarray]:
        nonlocal train, keys, left_out
        # Chains of near-copies may run through a test file, which must not shape the split.
        own_keys = keys_of(train)[0] if from_files["test"] else keys
        kept, held = row_columns.split(
            train, own_keys if data.group_duplicates else None, share, data
        )
        left_out += len(train) - len(kept) - len(held)
        held_out = train.take(held), keys[held]
        train, keys = train.take(kept), keys[kept]
        return held_out

    too_few: str | None = "There are no labelled rows."
    if train:
        copies = keys if data.group_duplicates else None
        too_few = too_few_to_test(train.labels, copies, data.min_class_rows)
    if validation is not None and data.group_duplicates:
        unique = unseen_mask(*keys_of(validation, train))
        left_out, validation = int((~unique).sum()), without_copies(validation, unique)
    all_hard = bool(train.hard) and all(train.hard)
    if data.held_out_share and not too_few and not all_hard:
        test, test_keys = hold_out(data.test_size)
        test = test or None
    # Slice columns must not reach the fit, or the checksum that a resumed run compares.
    used = data.row_columns | other
    train = replace(train, columns={k: cells for k, cells in train.columns.items() if k in used})
    if data.validation_size:
        if too_few:
            raise InputError(f"{too_few} Give `validation` rows, or set `min_class_rows=0`.")
        validation = hold_out(data.validation_size)[0]
        if not validation:
            raise InputError(
                "No row can be held out for validation, since the rows were chosen for being hard. "
                "Give `validation` rows that were drawn at random."
            )
    for part, rows in from_files.items():
        if rows and data.row_columns:
            row_columns.warn_of_leaks(train, rows, part, data)
    copied = None if test is None or test_keys is None else is_copied(test_keys, keys)
    if copied is not None and copied.any():
        warn(
            f"{copied.sum():,} of the {len(copied):,} test texts are also training texts, or "
            "near-copies of them, which can inflate the scores."
        )
    if all_hard:
        too_few = "The training rows were chosen for being hard, so they would score far too low."
    unscored = bool(too_few) and not (test or validation or train.multilabel)
    texts = _unlabelled_and_sample(files, unscored, data)
    seconds = time.perf_counter() - started
    return Dataset(
        train, validation, test, copied, left_out, too_few, seconds, descriptions, *texts
    )


def _unlabelled_and_sample(
    files: _Files, unscored: bool, data: DataSettings
) -> tuple[Corpus | None, Corpus | None]:
    """Return the texts to learn from, none of which is a copy of a row, and any sample to label."""
    if (texts := files.unlabelled) is None:
        return None, None
    labelled = [text for part in files[:3] if isinstance(part, Corpus) for text in part.texts]
    kept = new_texts(texts.texts, labelled, near=data.group_near_duplicates)
    sampled = random_sample(kept, data.split_seed) if unscored else kept[:0]
    return texts.take(np.setdiff1d(kept, sampled)), texts.take(sampled) or None


def require_sources(data: DataSettings) -> None:
    """Raise InputError, naming the setting, if one of the data's files does not exist."""
    for name, path in data.sources.items():
        try:
            find_files(path)
        except InputError as error:
            raise InputError(f"`{name}`: {error}") from None
