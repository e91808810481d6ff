"""Train from batches of texts, for corpora larger than memory and for distributed training.

Each text is read and counted once, into hashed n-gram counts that are kept in memory or in a
temporary file. When the last batch has been read, the IDF is known, and the solver trains on the
stored counts. With torch.distributed, each process (rank) stores its own rows.
"""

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
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
import torch

from textclf_torch._core import limits
from textclf_torch._core.copies import draws_by_key
from textclf_torch._core.device import CPU, Ranks, resolve_device
from textclf_torch._core.failures import with_cpu_fallback
from textclf_torch._core.labels import LabelSet, form_of, label_rows, label_values
from textclf_torch._kernels.threads import thread_count
from textclf_torch.data.checks import check_label_counts
from textclf_torch.data.copies import stream_keys
from textclf_torch.errors import ConvergenceWarning, InputError
from textclf_torch.features.base import Featurizer, Inputs, as_texts
from textclf_torch.features.ngrams import featurizer as ngrams
from textclf_torch.features.ngrams.counts import Counts, restore_counts
from textclf_torch.model.model import Model
from textclf_torch.settings.checks import ngrams_of
from textclf_torch.settings.fit import TextSettings, loosened, takes_minibatches
from textclf_torch.solvers.fits import (
    Fit,
    StreamedRows,
    Targets,
)
from textclf_torch.solvers.linear import SparseLinear, check_size
from textclf_torch.solvers.objective.batches import BatchMaker, BatchSource, MemorySource
from textclf_torch.solvers.objective.disk_batches import ShuffledSource, SortedSource
from textclf_torch.solvers.solve import explain_fit_out_of_memory, solve
from textclf_torch.solvers.trainer import NO_CALLBACKS, Callbacks, Validator
from textclf_torch.training.device_choice import FitSize, choose_device
from textclf_torch.training.plan import FitPlan
from textclf_torch.training.thresholds import HeldOut

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# To tune thresholds, a stream holds out this share of its rows, up to the two limits.
_TUNING_SHARE = 0.2
_MAX_TUNING_ROWS = 20_000
_MAX_TUNING_SCORES = 20_000_000
_SAMPLED_BATCHES = 8
# A function that prepares the validation rows, given the featurizers and the device of the fit.
_ValidatorMaker = Callable[[list[Featurizer], torch.device], Validator | None]


class _StoredBatch(NamedTuple):
    """One batch's raw term counts and labels.

    `draws` has a random number from 0 to 1 for each row, which decides whether the row is held out
    to tune thresholds. Copies of a text have the same number.
    """

    counts: sp.csr_matrix
    labels: list[Any]
    draws: np.ndarray

    def take(self, rows: np.ndarray) -> "_StoredBatch":
        return _StoredBatch(self.counts[rows], [self.labels[row] for row in rows], self.draws[rows])


