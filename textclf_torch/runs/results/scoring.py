"""Score a model on batches of test rows, and write predictions.csv."""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch.data import Corpus
from textclf_torch.data.predictions import write_predictions
from textclf_torch.evaluation import Accumulator, Evaluation, encode, evaluate
from textclf_torch.evaluation.formatting import unseen_note
from textclf_torch.evaluation.slicing import text_lengths
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.runs.results.mistakes import WorstMistakes
from textclf_torch.runs.results.slices import SliceRows
from textclf_torch.runs.rows.dataset import require_task
from textclf_torch.settings.command_settings import TEXT_LENGTH, ScoringSettings, slice_columns

# Beyond this size, the rows that wait for their slices go to a file in the run's folder.
_SLICE_BYTES = 2**24


class Scorer:
    """With `streaming`, memory does not grow with the rows, and the curves are finely binned."""

    def __init__(
        self, model: Model, scoring: ScoringSettings, *, streaming: bool, group: str | None = None
    ) -> None:
        self._group = group
        self._groups: list[str] = []
        self._slices = (
            [] if scoring.slices is None else [*slice_columns(scoring.slices), TEXT_LENGTH]
        )
        self.positions = 0  # A checksum of the rows' positions in their files.
        self.model, self.names = model, model.labels.names
        self._options: dict[str, Any] = scoring.arguments | {
            "beta": scoring.beta,
            "positive": model.positive,
            "min_confidence": model.decision.min_confidence,
            "out_of_scope": model.settings.get("out_of_scope"),
        }
        self._accumulator = Accumulator(self.names, **self._options) if streaming else None
        self._batches: list[tuple[Any, Any, np.ndarray]] = []
        self.worst = WorstMistakes(model, scoring.mistakes)

    def run(self, batches: Iterable[tuple[Corpus, Inputs]], predictions: Path) -> Evaluation:
        if self._group:
            batches = list(batches)
            self._groups = [one for part, _ in batches for one in part.columns.get(self._group, ())]
        with SpooledTemporaryFile(_SLICE_BYTES, "w+", dir=str(predictions.parent)) as file:
            sliced = SliceRows(file)
            rows = self._predict(batches, sliced)
            write_predictions(predictions, rows, bool(self._groups), self._slices)
            evaluation = self._accumulator.result() if self._accumulator else self.evaluation()
            if self._slices:
                evaluation = sliced.score(evaluation, self._groups, self.model.target_metric)
        if unseen := evaluation.per_class[len(self.names) :]:
            warn(unseen_note([one.name for one in unseen]))
        return evaluation

    def evaluation(self, rows: np.ndarray | slice = slice(None)) -> Evaluation:
        """Return the scores of the selected test rows. This needs `run` without `streaming`."""
        gold, predicted = ([row for part in self._batches for row in part[i]] for i in (0, 1))
        probabilities = np.concatenate([part[2] for part in self._batches])
        encoded, groups = encode(gold, predicted, self.names), np.array(self._groups, object)
        return evaluate(
            encoded.gold[rows],
            encoded.predicted[rows],
            encoded.names,
            probabilities[rows],
            groups=groups[rows] if len(groups) else None,
            **self._options,
        )

    def _predict(
        self, batches: Iterable[tuple[Corpus, Inputs]], sliced: SliceRows
    ) -> Iterator[tuple[Any, ...]]:
        size = self.model.batch_rows
        for corpus, all_inputs in batches:
            self.positions = zlib.crc32(np.array(corpus.positions, "<i8").tobytes(), self.positions)
            if corpus:
                require_task(corpus, self.model.labels.multilabel, "The test set")
            for start in range(0, len(corpus), size):
                inputs = all_inputs.take(np.arange(start, min(start + size, len(corpus))))
                labels, answers = corpus.labels[start : start + size], self.model.predict(inputs)
                if self._accumulator is None:
                    self._batches.append((labels, answers.names, answers.probabilities))
                else:
                    self._accumulator.update_labels(labels, answers.names, answers.probabilities)
                self.worst.update(corpus, start, inputs, answers)
                confidence = answers.confidence.round(6).tolist()
                part = slice(start, start + size)
                columns = [corpus.columns[str(self._group)][part]] if self._groups else []
                if self._slices:
                    cells = {name: corpus.columns[name][part] for name in self._slices[:-1]}
                    cells[TEXT_LENGTH] = text_lengths(corpus.texts[part])
                    sliced.add(labels, answers.served, cells)
                    columns += cells.values()
                row = inputs.texts, labels, answers.served, confidence, *columns
                yield from zip(*row, strict=True)
