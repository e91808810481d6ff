"""Read a run's rows into memory, and split them into training, validation and test rows.

Copies of a text stay on one side of a split, and so do rows with the same value in the `group`
column. With a `time` column, the latest rows are held out. A `Workspace` caches the result, so that
the jobs of a sweep read and split their rows only once.
"""

import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from textclf_torch._core.compiling import clock
from textclf_torch._core.copies import is_copied, unseen_mask
from textclf_torch._core.failures import explain_out_of_memory
from textclf_torch._core.formatting import count_of, shorten, warn
from textclf_torch._core.groups_and_times import normalize_category, time_numbers
from textclf_torch.auditing.labelling import random_sample
from textclf_torch.data import SAMPLE_PATH, Corpus, ReadOptions, holdout, iter_corpus, read_corpus
from textclf_torch.data.cells import decimal_marks
from textclf_torch.data.checks import check_training_labels
from textclf_torch.data.copies import copy_keys, new_texts
from textclf_torch.data.corpus import LabelForm, concatenate
from textclf_torch.data.label_names import read_label_names, with_listed_spelling
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.data.sources import Paths, name_of
from textclf_torch.data.splits import too_few_to_test, without_hard_rows
from textclf_torch.data.table import Table
from textclf_torch.data.vote_counts import SHARE_OF
from textclf_torch.data.weak_labels import IS_WEAK, with_weak_labels
from textclf_torch.errors import InputError
from textclf_torch.features.base import Inputs
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.history import IS_ADDED, History
from textclf_torch.runs.rows.sources import read_unlabelled
from textclf_torch.settings.data import DataSettings
from textclf_torch.settings.run_config import RunConfig

T = TypeVar("T")
# Columns to read besides the texts and labels. Each maps to the setting that named it, as in
# {"price": "numeric"}.
OtherColumns = dict[str, str]

# The most corpora and count matrices that a workspace caches at one time.
_MAX_CACHED = 20
BATCH_ROWS = 8192
# With `weak_labels`, a test set is held out by default only from this many trusted rows on.
_MANY_TRUSTED_ROWS = 1000

# A larger row weight could overflow, because the solvers sum weighted squares in float32.
_LARGEST_WEIGHT = 1e15


@dataclass(frozen=True, eq=False)
class Dataset:
    """A run's rows in memory, after they have been split."""

    train: Corpus
    validation: Corpus | None
    test: Corpus | None
    # A mask of the test rows that are copies of training rows.
    copied: np.ndarray | None
    # The number of labelled rows that are in no part, such as repeats of a held-out text.
    left_out: int
    # A message that says why the training rows cannot give a held-out score, if they cannot.
    too_few: str | None
    # The time that reading and splitting took.
    seconds: float
    # Each label's description, from the setting `label_names`.
    descriptions: dict[str, str] | None = None
    unlabelled: Corpus | None = None
    # If there are no rows to score the model on, random unlabelled texts for the user to label.
    sample: Corpus | None = None

    @property
    def is_weak(self) -> np.ndarray:
        """A mask of the training rows that have only weak labels."""
        return _flags(self.train, IS_WEAK)

    @cached_property
    def checksum(self) -> int:
        """A CRC-32 of the data that the model learns from, which a resumed run must match."""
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
    # With a history: masks of the rows of `train` that earlier rounds split off for testing, and of
    # those that were added as a random sample.
    held_out: np.ndarray | None = None
    sampled: np.ndarray | None = None


class Workspace:
    """A cache of corpora and term counts, for one run or for all the jobs of a sweep.

    Warnings that were given while an entry was made are given again whenever it is used, so that
    each job records them. `shared` is true in a sweep, where the term counts of held-out texts are
    worth caching too.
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
        """Read and split the rows, or return them from the cache.

        `other` are the feature columns besides the text. `slices` are the columns by which the test
        scores are broken down, and only the test rows keep them.
        """
        started = clock()
        extra = {name: role for name, role in (slices or {}).items() if name not in other}
        # Jobs that differ only in how they split the rows share one reading of the files.
        base = replace(data, test_size=DataSettings.test_size, validation_size=None, split_seed=0)
        with explain_out_of_memory("reading all the rows", "Try `streaming=True`."):
            key = repr((base, options, other, extra, "read"))
            history = History.read(data.history) if data.history else None
            files = self.once(key, lambda: _read(data, options, other, extra, history))
        key = repr((data, options, other, extra))
        return self.once(key, lambda: _split(data, other, files, started))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value that is cached under `key`, and call `make` if there is none yet."""
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
            with collecting_warnings(shown=False) as notes:
                self._cache[key] = make(), notes
        # Move the entry to the end, so that the first entry is always the least recently used.
        value, notes = self._cache[key] = self._cache.pop(key)
        for note in notes:
            warn(note)
        return value  # type: ignore[no-any-return]


