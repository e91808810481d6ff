"""Read a run's files in batches, and split their rows into training, validation and test rows."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from textclf_torch._core.copies import draws_by_key, is_copied, unseen_mask
from textclf_torch._core.device import Ranks
from textclf_torch._core.formatting import warn
from textclf_torch.data import SAMPLE_PATH, Corpus, ReadOptions, holdout, iter_corpus, read_corpus
from textclf_torch.data.copies import stream_keys
from textclf_torch.data.corpus import LabelForm, concatenate
from textclf_torch.data.label_names import LabelSpellings, reconcile
from textclf_torch.data.newsgroups import load_newsgroups
from textclf_torch.data.row_filter import EmptyFileError, NoRowsError
from textclf_torch.data.sources import find_files
from textclf_torch.data.table import find_label_files
from textclf_torch.errors import InputError
from textclf_torch.runs.messages import collecting_warnings
from textclf_torch.runs.rows.dataset import (
    BATCH_ROWS,
    OtherColumns,
    checksum,
    iter_test,
    read_held_out,
    without_copies,
)
from textclf_torch.runs.rows.sources import require_columns
from textclf_torch.settings.data import DataSettings

# Validation rows stay in memory, so a stream holds out at most this many.
MAX_VALIDATION_ROWS = 20_000

# Each row gets a number, its "draw", which says how the row is used. Below 0 it is a test row,
# from 1 up it is a training row, and in between it is a validation row. If there are too many
# validation rows, those with the lowest draws are kept. A row whose draw is NaN is not used.
_TEST = -1.0
_TRAIN = 1.0
_LEFT_OUT = np.nan
# Later copies of a test row are left out. To find them, a stream remembers this many test rows.
_REMEMBERED_ROWS = 1_000_000


class Stream:
    """A run's rows, read in batches by one of the processes (ranks) that train together.

    Each row gets a number, its "draw", which makes it a test, validation or training row (see the
    comment on `_TEST`). With `data.streaming`, a draw comes from a seeded random number, which is
    equal for copies of a text. Under torchrun without streaming, a first pass reads only the labels
    and the texts' hashes, and chooses draws that give the stratified split of a run in memory.
    Either way, the split is the same for any number of processes.
    """

    def __init__(
        self,
        data: DataSettings,
        options: ReadOptions,
        ranks: Ranks,
        slices: OtherColumns | None = None,
    ) -> None:
        self.data = data
        self.options = options
        self.ranks = ranks
        self._slices = slices or {}
        require_columns(data.test or data.train or SAMPLE_PATH, options, self._slices)
        self.checksum = 0
        self.validation: Corpus | None = None
        self._newsgroups = load_newsgroups(data.archive, data.strip) if data.newsgroups else None
        self._stratified = not data.streaming and bool(data.held_out_share or data.validation_size)
        self._files = find_files(data.train or SAMPLE_PATH)
        self._label_files = None
        if data.train_labels:
            self._label_files = find_label_files(data.train_labels, self._files)
        self._sizes = [file.stat().st_size if file.is_file() else 0 for file in self._files]
        if any(sizes != self._sizes for sizes in ranks.gather(self._sizes)):
            raise InputError(
                f"`train={data.train!r}` does not name the same files on every machine. "
                "Give each machine all the files; it reads only its share."
            )
        # With fewer files than processes, each process reads every file and keeps every nth row.
        self._whole_files = len(self._files) >= ranks.size
        self._form: LabelForm | None = None
        # For each label, the index of the first of this process's files in which it occurs.
        self._first_files: dict[str, int] = {}
        # After `training_batches`, the spelling that all ranks use for each label that it yielded.
        self.spellings: dict[str, str] = {}
        if len(self._files) > 1:
            # All files are checked, since a shard of multilabel data may have one label per row.
            firsts = (next(self._batches(number, 1), None) for number in self._own_files())
            forms = [first.form._replace(classes=()) for first in firsts if first and first.form]
            self._form = max(chain.from_iterable(ranks.gather(forms)), default=None)

    def training_batches(self) -> Iterator[Corpus]:
        """Yield this process's training rows, and collect the validation rows on the way.

        The attributes `validation`, `checksum` and `spellings` are final only once this iterator is
        exhausted.
        """
        held_out = Corpus([], [])
        draws = np.empty(0)
        copied: set[int] = set()
        file_keys = self._validation_file_keys()
        for batch, drawn in self._own_rows():
            self.checksum = checksum(batch, self.checksum)
            train = _select(batch, drawn >= _TRAIN)
            yield train
            if len(file_keys):
                copied.update(file_keys[is_copied(file_keys, self._keys(train))].tolist())
            chosen = (drawn >= 0) & (drawn < _TRAIN)
            held_out = concatenate([held_out, _select(batch, chosen)])
            draws = np.append(draws, drawn[chosen])
            if len(held_out) > 2 * MAX_VALIDATION_ROWS:
                kept = draws <= _validation_cutoff(draws)
                yield _select(held_out, ~kept)
                held_out = _select(held_out, kept)
                draws = draws[kept]
        kept = draws <= _validation_cutoff(np.concatenate(self.ranks.gather(draws)))
        yield _select(held_out, ~kept)
        spellings = self._agree_on_spellings()
        self.spellings = spellings.chosen
        held_out = spellings.respell(held_out)
        self.validation = read_held_out(
            self.data.validation, self.data.validation_labels, self.options, self._form
        )
        if self.data.validation_size:
            self.validation = concatenate(self.ranks.gather(_select(held_out, kept)))
            if not self.validation:
                raise InputError("No row was held out for validation. Raise `validation_size`.")
        if self.validation and self.data.group_duplicates:
            trained = np.fromiter(chain.from_iterable(self.ranks.gather(copied)), np.uint64)
            unique = unseen_mask(self._keys(self.validation), trained)
            self.validation = without_copies(self.validation, unique)
        if self.validation:
            self.checksum = checksum(self.validation, self.checksum)

    def test_batches(self, multilabel: bool) -> Iterator[Corpus]:
        """Yield every test row, without communicating with other ranks."""
        if self._newsgroups:
            yield self._newsgroups[1]
        elif self.data.test is not None:
            like = self._form or LabelForm(multilabel)
            yield from iter_test(self.data, self.options, like, self._slices)
        else:
            tested = np.zeros(0, np.uint64)
            for number in range(len(self._files)):
                for batch, drawn in self._batches_with_draws(number, self._slices):
                    batch = _select(batch, drawn < 0)
                    if self.data.group_duplicates:
                        keys = self._keys(batch)
                        batch = _select(batch, unseen_mask(keys, tested))
                        if len(tested) < _REMEMBERED_ROWS:
                            tested = np.sort(np.concatenate([tested, keys]), kind="stable")
                    yield batch

    def _keys(self, rows: Corpus) -> np.ndarray:
        return stream_keys(rows.texts, near=self.data.group_near_duplicates)

    def _agree_on_spellings(self) -> LabelSpellings:
        """Make all processes spell each label alike, if files have both "Spam" and "spam", say."""
        spellings = reconcile(self.ranks.gather(self._first_files), self.options.merge_labels)
        self._first_files = dict.fromkeys(spellings.classes, 0)
        if self._form:
            self._form = self._form._replace(classes=spellings.classes)
        return spellings

    def _batches_noting_labels(
        self, number: int, other: OtherColumns | None = None
    ) -> Iterator[Corpus]:
        """Yield a file's batches, and record its labels so that later files use their spellings."""
        for batch in self._batches(number, BATCH_ROWS, other):
            if batch.form:
                self._form = batch.form
                new_labels = batch.form.classes[len(self._first_files) :]
                self._first_files |= dict.fromkeys(new_labels, number)
            yield batch

    def _validation_file_keys(self) -> np.ndarray:
        """Hash the validation file's texts, so that copies can be found among the training rows."""
        path = self.data.validation
        labels = self.data.validation_labels
        if path is None or not self.data.group_duplicates:
            return np.zeros(0, np.uint64)
        with collecting_warnings(shown=False):
            return self._keys(read_corpus(path, self.options, training=False, labels=labels))

    def _own_rows(self) -> Iterator[tuple[Corpus, np.ndarray]]:
        """Yield this process's share of the rows in batches, each with its rows' draws."""
        if self._stratified:
            # This gathers from all ranks, so even a rank that has no rows must compute it.
            self._stratified_draws  # noqa: B018
        for number in self._own_files():
            for batch, drawn in self._batches_with_draws(number):
                if self._whole_files:
                    yield batch, drawn
                else:
                    rows = range(self.ranks.rank, len(batch), self.ranks.size)
                    yield batch.take(rows), drawn[rows]

    def _own_files(self) -> Iterable[int]:
        """Return the indices of the files that this process reads.

        To balance the work, each file, largest first, goes to the process with the fewest bytes.
        """
        if not self._whole_files:
            return range(len(self._files))
        sizes = [size + 1 for size in self._sizes]
        loads = [0] * self.ranks.size
        assigned = []
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[number]
            if rank == self.ranks.rank:
                assigned.append(number)
        return sorted(assigned)

    def _batches(
        self, number: int, size: int, other: OtherColumns | None = None
    ) -> Iterator[Corpus]:
        if self._newsgroups:
            yield self._newsgroups[0]
            return
        file = self._files[number]
        labels = self._label_files[number] if self._label_files else None
        try:
            yield from iter_corpus(
                file,
                self.options,
                training=True,
                batch_size=size,
                labels=labels,
                like=self._form,
                other=other,
            )
        except NoRowsError as error:
            if len(self._files) == 1:
                raise
            # Tools that write shards often leave some of them empty.
            if not isinstance(error, EmptyFileError):
                warn(str(error))

    def _batches_with_draws(
        self, number: int, other: OtherColumns | None = None
    ) -> Iterator[tuple[Corpus, np.ndarray]]:
        """Yield the batches of file `number`, each with its rows' draws, which decide the split."""
        random = np.random.default_rng([self.data.split_seed, number])
        test = self.data.held_out_share
        validation = self.data.validation_size
        start = 0
        for batch in self._batches_noting_labels(number, other):
            if self._stratified:
                drawn = self._stratified_draws[number][start : start + len(batch)]
            else:
                draws = random.random(len(batch))
                if self.data.group_duplicates and (test or validation):
                    draws = draws_by_key(self._keys(batch), self.data.split_seed, draws)
                beyond = (draws - test) / (1 - test)
                scaled = beyond / validation if validation else _TRAIN
                drawn = np.where(beyond < 0, _TEST, scaled)
            # Rows that were labelled for being hard would lower a test score, so they always train.
            yield batch, np.where(batch.hard, _TRAIN, drawn) if any(batch.hard) else drawn
            start += len(batch)

    @cached_property
    def _stratified_draws(self) -> list[np.ndarray]:
        """For each file, the draws that reproduce the stratified split of a run in memory."""

        def rows_of(number: int) -> list[tuple[Any, int]]:
            batches = self._batches_noting_labels(number)
            pairs = (zip(rows.labels, self._keys(rows).tolist(), strict=True) for rows in batches)
            return list(chain.from_iterable(pairs))

        reads = self._whole_files or self.ranks.rank == 0
        local_rows = {number: rows_of(number) for number in self._own_files() if reads}
        by_file = dict(
            sorted(item for share in self.ranks.gather(local_rows) for item in share.items())
        )
        labels: list[Any] = [label for column in by_file.values() for label, _ in column]
        labels = self._agree_on_spellings().respell(Corpus([""] * len(labels), labels)).labels
        keys = np.array([key for column in by_file.values() for _, key in column], np.uint64)
        draws = np.full(len(labels), _LEFT_OUT)
        rows = np.arange(len(labels))
        for share, draw in (self.data.held_out_share, _TEST), (self.data.validation_size, 0.0):
            if share:
                copies = keys[rows] if self.data.group_duplicates else None
                remaining = [labels[row] for row in rows]
                split = holdout(remaining, share, self.data.split_seed, copies=copies)
                draws[rows[split.held]] = draw
                rows = rows[split.train]
        draws[rows] = _TRAIN
        return np.split(draws, np.cumsum([len(column) for column in by_file.values()])[:-1])


def _validation_cutoff(draws: np.ndarray) -> float:
    """Return the largest draw to keep, so that at most `MAX_VALIDATION_ROWS` rows are held out."""
    if len(draws) <= MAX_VALIDATION_ROWS:
        return _TRAIN
    return float(np.partition(draws, MAX_VALIDATION_ROWS - 1)[MAX_VALIDATION_ROWS - 1])


def _select(corpus: Corpus, chosen: np.ndarray) -> Corpus:
    return corpus if chosen.all() else corpus.take(np.flatnonzero(chosen).tolist())
