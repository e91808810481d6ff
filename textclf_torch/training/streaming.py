"""Fit from batches of text, for corpora larger than memory and for training on several ranks."""

import errno
import pickle
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch

from textclf_torch._core import limits
from textclf_torch._core.copies import draws_by_key
from textclf_torch._core.device import CPU, resolve_device
from textclf_torch._core.gpu_failures import with_cpu_fallback
from textclf_torch._core.labels import LabelSet, form_of, label_rows, label_values
from textclf_torch._core.ranks import Ranks
from textclf_torch._kernels.block_matrix import BlockMatrix
from textclf_torch._kernels.threads import thread_count
from textclf_torch.data.checks import check_label_counts
from textclf_torch.data.copies import stream_keys
from textclf_torch.errors import ConvergenceWarning, InputError
from textclf_torch.features.base import Inputs, as_texts
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.counts import Counts, restore_counts
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import ngrams_of
from textclf_torch.settings.fit import TextSettings, loosened, takes_minibatches
from textclf_torch.settings.solver_choice import Storage, choose_solver
from textclf_torch.solvers.fits import Fit, Solution, Targets, class_weights_for, loss_for
from textclf_torch.solvers.linear import SparseLinear, check_size
from textclf_torch.solvers.objective.batches import Batch, BatchSource, MemorySource
from textclf_torch.solvers.objective.disk_batches import ShuffledSource, SortedSource
from textclf_torch.solvers.objective.objective import Objective
from textclf_torch.solvers.objective.penalty import Penalty
from textclf_torch.solvers.sequential import minimise
from textclf_torch.solvers.solve import explain_fit_out_of_memory
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks, Validator
from textclf_torch.training.device_choice import FitSize, choose_device
from textclf_torch.training.rows import LabelledRows
from textclf_torch.training.thresholds import HeldOut
from textclf_torch.training.validation import validator

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


# To tune thresholds, a stream holds out this share of its rows, up to these limits.
_TUNING_SHARE, _MAX_TUNING_ROWS, _MAX_TUNING_SCORES = 0.2, 20_000, 20_000_000


class _StoredBatch(NamedTuple):
    """Some rows' raw counts and labels. `draws` has a number from 0 to 1, which copies share."""

    counts: sp.csr_matrix
    labels: list[Any]
    draws: np.ndarray

    def take(self, rows: np.ndarray) -> "_StoredBatch":
        return _StoredBatch(self.counts[rows], [self.labels[row] for row in rows], self.draws[rows])


