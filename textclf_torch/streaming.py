"""Fitting from batches of text: for corpora larger than memory, and for one rank's share."""

import errno
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import scipy.sparse as sp

from textclf_torch.data import check_label_counts, limits
from textclf_torch.errors import InputError
from textclf_torch.features import TextVectorizer
from textclf_torch.fitting import Fitted, Oversight, Rows, Task
from textclf_torch.labels import LabelSet
from textclf_torch.models.linear import MAX_WEIGHTS, SparseLinear
from textclf_torch.objective.batches import Batch, BatchSource, MemorySource
from textclf_torch.objective.disk import ShuffledSource, SortedSource
from textclf_torch.ranks import Ranks
from textclf_torch.settings import Settings

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Shard:
    """This rank's rows as hashed counts, and what all ranks know of labels and frequencies."""

    def __init__(self, vectorizer: TextVectorizer, scratch: Path | None) -> None:
        if not vectorizer.n_buckets or vectorizer.select or vectorizer.reduce:
            raise InputError(
                "Streaming and several processes need features=hashed, with no selection or "
                "reduction."
            )
        self.vectorizer, self.scratch, self.ranks = vectorizer, scratch, Ranks.world()
        self._resources = ExitStack()
        self._kept: list[tuple[sp.csr_matrix, list[Any]]] = []
        self._spilled_at: list[int] = []
        self._own_rows = self._nonzeros = 0

    def __enter__(self) -> Self:
        if self.scratch is not None:
            self._spill = self._scratch_file()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # Closing writes what is buffered, which fails again on a full disk.
        with suppress(OSError):
            self._resources.close()
        if self.scratch and isinstance(error, OSError) and error.errno in _NO_ROOM:
            error.add_note(f"The counts go to {self.scratch}; data.scratch= names another folder.")

    def read(self, batches: Iterable[tuple[Any, Any]]) -> None:
        """Count every text once, then fit the IDF and the labels over all ranks."""
        frequencies = self.vectorizer.count([""]).document_frequencies() * 0
        seen: Counter[Any] = Counter()
        kinds: set[bool] = set()
        for texts, labels in batches:
            counts = self.vectorizer.count(texts)
            if getattr(labels, "ndim", 1) != 1:
                raise InputError("A stream takes a label or a list of labels a row, not a table.")
            labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
            if len(labels) != len(counts):
                raise InputError(f"A batch has {len(counts)} texts but {len(labels)} labels.")
            if not labels:
                continue
            multilabel = isinstance(labels[0], list | tuple | set | frozenset)
            kinds.add(multilabel)
            seen.update((label for row in labels for label in set(row)) if multilabel else labels)
            frequencies += counts.document_frequencies()
            self._keep(counts.matrix, labels)
            if len(seen) > limits.MAX_LABELS:
                # A column of ids would fill memory long before the end of the corpus.
                _check_labels(seen, self._own_rows, multilabel)

        self.n_rows = sum(self.ranks.gather(self._own_rows))
        seen = sum(self.ranks.gather(seen), Counter())
        kinds = kinds.union(*self.ranks.gather(kinds))
        if len(kinds) > 1:
            raise InputError(
                "Some batches have lists of labels and some do not. Give lists in all."
            )
        multilabel = any(kinds)
        self.labels = LabelSet.from_values(seen, "lists" if multilabel else "single")
        self.support = np.array([seen[label] for label in self.labels.classes.tolist()])
        _check_labels(seen, self.n_rows, multilabel)
        self.vectorizer.fit_document_frequencies(self.ranks.sum_array(frequencies), self.n_rows)

    def fit(self, settings: Settings, oversight: Oversight) -> Fitted:
        task = Task(settings, self.labels)
        if settings.lazy and self.ranks.size > 1:
            raise InputError("optimizer.lazy=true works in one process only. Remove it.")
        if (n_features := self.vectorizer.n_features_) * task.n_outputs > MAX_WEIGHTS:
            raise InputError(
                f"{n_features:,} features x {task.n_outputs:,} labels is past the limit of "
                f"{MAX_WEIGHTS:,} weights. Lower features.n_buckets."
            )
        linear = SparseLinear(n_features, task.n_outputs, task.device)
        weights = task.class_weights(self.support.astype(np.float64), float(self.n_rows))

        def batch(matrix: sp.csr_matrix, targets: np.ndarray) -> Batch:
            return task.batch(Rows(matrix, targets, np.ones(len(targets))), weights)

        source: BatchSource
        if self.scratch is None:
            matrices, targets = zip(*self._weighted(), strict=True)
            whole = batch(sp.vstack(matrices, format="csr"), np.concatenate(targets))
            del matrices
            source = MemorySource(whole, self.n_rows, self.ranks)
        else:
            on_disk = self._scratch_file(), batch, self.n_rows, task.n_outputs, self.ranks
            if settings.optimizer in ("sgd", "adam") or task.device.type != "cpu":
                source = ShuffledSource(*on_disk)
                source.write(self._weighted(), self._own_rows, self._nonzeros, settings.seed)
            else:
                source = SortedSource(*on_disk)
                source.write(self._weighted())
        return task.train(linear, source, weights, self.support, oversight)

    def _scratch_file(self) -> IO[bytes]:
        # A file with no name is gone with the process, however that ends.
        return self._resources.enter_context(tempfile.TemporaryFile(dir=self.scratch))

    def _keep(self, matrix: sp.csr_matrix, labels: list[Any]) -> None:
        self._own_rows += len(labels)
        self._nonzeros += matrix.nnz
        if self.scratch is None:
            self._kept.append((matrix, labels))
        else:
            self._spilled_at.append(self._spill.tell())
            # Only this process can reach the file, so what it unpickles is what it wrote.
            pickle.dump((matrix, labels), self._spill, pickle.HIGHEST_PROTOCOL)

    def _weighted(self) -> Iterator[tuple[sp.csr_matrix, np.ndarray]]:
        """Yield the kept counts as features and targets, after a batch with no rows."""
        yield sp.csr_matrix((0, self.vectorizer.n_features_), dtype="f"), self.labels.encode([])
        for counts, labels in self._released():
            yield self.vectorizer.transform_counts(counts), self.labels.encode(labels)

    def _released(self) -> Iterator[tuple[sp.csr_matrix, list[Any]]]:
        """Yield the kept batches, each giving up its memory or disk space as it goes."""
        while self._kept:
            yield self._kept.pop(0)
        for position in reversed(self._spilled_at):
            self._spill.seek(position)
            yield pickle.load(self._spill)
            self._spill.truncate(position)


def _check_labels(seen: Counter[Any], n_rows: int, multilabel: bool) -> None:
    check_label_counts({str(label): n for label, n in seen.items()}, n_rows, multilabel=multilabel)