def labelled_rows(config: RunConfig, history: History) -> Corpus:
    """Return all of a run's labelled rows as one corpus, with a history applied and no split."""
    data = replace(config.data, unlabelled=None)
    other = config.fit.other_columns
    files = _read(data, config.reading, other, {}, replace(history, held_out=[]), checked=False)
    parts = [part for part in (files.train, files.validation, files.test) if part]
    names = files.train.columns
    parts = [
        replace(part, columns={name: part.columns.get(name, [""] * len(part)) for name in names})
        for part in parts
    ]
    form = files.train.form or LabelForm(False, classes=tuple(files.descriptions or ()))
    return replace(concatenate(parts), form=form)


def inputs_of(corpus: Corpus, other: OtherColumns) -> Inputs:
    """Return a corpus's texts and its `other` feature columns, but no groups, times or weights."""
    return Inputs(corpus.texts, columns={name: corpus.columns[name] for name in other})


def checksum(corpus: Corpus, start: int = 0) -> int:
    """Return a CRC-32 of a corpus's texts, labels and columns, continuing from `start`."""
    for text in corpus.texts:
        start = zlib.crc32(text.encode("utf-8", "surrogatepass"), start)
    for cells in corpus.labels, *corpus.columns.values():
        start = zlib.crc32(ascii(cells).encode(), start)
    return start


def require_task(corpus: Corpus, multilabel: bool, name: str) -> Corpus:
    """Return the corpus, or raise InputError if `corpus.multilabel` differs from `multilabel`."""
    if corpus.multilabel != multilabel:
        has = "lists of labels" if corpus.multilabel else "one label"
        wanted = "lists of labels" if multilabel else "one label"
        raise InputError(
            f"{name} has {has} per row, but the model is for {wanted}. "
            "Check `label`, `label_separator` and `multilabel`."
        )
    return corpus


def without_copies(validation: Corpus, unique: np.ndarray) -> Corpus:
    """Keep the validation rows that are true in the mask `unique`. Raises InputError if none is.

    The other rows are copies of training rows, or of each other.
    """
    if not unique.any():
        raise InputError(
            "Every validation row is a copy of a training row, so none can be used. Give "
            "other rows, or set `group_duplicates=False`."
        )
    return validation.take(np.flatnonzero(unique))


def read_held_out(
    path: Paths | Table | None,
    labels: Paths | None,
    options: ReadOptions,
    like: LabelForm | None,
    other: OtherColumns | None = None,
    id_column: str = "id",
) -> Corpus | None:
    """Read a validation or test file, or return None if `path` is None.

    `like` says how the training file wrote its labels (one or several per row, and with which
    spellings). This file's labels are read in the same way.
    """
    if path is None:
        return None
    table = Table.of(path, options)
    corpus = read_corpus(
        table, options, training=False, labels=labels, like=like, other=other, id_column=id_column
    )
    return require_task(corpus, like is not None and like.multilabel, table.name)


def iter_test(
    data: DataSettings, options: ReadOptions, like: LabelForm, other: OtherColumns | None = None
) -> Iterator[Corpus]:
    """Yield the rows of the test file in batches, without holding them all in memory."""
    return iter_corpus(
        data.test or "",
        options,
        training=False,
        batch_size=BATCH_ROWS,
        labels=data.test_labels,
        like=like,
        other=other,
    )


