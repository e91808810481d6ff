"""A run's rows in memory, read and counted once for all the jobs that share them."""

import time
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from textclf_torch import data as reading
from textclf_torch.cli.messages import collecting_warnings
from textclf_torch.cli.sections import Data
from textclf_torch.data import Corpus, LabelForm, ReadOptions
from textclf_torch.data.sources import Paths, name_of
from textclf_torch.errors import InputError
from textclf_torch.features import check_settings
from textclf_torch.phrasing import listing, shorten, warn

if TYPE_CHECKING:
    from textclf_torch.estimator import TextClassifier
    from textclf_torch.features import Counts

T = TypeVar("T")

# Corpora and count matrices that a sweep keeps at one time.
_KEPT = 20


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Corpus
    validation: Corpus | None
    test: Corpus | None
    overlap: int | None
    seconds: float

    @cached_property
    def checksum(self) -> int:
        total = checksum(self.train)
        return total if self.validation is None else checksum(self.validation, total)


class _Kept(NamedTuple):
    value: Any
    notes: list[str]


class Workspace:
    """Remembers what was read and counted, and the warnings that came with it.

    One that is `shared` by several jobs is worth counting the held-out texts in, too.
    """

    def __init__(self, *, shared: bool = False) -> None:
        self.shared = shared
        self._kept: dict[Hashable, _Kept] = {}

    def dataset(self, data: Data, options: ReadOptions) -> Dataset:
        started = time.perf_counter()
        unsplit = replace(data, test_size=Data.test_size, validation_size=None, split_seed=0)
        corpora = self._once(repr((unsplit, options, "read")), lambda: _read(data, options))
        return self._once(repr((data, options)), lambda: _split(data, *corpora, started))

    def counts(self, model: "TextClassifier", dataset: Dataset, part: str) -> "Counts":
        """Return the counts of a dataset's train, validation or test texts."""
        texts = getattr(dataset, part).texts
        given = model.features and check_settings(**model.features.get_params()).counting()
        return self._once((dataset, part, repr(given)), lambda: model.count(texts))

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        kept = self._kept.pop(key, None)
        if kept is None:
            if len(self._kept) >= _KEPT:
                del self._kept[next(iter(self._kept))]
            with collecting_warnings(shown=False) as notes:
                kept = _Kept(make(), notes)
        self._kept[key] = kept
        for note in kept.notes:
            warn(note)
        return kept.value  # type: ignore[no-any-return]


def checksum(corpus: Corpus, start: int = 0) -> int:
    for text in corpus.texts:
        start = zlib.crc32(text.encode("utf-8", "surrogatepass"), start)
    return zlib.crc32(ascii(corpus.labels).encode(), start)


def require_task(corpus: Corpus, multilabel: bool, name: str) -> Corpus:
    if corpus.multilabel != multilabel:
        has, wanted = ("one label", "lists of labels")[:: 1 if multilabel else -1]
        raise InputError(
            f"{name} has {has} in a row, but the model is for {wanted}. "
            "Check data.label, data.label_separator and data.multilabel."
        )
    return corpus


def read_held_out(
    path: Paths | None, labels: Paths | None, options: ReadOptions, like: LabelForm | None
) -> Corpus | None:
    if path is None:
        return None
    corpus = reading.read_corpus(path, options, training=False, labels=labels, like=like)
    return require_task(corpus, like is not None and like.multilabel, name_of(path))


def _read(data: Data, options: ReadOptions) -> tuple[Corpus, Corpus | None, Corpus | None]:
    test: Corpus | None
    if data.name == "newsgroups":
        train, test = reading.load_newsgroups(data.archive, data.strip)
    else:
        path = data.train or reading.SAMPLE_PATH
        train = reading.read_corpus(path, options, training=True, labels=data.train_labels)
        reading.check_training_labels(train)
        test = read_held_out(data.test, data.test_labels, options, train.form)
    return train, read_held_out(data.validation, data.validation_labels, options, train.form), test


def _label_names(corpus: Corpus) -> set[str]:
    labels: Any = corpus.labels
    return set(chain.from_iterable(labels) if corpus.multilabel else labels)


def _split(
    data: Data, train: Corpus, validation: Corpus | None, test: Corpus | None, started: float
) -> Dataset:
    if data.held_out_share:
        train, test = map(
            train.take, reading.holdout(train.labels, data.test_size, data.split_seed)
        )
    if data.validation_size:
        split = reading.holdout(train.labels, data.validation_size, data.split_seed)
        train, validation = map(train.take, split)
    if validation is not None and (unseen := _label_names(validation) - _label_names(train)):
        warn(
            "The validation rows have labels that are not in the training rows "
            f"({listing(sorted(map(shorten, unseen)), 5)}). They count as wrong."
        )
    overlap = None if test is None else reading.count_overlap(train, test)
    if test is not None and overlap:
        warn(
            f"{overlap:,} of the {len(test):,} test texts are also training texts, "
            "which can flatter the scores."
        )
    return Dataset(train, validation, test, overlap, time.perf_counter() - started)
