"""Score a model on batches of test rows, in one pass that also writes predictions.csv.

`Scorer` makes that pass. It keeps the rows for scoring the slices, and gives each batch to the
helpers in threshold_counts.py and mistakes.py, which collect what the report shows.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from textclf_torch._core.copies import text_hash
from textclf_torch._core.formatting import warn
from textclf_torch.data import Corpus
from textclf_torch.data.copies import copy_keys, split_by_cells, stream_keys
from textclf_torch.data.corpus import concatenate
from textclf_torch.data.predictions import write_predictions
from textclf_torch.data.vote_counts import shares_in
from textclf_torch.evaluation import Accumulator, Evaluation, encode, evaluate
from textclf_torch.evaluation.coverage import apply_min_confidence
from textclf_torch.evaluation.formatting import unseen_note
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.evaluation.slices import text_lengths
from textclf_torch.evaluation.task_scores import (
    with_level_scores,
    with_ordinal_scores,
    with_vote_scores,
)
from textclf_torch.evaluation.units import StreamedCopies, Units
from textclf_torch.features.base import Inputs
from textclf_torch.model.decision import Predictions
from textclf_torch.model.model import Model
from textclf_torch.runs.results.mistakes import ConfusedRows, WorstMistakes
from textclf_torch.runs.results.threshold_counts import ThresholdCounts
from textclf_torch.runs.rows.dataset import require_task
from textclf_torch.runs.rows.history import columns_hashes
from textclf_torch.settings.command_settings import TEXT_LENGTH, ScoringSettings, slice_columns
from textclf_torch.settings.data import DataSettings

# The rows that are kept for scoring slices move from memory to a temporary file beyond this size.
_SLICE_BYTES = 2**24


class Scorer:
    """Predicts the test rows batch by batch, and makes their `Evaluation`.

    With `data.streaming`, only running totals are kept, so memory does not grow with the rows, and
    scores such as ROC AUC are estimated from histograms. Otherwise all predictions are kept.

    After `run`, `mistakes`, `confused_rows` and `thresholds` hold what the report needs, and
    `positions_checksum` is a checksum of the test rows' positions in their files.
    """

    def __init__(self, model: Model, scoring: ScoringSettings, data: DataSettings) -> None:
        self.model, self.names = model, model.labels.names
        self.mistakes = WorstMistakes(model, scoring.mistakes)
        self.confused_rows = ConfusedRows(model)
        self._quotes_texts = scoring.mistakes > 0
        self.thresholds = ThresholdCounts(model)
        self.positions_checksum = 0
        self.without_copies: Evaluation | None = None
        self._data = data
        self._bootstrap = Bootstrap(**scoring.arguments)
        self._slices = (
            [] if scoring.slices is None else [*slice_columns(scoring.slices), TEXT_LENGTH]
        )
        self._options: dict[str, Any] = scoring.arguments | {
            "beta": scoring.beta,
            "positive": model.positive,
            "min_confidence": model.decision.min_confidence,
            "out_of_scope": model.settings.out_of_scope,
        }
        # With streaming: the running totals.
        self._accumulator = Accumulator(self.names, **self._options) if data.streaming else None
        self._streamed_copies = StreamedCopies(model.decision.min_confidence)
        # Without streaming: each row's true label and prediction, and each batch's probabilities.
        self._gold: list[Any] = []
        self._predicted: list[Any] = []
        self._probabilities: list[np.ndarray] = []
        # Without streaming: each row's value of `data.group`, and a key that it shares with copies.
        self._groups: list[str] | None = None
        self._copies: np.ndarray | None = None
        # With `votes`: each class's share of each row's votes.
        self._shares: np.ndarray | None = None
        # If the labels have levels: each row's answer, which may be a parent.
        self._answers: list[str | None] = []

    def run(
        self, batches: Iterable[tuple[Corpus, Inputs]], predictions: Path, copied: np.ndarray | None
    ) -> Evaluation:
        """Score all the batches, and write each row's prediction to the file `predictions`.

        `copied` marks the rows that are copies of training rows. If only some are, the other rows
        are also scored alone, and `without_copies` has that result.
        """
        units = None
        # These columns of predictions.csv let `compare` and `update` tell the rows apart.
        extra: dict[str, list[str]] = {}
        if self._accumulator is None:
            batches = list(batches)
            corpus = concatenate(part for part, _ in batches)
            units, unit_names = self._find_units(corpus)
            hashes = columns_hashes(corpus, list(self.model.other_columns))
            extra = {"group": unit_names or [], "id": corpus.ids, "columns_hash": hashes}
            extra = {name: cells for name, cells in extra.items() if cells}
            self._shares = shares_in(corpus, self.names)
        with SpooledTemporaryFile(_SLICE_BYTES, "w+", dir=str(predictions.parent)) as file:
            sliced = _SliceRows(file)
            rows = self._predict(batches, sliced, extra)
            write_predictions(predictions, rows, list(extra), self._slices)
            if self._accumulator is None:
                with ThreadPoolExecutor(1) as thread:
                    job = None
                    if copied is not None and copied.any() and not copied.all():
                        job = thread.submit(self._evaluation, ~copied)
                    evaluation = self._evaluation()
                self.without_copies = job.result() if job else None
            else:
                evaluation = self._accumulator.result()
                evaluation = self._streamed_copies.with_intervals(evaluation, self._bootstrap)
            if self._slices:
                evaluation = sliced.score(evaluation, units, self.model.target_metric)
        if unseen := evaluation.per_class[len(self.names) :]:
            warn(unseen_note([label.name for label in unseen]))
        return evaluation

    def _evaluation(self, rows: np.ndarray | slice = slice(None)) -> Evaluation:
        """Score the rows that `rows` selects. Only for all rows does each label get intervals."""
        probabilities = np.concatenate(self._probabilities)[rows]
        encoded = encode(self._gold, self._predicted, self.names)
        groups = None if self._groups is None else np.array(self._groups, object)[rows]
        copies = None if self._copies is None else self._copies[rows]
        units = Units.of(len(probabilities), groups, copies)
        evaluation = evaluate(
            encoded.gold[rows],
            encoded.predicted[rows],
            encoded.names,
            probabilities,
            groups=None if units.are_rows else units,
            label_intervals=isinstance(rows, slice),
            **self._options,
        )
        if self._shares is not None:
            evaluation = with_vote_scores(evaluation, self._shares[rows], probabilities, units)
        if self.model.labels.ordered:
            least = self.model.decision.min_confidence
            given = apply_min_confidence(encoded.predicted[rows], probabilities, least)
            evaluation = with_ordinal_scores(
                evaluation, encoded.gold[rows], given, len(self.names), units
            )
        if separator := self.model.settings.level_separator:
            gold, answers = (
                np.array(part, object)[rows].tolist() for part in (self._gold, self._answers)
            )
            evaluation = with_level_scores(
                evaluation, gold, answers, self.model.level_names, separator, units
            )
        return evaluation

    def _find_units(self, rows: Corpus) -> tuple[Units | None, list[str] | None]:
        """Find the units, which are the sets of rows that the bootstrap resamples together.

        A unit is one group of `data.group`, or the copies of one text. Return the units (None if
        all rows are independent) and the name of each row's unit, for predictions.csv. That name is
        the row's group, or "copies of HASH" with the hash of the first copy's text.
        """
        self._groups = rows.columns.get(self._data.group or "")
        if self._data.group_duplicates:
            cells = [rows.columns[name] for name in self.model.other_columns if rows]
            self._copies = copy_keys(rows.texts, cells, near=self._data.group_near_duplicates)
        units = Units.of(len(rows), self._groups, self._copies)
        if units.kind != "copies":
            return None if units.are_rows else units, self._groups
        firsts = np.unique(units.numbers, return_index=True)[1].tolist()
        names = [f"copies of {self._hash_of(rows, row)}" for row in firsts]
        return units, [names[unit] if units.sizes[unit] > 1 else "" for unit in units.numbers]

    def _hash_of(self, rows: Corpus, row: int) -> str:
        cells = (rows.columns[name][row] for name in self.model.other_columns)
        return text_hash("\n".join([rows.texts[row], *cells]))

    def _predict(
        self,
        batches: Iterable[tuple[Corpus, Inputs]],
        sliced: "_SliceRows",
        extra: dict[str, list[str]],
    ) -> Iterator[tuple[Any, ...]]:
        """Predict and count each batch, and yield its rows of predictions.csv."""
        size, n_scored = self.model.batch_rows, 0
        for corpus, all_inputs in batches:
            positions = np.array(corpus.positions, "<i8").tobytes()
            self.positions_checksum = zlib.crc32(positions, self.positions_checksum)
            if corpus:
                require_task(corpus, self.model.labels.multilabel, "The test set")
            for start in range(0, len(corpus), size):
                part = slice(start, start + size)
                inputs = all_inputs.take(np.arange(start, min(start + size, len(corpus))))
                labels = corpus.labels[part]
                answers = self.model.predict(inputs)
                buckets = self._add(inputs, labels, answers)
                gold = encode(labels, answers.names, self.names).gold
                self.thresholds.update(gold, answers)
                self.mistakes.update(corpus, start, inputs, gold, answers)
                if self._quotes_texts:
                    self.confused_rows.update(corpus, start, gold, answers)

                confidence = answers.confidence.round(6).tolist()
                columns = [inputs.texts, labels, answers.served, confidence]
                columns += (cells[n_scored : n_scored + len(labels)] for cells in extra.values())
                if self._slices:
                    cells = {name: corpus.columns[name][part] for name in self._slices[:-1]}
                    cells[TEXT_LENGTH] = text_lengths(corpus.texts[part])
                    sliced.add(_SliceBatch(labels, answers.served, cells, buckets))
                    columns += cells.values()
                n_scored += len(labels)
                yield from zip(*columns, strict=True)

    def _add(self, inputs: Inputs, labels: list[Any], answers: Predictions) -> list[int]:
        """Keep a batch's predictions or, in a stream, add them to the running totals.

        A stream hashes its rows into buckets, so that all copies of a text share a bucket and are
        resampled together. Return each row's bucket, or [] if there are no buckets.
        """
        if self._accumulator is None:
            self._gold += labels
            self._predicted += answers.names
            if self.model.levels:
                self._answers += answers.answers()[0]
            self._probabilities.append(answers.probabilities)
            return []
        encoded = self._accumulator.update_labels(labels, answers.names, answers.probabilities)
        if not self._data.group_duplicates:
            return []
        keys = stream_keys(inputs.texts, near=self._data.group_near_duplicates)
        keys = split_by_cells(keys, (inputs.columns[name] for name in self.model.other_columns))
        return self._streamed_copies.add(keys, encoded, answers.probabilities).tolist()


class _SliceBatch(NamedTuple):
    """A batch's true labels, predictions, columns to slice by, and buckets from `Scorer._add`."""

    labels: list[Any]
    predicted: list[Any]
    columns: dict[str, list[str]]
    buckets: list[int]