class Shard:
    """One process's part of a streamed training set, stored as hashed term counts.

    Use it as a context manager: call `read`, then `fit`. After `read`, the attributes `labels`,
    `n_rows`, `support` and `frequencies` describe the rows of all processes together. The counts
    are kept in a temporary file in the folder `scratch`, or in memory if that is None.
    """

    def __init__(self, plan: FitPlan, scratch: Path | None) -> None:
        assert isinstance(plan.settings, TextSettings)
        self.plan = plan
        self.settings = plan.settings
        self.features = ngrams_of(plan.settings, streamed=True)
        self.scratch = scratch
        self.ranks = Ranks.world()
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
            error.add_note(
                f"Streaming writes its term counts to {self.scratch}. To use another disk, set "
                "`scratch=DIR`."
            )

    def read(
        self, batches: Iterable[tuple[Any, Any]], spellings: Callable[[], Mapping[Any, Any]] = dict
    ) -> None:
        """Count and store every batch, then agree on the labels and IDF with other processes."""
        frequencies = ngrams.count(self.features, [""]).document_frequencies() * 0
        seen: Counter[Any] = Counter()
        has_lists: set[bool] = set()
        for stored, batch_frequencies in self._counted(batches):
            matrix, labels, _ = stored
            form = form_of(labels)
            if form == "matrix":
                raise InputError(
                    "A stream takes a label or a list of labels for each row, and not a table of "
                    "0/1 columns."
                )
            if len(labels) != matrix.shape[0]:
                raise InputError(f"A batch has {matrix.shape[0]} texts but {len(labels)} labels.")
            if not len(labels):
                continue
            multilabel = form == "lists"
            has_lists.add(multilabel)
            try:
                seen.update(label_values(labels, form))
            except TypeError:
                raise InputError(
                    "Some rows have a list of labels and some do not. Use a list in every row."
                ) from None
            frequencies += batch_frequencies
            self._store(stored)
            if len(seen) > limits.MAX_LABELS:
                # The label column may really hold ids. Refuse it before they fill the memory.
                _check_labels(seen, self._local_rows, multilabel)

        self.n_rows = sum(self.ranks.gather(self._local_rows))
        agreed = spellings()
        local_spelling = {agreed.get(label, label): label for label in seen}
        seen = Counter({label: seen[local] for label, local in local_spelling.items()})
        seen = sum(self.ranks.gather(seen), Counter())
        has_lists = has_lists.union(*self.ranks.gather(has_lists))
        if len(has_lists) > 1:
            raise InputError("Some batches have lists of labels and some do not. Use lists in all.")
        multilabel = any(has_lists)
        self.labels = LabelSet.from_values(seen, "lists" if multilabel else "single")
        # The stored batches still have this rank's spellings.
        local = [local_spelling.get(label, label) for label in self.labels.classes.tolist()]
        self._stored_labels = LabelSet.from_classes(local, self.labels.form)
        self.support = np.array([seen[label] for label in self.labels.classes.tolist()])
        _check_labels(seen, self.n_rows, multilabel)
        self.frequencies = self.ranks.sum_array(frequencies)
        self.featurizer = ngrams.fit_document_frequencies(
            self.frequencies, self.n_rows, self.features
        )

    def held_out_probabilities(self) -> HeldOut | None:
        """Predict a random held-out sample, with a loosely converged model of the other rows.

        The result is for tuning thresholds, so that the final model can train on every row. It is
        None if there are too few rows to split. Call this before `fit`, which frees the batches.
        """
        max_rows = min(_MAX_TUNING_ROWS, _MAX_TUNING_SCORES // len(self.labels))
        share = min(_TUNING_SHARE, max_rows / self.n_rows)
        held = []
        with Shard(replace(self.plan, settings=loosened(self.settings)), self.scratch) as trial:
            for batch in self._batches():
                trial._store(batch.take(np.flatnonzero(batch.draws >= share)))
                held.append(batch.take(np.flatnonzero(batch.draws < share)))
            inputs = self._joined_inputs([batch.counts for batch in held])
            targets = self._stored_labels.encode([row for batch in held for row in batch.labels])
            trial.n_rows = sum(self.ranks.gather(trial._local_rows))
            if trial.n_rows in (0, self.n_rows):
                return None
            trial.labels = self.labels
            trial._stored_labels = self._stored_labels
            trial.support = self.support - self.ranks.sum_array(targets.sum(0))
            in_held = self.ranks.sum_array(inputs.prepared["ngrams"].document_frequencies())
            trial.featurizer = ngrams.fit_document_frequencies(
                self.frequencies - in_held, trial.n_rows, self.features
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model = trial.fit(NO_CALLBACKS)
        draws = np.concatenate([np.zeros(0), *(batch.draws for batch in held)])
        by_rank = self.ranks.gather((draws, model.probabilities(inputs), targets))
        draws, probabilities, targets = map(np.concatenate, zip(*by_rank, strict=True))
        # Copies of a text have the same draw, so this keeps one row for each text.
        distinct = np.unique(draws, return_index=True)[1]
        return HeldOut(probabilities[distinct], targets[distinct], np.ones(len(distinct)))

    def sample(self, n_rows: int) -> Inputs:
        """Return about `n_rows` random rows, the same ones in every process. Call before `fit`."""
        share = n_rows / self.n_rows
        random = np.random.default_rng([self.settings.seed, self.ranks.rank])
        # Reading every batch back from a disk would be slow, so a few of them are sampled.
        n_batches = len(self._in_memory) + len(self._spilled_at)
        stride = n_batches // _SAMPLED_BATCHES + 1
        parts = [
            batch.counts[random.random(len(batch.labels)) < share * stride]
            for batch in self._batches(stride)
        ]
        return self._joined_inputs(list(chain.from_iterable(self.ranks.gather(parts))))

    def fit(self, callbacks: Callbacks, make_validator: _ValidatorMaker | None = None) -> Model:
        """Fit a model to the stored batches, and free them.

        Only the hash buckets that occur in some text are trained. The others get weights of zero.
        """
        settings = self.settings
        n_outputs = self.labels.n_outputs
        featurizer = self.featurizer
        used = featurizer.idf != 0
        # A checkpoint of the first format may have a weight for every bucket.
        if not used.any() or callbacks.saved_fit.n_features == len(used):
            used[:] = True
        self._used = replace(
            featurizer, terms=featurizer.terms.subset(used), idf=featurizer.idf[used]
        )
        work = FitSize(
            rows=self.n_rows,
            features=int(used.sum()),
            values=sum(self.ranks.gather(self._nonzeros)),
            outputs=n_outputs,
            storage=self.plan.storage,
            share=self._local_rows / self.n_rows,
            buckets=len(used),
        )
        check_size(len(used), n_outputs)

        def fit_on(device: torch.device) -> Model:
            rows = StreamedRows(
                n_rows=self.n_rows,
                n_columns=work.features,
                support=self.support,
                storage=self.plan.storage,
                device=device,
                open=partial(self._open, device),
            )
            # The streamed rows carry their own targets and weights.
            targets = Targets(self.labels, self.labels.encode([]), device)
            fits = [Fit(settings, np.ones(0))]
            with explain_fit_out_of_memory(work.features, n_outputs):
                validate = make_validator([self._used], device) if make_validator else None
                (solution,) = solve(rows, targets, fits, None, validate, callbacks)
                linear = SparseLinear(len(used), n_outputs, device)
                linear.table[torch.from_numpy(used).to(device)] = solution.linear.table
                linear.bias = solution.linear.bias
            return solution._replace(linear=linear).model(settings, [featurizer], self.labels)

        # One process cannot start again on the CPU while the others wait for its gradient.
        model = with_cpu_fallback(
            lambda: fit_on(choose_device(settings, work, self.ranks)),
            lambda: fit_on(CPU),
            allowed=settings.device == "auto" and not self.plan.distributed,
        )
        model.details.n_rows = self.n_rows
        model.details.label_rows = self.support.tolist()
        return model

    def _open(self, device: torch.device, to_batch: BatchMaker) -> BatchSource:
        """Apply the IDF to the stored counts, and return them as the solver's `BatchSource`."""
        if self.plan.storage != "disk":
            return MemorySource(to_batch(*self._joined), self.n_rows, self.ranks)
        if self._on_disk:
            # The GPU has failed, and the CPU reads the chunks that were written for it.
            self._on_disk.to_batch = to_batch
            return self._on_disk
        file = self._scratch_file()
        n_outputs = self.labels.n_outputs
        source: ShuffledSource | SortedSource
        if takes_minibatches(self.settings) or device.type != "cpu":
            source = ShuffledSource(file, to_batch, self.n_rows, n_outputs, self.ranks)
            source.write(self._weighted(), self._local_rows, self._nonzeros, self.settings.seed)
        else:
            source = SortedSource(file, to_batch, self.n_rows, n_outputs, self.ranks)
            source.write(self._weighted())
        self._on_disk = source
        return source

    @cached_property
    def _joined(self) -> tuple[sp.csr_matrix, np.ndarray]:
        """All of this rank's features and targets, kept on the host in case a GPU fails."""
        matrices, targets = zip(*self._weighted(), strict=True)
        return sp.vstack(matrices, format="csr"), np.concatenate(targets)

    def _counted(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[tuple[_StoredBatch, Any]]:
        """Count each batch's terms. Yield the batch, in CPU memory, and its document frequencies.

        Reading takes only one core, so the next batch is read while this one is counted. The size
        of the stream is not known yet, so a GPU does the counting only if `device` names one.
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
                # These are copies, because the caller may reuse its lists for the next batch.
                texts = list(as_texts(texts))
                labels = label_rows(labels)[:]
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
        """Yield each stored batch as weighted features and encoded targets, and free its counts.

        The first piece is always empty, so that a process with no rows still has a piece to join.
        """
        yield sp.csr_matrix((0, self._used.n_features), dtype="f"), self.labels.encode([])
        for matrix, labels, _ in self._pop_batches():
            yield self._used.term_matrix(self._inputs(matrix)), self._stored_labels.encode(labels)

    def _inputs(self, matrix: sp.csr_matrix) -> Inputs:
        counts = restore_counts(matrix, self.featurizer.terms, self.features.counting())
        return Inputs(prepared={"ngrams": counts})

    def _joined_inputs(self, matrices: list[sp.csr_matrix]) -> Inputs:
        empty = sp.csr_matrix((0, len(self.frequencies)), dtype=np.float32)
        return self._inputs(sp.vstack([empty, *matrices], "csr"))

    def _batches(self, stride: int = 1) -> Iterator[_StoredBatch]:
        """Yield the stored batches, or one of every `stride`, and keep them."""
        yield from self._in_memory[::stride]
        for position in self._spilled_at[::stride]:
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
