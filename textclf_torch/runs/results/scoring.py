"""Score a model on batches of test rows: predictions.csv, the scores and the worst mistakes."""

import heapq
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch._core.formatting import warn
from textclf_torch.data import Corpus
from textclf_torch.data.predictions import write_predictions
from textclf_torch.evaluation import Accumulator, Evaluation, encode, evaluate
from textclf_torch.evaluation.formatting import unseen_note
from textclf_torch.explanations.terms import explain
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.model.predictions import Predictions
from textclf_torch.report.records import Mistake
from textclf_torch.runs.rows.dataset import require_task
from textclf_torch.settings.jobs import ScoringSettings


class _Error(NamedTuple):
    """`culprit` is the label that the model was most wrong about, with `confidence`.

    It is one that was wrongly `given`, if there is any: among many labels, a model is near
    certain of every rare one that it misses.
    """

    given: bool
    confidence: float
    label: Any
    predicted: Any
    culprit: str
    row: Inputs


class Scorer:
    """With `streaming`, memory does not grow with the rows, and curves come from fine bins."""

    def __init__(
        self, model: Model, scoring: ScoringSettings, *, streaming: bool, group: str | None = None
    ) -> None:
        self._group = group
        self._groups: list[str] = []
        # A checksum of the rows' places in their files.
        self.positions = 0
        self.model, self.names = model, model.labels.names
        self._options: dict[str, Any] = scoring.arguments | {
            "beta": scoring.beta,
            "positive": model.positive,
            "min_confidence": model.decision.min_confidence,
        }
        self._accumulator = Accumulator(self.names, **self._options) if streaming else None
        self._kept: list[tuple[Any, Any, np.ndarray]] = []
        self._n_mistakes = scoring.mistakes
        self._worst: list[_Error] = []

    def run(self, batches: Iterable[tuple[Corpus, Inputs]], predictions: Path) -> Evaluation:
        if self._group:
            batches = list(batches)
            self._groups = [one for part, _ in batches for one in part.columns.get(self._group, ())]
        write_predictions(predictions, self._rows(batches), self._groups)
        evaluation = self._accumulator.result() if self._accumulator else self._evaluation()
        if unseen := evaluation.per_class[len(self.names) :]:
            warn(unseen_note([one.name for one in unseen]))
        return evaluation

    def without(self, copied: np.ndarray) -> Evaluation | None:
        """Return the scores of the rows that `run` scored, less those that are `copied`, if any."""
        return None if copied.all() else self._evaluation(np.flatnonzero(~copied))

    def _evaluation(self, rows: np.ndarray | None = None) -> Evaluation:
        gold, predicted = ([row for part in self._kept for row in part[i]] for i in (0, 1))
        probabilities = np.concatenate([part[2] for part in self._kept])
        encoded, groups = encode(gold, predicted, self.names), np.array(self._groups, object)
        own = slice(None) if rows is None else rows
        return evaluate(
            encoded.gold[own],
            encoded.predicted[own],
            encoded.names,
            probabilities[own],
            groups=groups[own] if len(groups) else None,
            **self._options,
        )

    def mistakes(self) -> list[Mistake]:
        """Return the most confident mistakes, with the words that decided them."""
        found = []
        for given, confidence, label, predicted, culprit, row in self._worst:
            against = label if label in self.names else None
            spans = explain(self.model, row, culprit, against).spans
            if not given:
                # The label was missed, so the words that spoke for it spoke against the mistake.
                spans = [(start, end, -share) for start, end, share in spans]
            about = culprit if isinstance(label, list) else None
            found.append(Mistake(row.texts[0], label, predicted, confidence, spans, about))
        return found

    def _rows(
        self, batches: Iterable[tuple[Corpus, Inputs]]
    ) -> Iterator[tuple[str, Any, Any, float]]:
        size = self.model.batch_rows
        for corpus, whole in batches:
            self.positions = zlib.crc32(np.array(corpus.positions, "<i8").tobytes(), self.positions)
            if corpus:
                require_task(corpus, self.model.labels.multilabel, "The test set")
            for start in range(0, len(corpus), size):
                inputs = whole.take(np.arange(start, min(start + size, len(corpus))))
                labels, answers = corpus.labels[start : start + size], self.model.predict(inputs)
                if self._accumulator is None:
                    self._kept.append((labels, answers.names, answers.probabilities))
                else:
                    self._accumulator.update_labels(labels, answers.names, answers.probabilities)
                self._note_mistakes(labels, inputs, answers)
                confidence = answers.confidence.round(6).tolist()
                yield from zip(inputs.texts, labels, answers.served, confidence, strict=True)

    def _note_mistakes(self, labels: list[Any], inputs: Inputs, answers: Predictions) -> None:
        gold = encode(labels, answers.names, self.names).gold
        decided, probabilities = answers.decided, answers.probabilities
        if decided.ndim == 1:
            culprits, given = decided, gold != decided
            sureness = np.where(given, answers.confidence, -1)
        else:
            wrong = gold[:, : len(self.names)] != decided
            given = (wrong & decided).any(1)
            wrong &= decided | ~given[:, None]
            by_label = np.where(wrong, np.where(decided, probabilities, 1 - probabilities), -1)
            culprits, sureness = by_label.argmax(1), by_label.max(1)
        sureness = np.where(answers.answered, sureness, -1)
        given = given & answers.answered
        candidates = [
            _Error(
                bool(given[row]),
                float(sureness[row]),
                labels[row],
                answers.names[row],
                self.names[culprits[row]],
                inputs.take(np.array([row])),
            )
            for row in np.lexsort((-sureness, ~given))[: self._n_mistakes]
            if sureness[row] >= 0
        ]
        self._worst = heapq.nlargest(self._n_mistakes, self._worst + candidates, lambda w: w[:2])