def _read(
    data: DataSettings,
    options: ReadOptions,
    other: OtherColumns,
    slices: OtherColumns,
    history: History | None,
    *,
    checked: bool = True,
) -> _Files:
    """Read all of a run's files. `other` are the feature columns besides the text.

    With `checked`, labels that no classifier could be trained on are refused.
    """
    id_column = data.id_column or "id"

    def held_out(
        path: Paths | None, labels: Paths | None, extra: OtherColumns, like: Corpus
    ) -> Corpus | None:
        if path is None:
            return None
        like_train = replace(options, trained_decimals=decimal_marks(train.columns))
        table = Table.of(path, like_train)
        # Only the training file must have the columns of groups, times and weights.
        columns = extra | table.columns_present(data.row_columns) | other
        rows = read_held_out(table, labels, like_train, like.form, columns, id_column)
        return history.corrected(rows, options.merge_labels) if rows and history else rows

    train = Corpus([], [])
    test = descriptions = unlabelled = None
    if data.newsgroups:
        train, test = load_newsgroups(data.archive, data.strip)
    elif data.train or data.uses_sample:
        path = data.train or SAMPLE_PATH
        columns = (slices if data.test is None else {}) | data.row_columns | other
        columns |= dict.fromkeys(data.weak_sources, "weak_labels")
        train = read_corpus(
            path,
            options,
            training=True,
            labels=data.train_labels,
            other=columns,
            id_column=id_column,
        )
        if data.id_column and not train.ids:
            raise InputError(
                f'`id_column` names "{data.id_column}", but the training rows have no ids in such '
                "a column. Check the name."
            )
        if data.weak_sources:
            train = with_weak_labels(train, data.weak_sources, options)
    elif options.multilabel or options.label_separator:
        raise InputError(
            "A model that is trained from `label_names` alone predicts one label for each text. "
            "For multilabel predictions, also give labelled rows as `train`."
        )
    was_held_out = sampled = None
    if history:
        train, sampled = history.joined(train, slices | data.row_columns | other)
        if history.held_out:
            was_held_out = history.find_held_out(
                train, data.group, name_of(data.train or SAMPLE_PATH)
            )
        was_weak = _flags(train, IS_WEAK)
        train = history.corrected(train, options.merge_labels)
        if was_weak.any() and not (is_weak := _flags(train, IS_WEAK)).all():
            # Weak rows are marked as hard, which keeps them out of every score.
            hard = is_weak | (np.array(train.hard) & ~was_weak)
            train = replace(train, hard=hard.tolist())
            was_held_out = None if was_held_out is None else was_held_out & ~is_weak
        test = test and history.corrected(test, options.merge_labels)
    if train:
        # These two calls only check the columns, so that a bad cell is reported early.
        weights_of(train, data)
        groups_and_times(train, data)
    if data.label_names is not None:
        descriptions = read_label_names(data.label_names, options)
        train = with_listed_spelling(train, descriptions, options.merge_labels)
    if not data.newsgroups:
        if checked:
            check_training_labels(train, descriptions or ())
        test = held_out(data.test, data.test_labels, slices, train)
    if data.unlabelled is not None:
        unlabelled = read_unlabelled(data.unlabelled, "unlabelled", data, options, {})
    # Validation rows follow the test rows' spellings, so that a label that training lacks, such as
    # the one in `out_of_scope`, is spelt alike in both.
    validation = held_out(data.validation, data.validation_labels, {}, test or train)
    if descriptions and validation:
        validation = with_listed_spelling(validation, descriptions, options.merge_labels)
    if descriptions and test:
        test = with_listed_spelling(test, descriptions, options.merge_labels)
    return _Files(train, validation, test, descriptions, unlabelled, was_held_out, sampled)


def _flags(rows: Corpus, column: str) -> np.ndarray:
    """Return a mask of the rows with a non-empty cell in a column, which the corpus may lack."""
    return np.array(rows.columns.get(column, [""] * len(rows)), bool)


def _with_earlier_test_rows(
    files: _Files, data: DataSettings, other: OtherColumns
) -> tuple[_Files, int]:
    """Move a history's test rows from `files.train` to `files.test`.

    The training rows that the first split would have kept away from its test rows are left out
    again: their copies, and the rows of their groups. Return the number of those rows too.
    """
    rows = files.train
    none = np.zeros(len(rows), bool)
    held = none if files.held_out is None else files.held_out
    is_test = held | (none if files.sampled is None else files.sampled)
    if not is_test.any():
        return files, 0
    leaks = none
    if held.any() and data.group_duplicates:
        cells = [rows.columns[name] for name in other]
        keys = copy_keys(rows.texts, cells, near=data.group_near_duplicates)
        leaks = is_copied(keys, keys[held])
    if held.any() and data.group:
        groups = np.array(list(map(normalize_category, rows.columns[data.group])), object)
        held_groups = set(groups[held]) - {""}
        leaks = leaks | np.array([group in held_groups for group in groups])
        if data.time:
            times = groups_and_times(rows, data)["times"]
            leaks |= (times > times[held].min()) & ~_flags(rows, IS_ADDED)
    leaks = leaks & ~is_test
    if n_added := int((leaks & _flags(rows, IS_ADDED)).sum()):
        warn(
            f"Left out {count_of(n_added, 'added row')}, because each is a near-copy of a test row "
            "or shares its group. Training on them would inflate the scores."
        )
    test = rows.take(np.flatnonzero(is_test))
    if files.test:
        names = files.test.columns
        blank = [""] * len(test)
        test = replace(test, columns={name: test.columns.get(name, blank) for name in names})
        test = concatenate([files.test, test])
    train = rows.take(np.flatnonzero(~is_test & ~leaks))
    return files._replace(train=train, test=test), int(leaks.sum())