class Shard:
    """This rank's rows as hashed counts, with the labels and term frequencies of all ranks."""

    def __init__(self, settings: TextSettings, scratch: Path | None) -> None:
        self.settings, self.features = settings, ngrams_of(settings, streamed=True)
        self.scratch, self.ranks = scratch, Ranks.world()
        self.storage: Storage = "disk" if scratch else "ranks" if self.ranks.size > 1 else "memory"
        self._resources = ExitStack()
        self._in_memory: list[_StoredBatch] = []
        self._spilled_at: list[int] = []
        self._local_rows = self._nonzeros = 0
        self._on_disk: ShuffledSource | SortedSource | None = None

    def __enter__(self) -> Self:
        if self.scratch is not None:
            self._spill = self._scratch_file()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # Closing writes what is buffered, which fails again on a full disk.
        with suppress(OSError):
            self._resources.close()
        if self.scratch and isinstance(error, OSError) and error.errno in _NO_ROOM:
            error.add_note(f"The counts go to {self.scratch}; `scratch=DIR` moves them.")

    def read(
        self, batches: Iterable[tuple[Any, Any]], spellings: Callable[[], Mapping[Any, Any]] = dict
    ) -> None:
        """Count every text once, then fit the IDF and the labels over all ranks."""
        frequencies = ngrams.count(self.features, [""]).document_frequencies() * 0
        seen: Counter[Any] = Counter()
        has_lists: set[bool] = set()
        for stored, batch_frequencies in self._counted(batches):
            matrix, labels, _ = stored
            form = form_of(labels)
            if form == "matrix":
                raise InputError("A stream takes a label or list of labels per row, not a table.")
            if len(labels) != matrix.shape[0]:
                raise InputError(f"A batch has {matrix.shape[0]} texts but {len(labels)} labels.")
            if not len(labels):
                continue
            has_lists.add(multilabel := form == "lists")
            try:
                seen.update(label_values(labels, form))
            except TypeError:
                raise InputError("Some rows have a list of labels and some do not.") from None
            frequencies += batch_frequencies
            self._store(stored)
            if len(seen) > limits.MAX_LABELS:
                # A column of ids would fill memory long before the end of the corpus.
                _check_labels(seen, self._local_rows, multilabel)

        self.n_rows = sum(self.ranks.gather(self._local_rows))
        shared = spellings()
        own_spelling = {shared.get(label, label): label for label in seen}
        seen = Counter({label: seen[own] for label, own in own_spelling.items()})
        seen = sum(self.ranks.gather(seen), Counter())
        has_lists = has_lists.union(*self.ranks.gather(has_lists))
        if len(has_lists) > 1:
            raise InputError("Some batches have lists of labels and some do not. Use lists in all.")
        multilabel = any(has_lists)
        self.labels = LabelSet.from_values(seen, "lists" if multilabel else "single")
        # The stored batches still have this rank's spellings.
        own = [own_spelling.get(label, label) for label in self.labels.classes.tolist()]
        self._stored_labels = LabelSet.from_classes(own, self.labels.form)
        self.support = np.array([seen[label] for label in self.labels.classes.tolist()])
        _check_labels(seen, self.n_rows, multilabel)
        self.frequencies = self.ranks.sum_array(frequencies)
        self.featurizer = ngrams.fit_document_frequencies(
            self.frequencies, self.n_rows, self.features
        )

    def held_out_probabilities(self) -> HeldOut | None:
        """Fit a rough model without some of the rows, and return its probabilities for those.

        They tune the thresholds, so that the final model can train on every row. Call this before
        `fit`, which uses up the stored batches. The result is None if the rows are too few.
        """
        most = min(_MAX_TUNING_ROWS, _MAX_TUNING_SCORES // len(self.labels))
        share, held = min(_TUNING_SHARE, most / self.n_rows), []
        with Shard(loosened(self.settings), self.scratch) as trial:
            for batch in self._batches():
                trial._store(batch.take(np.flatnonzero(batch.draws >= share)))
                held.append(batch.take(np.flatnonzero(batch.draws < share)))
            empty = sp.csr_matrix((0, len(self.frequencies)), dtype=np.float32)
            inputs = self._inputs(sp.vstack([empty, *(batch.counts for batch in held)], "csr"))
            targets = self._stored_labels.encode([row for batch in held for row in batch.labels])
            trial.n_rows = sum(self.ranks.gather(trial._local_rows))
            if trial.n_rows in (0, self.n_rows):
                return None
            trial.labels, trial._stored_labels = self.labels, self._stored_labels
            trial.support = self.support - self.ranks.sum_array(targets.sum(0))
            in_held = self.ranks.sum_array(inputs.prepared["ngrams"].document_frequencies())
            trial.featurizer = ngrams.fit_document_frequencies(
                self.frequencies - in_held, trial.n_rows, self.features
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model = trial.fit(None, NO_CALLBACKS)
        draws = np.concatenate([np.zeros(0), *(batch.draws for batch in held)])
        own = draws, model.probabilities(inputs), targets
        draws, probabilities, targets = map(
            np.concatenate, zip(*self.ranks.gather(own), strict=True)
        )
        once = np.unique(draws, return_index=True)[1]
        return HeldOut(probabilities[once], targets[once], np.ones(len(once)))

    def fit(self, validation: LabelledRows | None, callbacks: Callbacks) -> Model:
        """Fit weights for the buckets that some text uses. The other buckets get zeros."""
        settings, n_outputs = self.settings, self.labels.n_outputs
        if settings.lazy and self.ranks.size > 1:
            raise InputError("`lazy=True` works in one process only. Remove it.")
        whole, checkpoints = self.featurizer, callbacks.checkpoints
        used = whole.idf != 0
        # Format 1 checkpoints may have a weight for every bucket.
        if not used.any() or (checkpoints and checkpoints.saved().n_features == len(used)):
            used[:] = True
        self._used = replace(whole, terms=whole.terms.subset(used), idf=whole.idf[used])
        nonzeros = sum(self.ranks.gather(self._nonzeros))
        work = FitSize(self.n_rows, int(used.sum()), nonzeros, n_outputs, self.storage)
        work = work._replace(share=self._local_rows / self.n_rows, buckets=len(used))
        check_size(len(used), n_outputs)

        def fit_on(device: torch.device) -> Model:
            with explain_fit_out_of_memory(work.features, n_outputs):
                validate = validator(settings, validation, [self._used], device)
                solution = self._solve(device, validate, callbacks)
                linear = SparseLinear(len(used), n_outputs, device)
                linear.table[torch.from_numpy(used).to(device)] = solution.linear.table
                linear.bias = solution.linear.bias
            return solution._replace(linear=linear).model(settings, [whole], self.labels)

        # One rank cannot start again while the others wait for its gradient.
        model = with_cpu_fallback(
            lambda: fit_on(choose_device(settings, work, self.ranks)),
            lambda: fit_on(CPU),
            allowed=settings.device == "auto" and self.ranks.size == 1,
        )
        model.details.n_rows, model.details.label_rows = self.n_rows, self.support.tolist()
        return model

    def _solve(
        self, device: torch.device, validate: Validator | None, callbacks: Callbacks
    ) -> Solution:
        settings, labels, on_gpu = self.settings, self.labels, device.type != "cpu"
        loss = loss_for(settings, labels, device)
        by_class = class_weights_for(settings, labels, self.support.astype(float), self.n_rows)

        def batch(matrix: sp.csr_matrix, targets: np.ndarray) -> Batch:
            features = BlockMatrix.of([matrix], device)
            shares = by_class.rows(targets, np.ones(len(targets))) / by_class.total
            return Targets(labels, targets, device).batch(features, loss, shares)

        source: BatchSource
        if self.scratch is None:
            source = MemorySource(batch(*self._joined), self.n_rows, self.ranks)
        elif self._on_disk:
            # The GPU has failed, and the CPU reads the chunks that were written for it.
            source = self._on_disk
            source.to_batch = batch
        else:
            on_disk = self._scratch_file(), batch, self.n_rows, labels.n_outputs, self.ranks
            if takes_minibatches(settings) or on_gpu:
                source = ShuffledSource(*on_disk)
                source.write(self._weighted(), self._local_rows, self._nonzeros, settings.seed)
            else:
                source = SortedSource(*on_disk)
                source.write(self._weighted())
            self._on_disk = source
        linear = SparseLinear(self._used.n_features, labels.n_outputs, device)
        penalty = Penalty.from_settings(settings, by_class.total)
        objective = Objective(loss, penalty, source, settings.bias)
        solver = choose_solver(settings, self.storage, on_gpu=on_gpu)
        # The source has already applied the row weights.
        fits = [Fit(settings, np.ones(0))]
        return next(minimise(linear, objective, by_class, fits, solver, validate, callbacks))

    @cached_property
    def _joined(self) -> tuple[sp.csr_matrix, np.ndarray]:
        """All of this rank's features and targets, kept on the host in case a GPU fails."""
        matrices, targets = zip(*self._weighted(), strict=True)
        return sp.vstack(matrices, format="csr"), np.concatenate(targets)

    def _counted(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[tuple[_StoredBatch, Any]]:
        """Yield each batch with its counts on the host, and its terms' document frequencies.

        Reading takes one core, so the next batch is read while this one is counted. A stream's
        size is not known yet, so a GPU counts only if it was asked for by name.
        """
        count_terms: Callable[[list[str]], Counts] = partial(ngrams.count, self.features)
        if str(self.settings.device).startswith("cuda"):
            from textclf_torch.features.device import counting

            device = resolve_device(str(self.settings.device))
            count_terms = partial(counting.count, self.features, device=device)

        def count(texts: list[str], labels: Any, draws: np.ndarray) -> tuple[_StoredBatch, Any]:
            counts = count_terms(texts)
            if form_of(labels) == "lists" and self.settings.group_duplicates:
                keys = stream_keys(texts, near=self.settings.group_near_duplicates)
                draws = draws_by_key(keys, self.settings.seed, draws)
            return _StoredBatch(counts.matrix, labels, draws), counts.document_frequencies()

        random = np.random.default_rng([self.settings.seed, self.ranks.rank])

        with ThreadPoolExecutor(1) as counter:
            jobs = []
            for texts, labels in batches:
                texts, labels = list(as_texts(texts)), label_rows(labels)[:]
                jobs.append(counter.submit(count, texts, labels, random.random(len(texts))))
                if len(jobs) == min(2, thread_count()):
                    yield jobs.pop(0).result()
            yield from (job.result() for job in jobs)

    def _scratch_file(self) -> IO[bytes]:
        # The file has no name, so it disappears even if the process is killed.
        return self._resources.enter_context(tempfile.TemporaryFile(dir=self.scratch))

    def _store(self, batch: _StoredBatch) -> None:
        self._local_rows += len(batch.labels)
        self._nonzeros += batch.counts.nnz
        if self.scratch is None:
            self._in_memory.append(batch)
        else:
            self._spilled_at.append(self._spill.tell())
            # Only this process can reach the file, so what it unpickles is what it wrote.
            pickle.dump(batch, self._spill, pickle.HIGHEST_PROTOCOL)

    def _weighted(self) -> Iterator[tuple[sp.csr_matrix, np.ndarray]]:
        """Yield the stored batches as features and targets. The first batch is always empty."""
        yield sp.csr_matrix((0, self._used.n_features), dtype="f"), self.labels.encode([])
        for matrix, labels, _ in self._pop_batches():
            yield self._used.term_matrix(self._inputs(matrix)), self._stored_labels.encode(labels)

    def _inputs(self, matrix: sp.csr_matrix) -> Inputs:
        counts = restore_counts(matrix, self.featurizer.terms, self.features.counting())
        return Inputs(prepared={"ngrams": counts})

    def _batches(self) -> Iterator[_StoredBatch]:
        """Yield the stored batches, and keep them."""
        yield from self._in_memory
        for position in self._spilled_at:
            self._spill.seek(position)
            yield pickle.load(self._spill)

    def _pop_batches(self) -> Iterator[_StoredBatch]:
        """Yield the stored batches, and free the memory or disk space of each in turn."""
        while self._in_memory:
            yield self._in_memory.pop(0)
        for position in reversed(self._spilled_at):
            self._spill.seek(position)
            yield pickle.load(self._spill)
            self._spill.truncate(position)


def _check_labels(seen: Counter[Any], n_rows: int, multilabel: bool) -> None:
    check_label_counts({str(label): n for label, n in seen.items()}, n_rows, multilabel=multilabel)