class _SliceRows:
    """Keeps the test rows' labels and slice columns in a temporary file, and then scores slices.

    A slice is the rows that share a value of a column. The slices depend on all the values of the
    column, so they cannot be scored until the last batch has been seen.
    """

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def add(self, batch: _SliceBatch) -> None:
        self._file.write(json.dumps(batch) + "\n")

    def score(self, evaluation: Evaluation, units: Units | None, target: str | None) -> Evaluation:
        """Return `evaluation` with the scores of its slices added.

        `target` is the metric that the threshold was tuned for: "precision", "recall" or None.
        """
        from textclf_torch.evaluation.slices import Batch, with_slices

        def batches() -> Iterator[Batch]:
            # A unit may have rows in several batches, so with units all rows come as one batch.
            for batch in self._read() if units is None else [self._read_as_one()]:
                encoded = encode(batch.labels, batch.predicted, evaluation.names)
                yield encoded.gold, encoded.predicted, batch.columns

        if units is None and evaluation.groups:
            buckets = [bucket for batch in self._read() for bucket in batch.buckets]
            units = Units.of(evaluation.rows, buckets)
        return with_slices(evaluation, batches, units, target)

    def _read(self) -> Iterator[_SliceBatch]:
        self._file.seek(0)
        return (_SliceBatch(*json.loads(line)) for line in self._file)

    def _read_as_one(self) -> _SliceBatch:
        batches = list(self._read())
        return _SliceBatch(
            labels=list(chain.from_iterable(batch.labels for batch in batches)),
            predicted=list(chain.from_iterable(batch.predicted for batch in batches)),
            columns={
                name: list(chain.from_iterable(batch.columns[name] for batch in batches))
                for name in batches[0].columns
            },
            buckets=[],
        )