def _split(data: DataSettings, other: OtherColumns, files: _Files, started: float) -> Dataset:
    """Split test and validation rows off the training rows, unless they have their own files.

    Warn of leaks between the three sets. `started` is the `clock()` at which reading
    began.
    """
    files, left_out = _with_earlier_test_rows(files, data, other)
    train, validation, test = files.train, files.validation, files.test

    def keys_of(*parts: Corpus) -> list[np.ndarray]:
        """Return an array of keys for each corpus. Copies share a key, even across corpora."""
        rows = concatenate(parts)
        cells = [rows.columns[name] for name in other if rows]
        keys = copy_keys(rows.texts, cells, near=data.group_near_duplicates)
        return np.split(keys, np.cumsum([len(part) for part in parts[:-1]], dtype=int))

    test_keys: np.ndarray | None = None
    if test:
        keys, test_keys = keys_of(train, test)
    else:
        keys = keys_of(train)[0]

    def hold_out(share: float) -> tuple[Corpus, np.ndarray]:
        """Take a share of the rows out of `train`, and return them with their entries of `keys`."""
        nonlocal train, keys, left_out
        # A test text can link two training texts as near-copies. The test file must not influence
        # the split, so the keys are then computed again without it.
        train_keys = keys_of(train)[0] if files.test else keys
        kept, held = _draw_split(train, train_keys if data.group_duplicates else None, share, data)
        left_out += len(train) - len(kept) - len(held)
        held_out = train.take(held), keys[held]
        train, keys = train.take(kept), keys[kept]
        return held_out

    is_weak = _flags(train, IS_WEAK)
    has_both = is_weak.any() and not is_weak.all()
    if has_both and data.group_duplicates:
        # A trusted label replaces the weak labels of its text's copies.
        kept = np.flatnonzero(~(is_weak & is_copied(keys, keys[~is_weak])))
        left_out += len(train) - len(kept)
        train, keys, is_weak = train.take(kept), keys[kept], is_weak[kept]
    too_few: str | None = "There are no labelled rows."
    if train:
        scored = ~is_weak if has_both else np.ones(len(train), bool)
        labels = list(compress(train.labels, scored))
        copies = keys[scored] if data.group_duplicates else None
        too_few = too_few_to_test(labels, copies, data.min_class_rows)
    if validation is not None and data.group_duplicates:
        unique = unseen_mask(*keys_of(validation, train))
        left_out += int((~unique).sum())
        validation = without_copies(validation, unique)
    all_hard = bool(train.hard) and all(train.hard)
    # Few trusted rows are too precious to set aside. The fit scores them by cross-validation.
    few_trusted = has_both and (~is_weak).sum() < _MANY_TRUSTED_ROWS
    uses_folds = few_trusted and data.test_size == DataSettings.test_size
    if data.held_out_share and not (test or too_few or all_hard or uses_folds):
        test, test_keys = hold_out(data.test_size)
        test = test or None
    # Drop the columns that were read only to slice the test scores. They must not reach the fit,
    # or the checksum that a resumed run compares.
    used = {*data.row_columns, *other, *data.weak_sources, IS_WEAK}
    columns = {
        k: cells for k, cells in train.columns.items() if k in used or k.startswith(SHARE_OF)
    }
    train = replace(train, columns=columns)
    if data.validation_size:
        if too_few:
            raise InputError(f"{too_few} Give `validation` rows, or set `min_class_rows=0`.")
        validation = hold_out(data.validation_size)[0]
        if not validation:
            raise InputError(
                "No row can be held out for validation, since the rows were chosen for being hard "
                'for an earlier model (they have "hard" in the column textclf_chosen). Give '
                "`validation` rows that were drawn at random."
            )
    for part, rows in ("validation", files.validation), ("test", files.test):
        if rows and data.row_columns:
            _warn_of_leaks(train, rows, part, data)
    copied = None if test is None or test_keys is None else is_copied(test_keys, keys)
    if copied is not None and copied.any():
        warn(
            f"{copied.sum():,} of the {len(copied):,} test texts are also training texts, or "
            "near-copies of them, which can inflate the scores."
        )
    if all_hard:
        too_few = (
            "The training rows were chosen to teach the model, and not at random, so a score on "
            "some of them would mislead. For a score, label random_sample.csv, and add it with the "
            "update command."
        )
    needs_sample = bool(too_few) and not (test or validation or train.multilabel)
    unlabelled, sample = _unlabelled_and_sample(files, needs_sample, data)
    return Dataset(
        train=train,
        validation=validation,
        test=test,
        copied=copied,
        left_out=left_out,
        too_few=too_few,
        seconds=clock() - started,
        descriptions=files.descriptions,
        unlabelled=unlabelled,
        sample=sample,
    )


