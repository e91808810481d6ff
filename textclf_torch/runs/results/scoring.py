"""Score a model on batches of test rows, and write predictions.csv."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from textclf_torch._core.copies import text_hash
from textclf_torch._core.formatting import warn
from textclf_torch.data import Corpus
from textclf_torch.data.copies import copy_keys, split_by_cells, stream_keys
from textclf_torch.data.corpus import concatenate
from textclf_torch.data.predictions import write_predictions
from textclf_torch.evaluation import Accumulator, Evaluation, encode, evaluate
from textclf_torch.evaluation.formatting import unseen_note
from textclf_torch.evaluation.intervals import Bootstrap
from textclf_torch.evaluation.slicing import text_lengths
from textclf_torch.evaluation.unit_totals import StreamedCopies
from textclf_torch.evaluation.units import Units
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.runs.results.mistakes import WorstMistakes
from textclf_torch.runs.results.slices import SliceRows
from textclf_torch.runs.rows.dataset import require_task
from textclf_torch.settings.command_settings import TEXT_LENGTH, ScoringSettings, slice_columns
from textclf_torch.settings.data import DataSettings

# Beyond this size, the rows that wait for their slices go to a file in the run's folder.
_SLICE_BYTES = 2**24


class Scorer:
    """With `data.streaming`, memory does not grow with the rows, and curves are finely binned."""

    def __init__(self, model: Model, scoring: ScoringSettings, data: DataSettings) -> None:
        self._data, self._bootstrap = data, Bootstrap(**scoring.arguments)
        self._slices = (
            [] if scoring.slices is None else [*slice_columns(scoring.slices), TEXT_LENGTH]
        )
        self.positions = 0  # A checksum of the rows' positions in their files.
        self.model, self.names = model, model.labels.names
        self._options: dict[str, Any] = scoring.arguments | {
            "beta": scoring.beta,
            "positive": model.positive,
            "min_confidence": model.decision.min_confidence,
            "out_of_scope": model.settings.out_of_scope,
        }
        self._accumulator = Accumulator(self.names, **self._options) if data.streaming else None
        self._streamed_copies = StreamedCopies(model.decision.min_confidence)
        self._batches: list[tuple[Any, Any, np.ndarray]] = []
        # In memory, the rows may have cells of `data.group`, and keys that their copies share.
        self._groups: list[str] | None = None
        self._copies: np.ndarray | None = None
        self.worst = WorstMistakes(model, scoring.mistakes)

    def run(self, batches: Iterable[tuple[Corpus, Inputs]], predictions: Path) -> Evaluation:
        units, unit_names = None, None
        if self._accumulator is None:
            batches = list(batches)
            units, unit_names = self._find_units(concatenate(part for part, _ in batches))
        with SpooledTemporaryFile(_SLICE_BYTES, "w+", dir=str(predictions.parent)) as file:
            sliced = SliceRows(file)
            rows = self._predict(batches, sliced, unit_names)
            write_predictions(predictions, rows, unit_names is not None, self._slices)
            if self._accumulator is None:
                evaluation = self.evaluation()
            else:
                evaluation = self._accumulator.result()
                evaluation = self._streamed_copies.with_intervals(evaluation, self._bootstrap)
            if self._slices:
                evaluation = sliced.score(evaluation, units, self.model.target_metric)
        if unseen := evaluation.per_class[len(self.names) :]:
            warn(unseen_note([label.name for label in unseen]))
        return evaluation

    def evaluation(self, rows: np.ndarray | slice = slice(None)) -> Evaluation:
        """Return the scores of the selected test rows. This needs `run` without streaming."""
        gold, predicted = ([row for part in self._batches for row in part[i]] for i in (0, 1))
        probabilities = np.concatenate([part[2] for part in self._batches])[rows]
        encoded = encode(gold, predicted, self.names)
        groups = None if self._groups is None else np.array(self._groups, object)[rows]
        copies = None if self._copies is None else self._copies[rows]
        units = Units.of(len(probabilities), groups, copies)
        return evaluate(
            encoded.gold[rows],
            encoded.predicted[rows],
            encoded.names,
            probabilities,
            groups=None if units.are_rows else units,
            **self._options,
        )

    def _find_units(self, rows: Corpus) -> tuple[Units | None, list[str] | None]:
        """Return the units and each row's name for its unit, unless the rows are independent.

        Copies are named by the hash of the first one's text, which is the same in any run.
        """
        self._groups = rows.columns.get(self._data.group or "")
        if self._data.group_duplicates:
            cells = [rows.columns[name] for name in self.model.other_columns if rows]
            self._copies = copy_keys(rows.texts, cells, near=self._data.group_near_duplicates)
        units = Units.of(len(rows), self._groups, self._copies)
        if units.kind != "copies":
            return None if units.are_rows else units, self._groups
        firsts = np.unique(units.numbers, return_index=True)[1].tolist()
        names = [f"copies of {self._name_of(rows, row)}" for row in firsts]
        return units, [names[unit] if units.sizes[unit] > 1 else "" for unit in units.numbers]

    def _name_of(self, rows: Corpus, row: int) -> str:
        cells = (rows.columns[name][row] for name in self.model.other_columns)
        return text_hash("\n".join([rows.texts[row], *cells]))

    def _predict(
        self,
        batches: Iterable[tuple[Corpus, Inputs]],
        sliced: SliceRows,
        unit_names: list[str] | None,
    ) -> Iterator[tuple[Any, ...]]:
        size, n_scored = self.model.batch_rows, 0
        for corpus, all_inputs in batches:
            self.positions = zlib.crc32(np.array(corpus.positions, "<i8").tobytes(), self.positions)
            if corpus:
                require_task(corpus, self.model.labels.multilabel, "The test set")
            for start in range(0, len(corpus), size):
                part = slice(start, start + size)
                inputs = all_inputs.take(np.arange(start, min(start + size, len(corpus))))
                labels, answers = corpus.labels[part], self.model.predict(inputs)
                buckets = self._add(inputs, labels, answers.names, answers.probabilities)
                self.worst.update(corpus, start, inputs, answers)
                confidence = answers.confidence.round(6).tolist()
                columns = [unit_names[n_scored : n_scored + len(labels)]] if unit_names else []
                n_scored += len(labels)
                if self._slices:
                    cells = {name: corpus.columns[name][part] for name in self._slices[:-1]}
                    cells[TEXT_LENGTH] = text_lengths(corpus.texts[part])
                    sliced.add(labels, answers.served, cells, buckets)
                    columns += cells.values()
                row = inputs.texts, labels, answers.served, confidence, *columns
                yield from zip(*row, strict=True)

    def _add(
        self, inputs: Inputs, labels: Any, predicted: Any, probabilities: np.ndarray
    ) -> list[int]:
        """Count a batch's answers. In a stream, return the bucket that has each row's copies."""
        if self._accumulator is None:
            self._batches.append((labels, predicted, probabilities))
            return []
        encoded = self._accumulator.update_labels(labels, predicted, probabilities)
        if not self._data.group_duplicates:
            return []
        keys = stream_keys(inputs.texts, near=self._data.group_near_duplicates)
        keys = split_by_cells(keys, (inputs.columns[name] for name in self.model.other_columns))
        return self._streamed_copies.add(keys, encoded, probabilities).tolist()