def _unlabelled_and_sample(
    files: _Files, needs_sample: bool, data: DataSettings
) -> tuple[Corpus | None, Corpus | None]:
    """Return the unlabelled texts to learn from, and a random sample for the user to label.

    The sample is drawn only if `needs_sample`, and is kept out of the texts to learn from. Neither
    includes a copy of a labelled row.
    """
    if (texts := files.unlabelled) is None:
        return None, None
    parts = filter(None, (files.train, files.validation, files.test))
    labelled = [text for part in parts for text in part.texts]
    kept = new_texts(texts.texts, labelled, near=data.group_near_duplicates)
    sampled = random_sample(kept, data.split_seed) if needs_sample else kept[:0]
    return texts.take(np.setdiff1d(kept, sampled)), texts.take(sampled) or None


def groups_and_times(corpus: Corpus, data: DataSettings) -> dict[str, Any]:
    """Return the rows' groups and times, as keyword arguments for `holdout` and `folds`.

    Each is None if the corpus has no such column.
    """
    times = corpus.columns.get(data.time or "")
    try:
        seconds = None if times is None else time_numbers(times, len(times), data.time_format)
    except InputError as error:
        raise InputError(f'In the `time` column "{data.time}": {error}') from None
    return {"groups": corpus.columns.get(data.group or ""), "times": seconds}


def weights_of(corpus: Corpus, data: DataSettings) -> np.ndarray | None:
    """Return the row weights in the column that `data.weight` names, or None if it is absent."""
    if (cells := corpus.columns.get(data.weight or "")) is None:
        return None
    weights = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        with suppress(ValueError):
            weights[row] = float(cell)
        if not 0 <= weights[row] <= _LARGEST_WEIGHT:
            raise InputError(
                f'Row {corpus.positions[row] + 1:,} of the data has "{shorten(cell)}" in the '
                f'column "{data.weight}", where `weight` needs a number from 0 to '
                f"{_LARGEST_WEIGHT:g}. Correct the cell."
            )
    if not weights.any():
        raise InputError(
            f'`weight` is 0 in every training or validation row. Check the column "{data.weight}".'
        )
    return weights


def _draw_split(
    corpus: Corpus, keys: np.ndarray | None, share: float, data: DataSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out about `share` of the rows, and return the training and the held-out indices.

    Rows with equal `keys` are copies, and are never split between the sides. With `keys=None`,
    copies may fall on both sides.
    """
    arguments = groups_and_times(corpus, data)
    if data.group and data.time:
        train, held_out = holdout(corpus.labels, share, data.split_seed, **arguments)
        if left_out := len(corpus) - len(train) - len(held_out):
            warn(
                f"{left_out:,} of {len(corpus):,} rows are left out, so that the held-out rows "
                "are later than the training rows and share no group with them."
            )
    drawn = holdout(corpus.labels, share, data.split_seed, **arguments, copies=keys)
    return without_hard_rows(drawn, corpus.hard, structured=bool(data.group or data.time))


def _warn_of_leaks(train: Corpus, held_out: Corpus, part: str, data: DataSettings) -> None:
    """Warn if a user's own validation or test file overlaps the training rows in groups or time.

    `part` is "validation" or "test". A missing column of groups or weights gets a warning too.
    """
    trained, held = groups_and_times(train, data), groups_and_times(held_out, data)
    if data.group and held["groups"] is None and part == "test":
        warn(
            f'The test rows have no column "{data.group}", so the confidence intervals treat each '
            "row as independent. Add the column that `group` names to the test file."
        )
    if data.weight and data.weight not in held_out.columns and part == "validation":
        warn(f'The validation rows have no column "{data.weight}", so each has weight 1.')
    seen = set(map(normalize_category, trained["groups"] or ())) - {""}
    if shared := sum(normalize_category(group) in seen for group in held["groups"] or ()):
        warn(
            f"The training rows share a group with {count_of(shared, f'{part} row')}, "
            "which can inflate the scores."
        )
    if held["times"] is None:
        return
    if early := int((held["times"] < trained["times"].max()).sum()):
        warn(
            f"The last training row is later than {count_of(early, f'{part} row')}, "
            "which can inflate the scores."
        )
