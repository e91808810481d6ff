"""Score a model on batches of test rows, write predictions.csv and find the worst mistakes."""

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
from textclf_torch.settings.command_settings import ScoringSettings


class _WrongRow(NamedTuple):
    """`wrong_label` is the label that the model was most confidently wrong about.

    A false positive is preferred to a missed label, because a model with many labels is almost
    certain about every rare label that it misses.
    """

    false_positive: bool
    confidence: float
    label: Any
    predicted: Any
    wrong_label: str
    row: Inputs


class Scorer:
    """With `streaming`, memory does not grow with the rows, and the curves are finely binned."""

    def __init__(
        self, model: Model, scoring: ScoringSettings, *, streaming: bool, group: str | None = None
    ) -> None:
        self._group = group
        self._groups: list[str] = []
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
        self._n_mistakes = scoring.mistakes
        self._worst: list[_WrongRow] = []

    def run(self, batches: Iterable[tuple[Corpus, Inputs]], predictions: Path) -> Evaluation:
        if self._group:
            batches = list(batches)
            self._groups = [one for part, _ in batches for one in part.columns.get(self._group, ())]
        write_predictions(predictions, self._predict(batches), self._groups)
        evaluation = self._accumulator.result() if self._accumulator else self.evaluation()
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

    def mistakes(self) -> list[Mistake]:
        """Return the most confident mistakes, with the words that decided them."""
        mistakes = []
        for false_positive, confidence, label, predicted, wrong_label, row in self._worst:
            against = label if label in self.names else None
            spans = explain(self.model, row, wrong_label, against).spans
            if not false_positive:
                # The label was missed, so words that favour it count against the mistake.
                spans = [(start, end, -share) for start, end, share in spans]
            about = wrong_label if isinstance(label, list) else None
            mistakes.append(Mistake(row.texts[0], label, predicted, confidence, spans, about))
        return mistakes

    def _predict(
        self, batches: Iterable[tuple[Corpus, Inputs]]
    ) -> Iterator[tuple[str, Any, Any, float]]:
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
                self._keep_worst(labels, inputs, answers)
                confidence = answers.confidence.round(6).tolist()
                yield from zip(inputs.texts, labels, answers.served, confidence, strict=True)

    def _keep_worst(self, labels: list[Any], inputs: Inputs, answers: Predictions) -> None:
        gold = encode(labels, answers.names, self.names).gold
        decided, probabilities = answers.decided, answers.probabilities
        if decided.ndim == 1:
            wrong_labels, false_positive = decided, gold != decided
            confidence = np.where(false_positive, answers.confidence, -1)
        else:
            wrong = gold[:, : len(self.names)] != decided
            false_positive = (wrong & decided).any(1)
            wrong &= decided | ~false_positive[:, None]
            by_label = np.where(wrong, np.where(decided, probabilities, 1 - probabilities), -1)
            wrong_labels, confidence = by_label.argmax(1), by_label.max(1)
        confidence = np.where(answers.answered, confidence, -1)
        false_positive = false_positive & answers.answered
        candidates = [
            _WrongRow(
                bool(false_positive[row]),
                float(confidence[row]),
                labels[row],
                answers.names[row],
                self.names[wrong_labels[row]],
                inputs.take(np.array([row])),
            )
            for row in np.lexsort((-confidence, ~false_positive))[: self._n_mistakes]
            if confidence[row] >= 0
        ]
        self._worst = heapq.nlargest(self._n_mistakes, self._worst + candidates, lambda w: w[:2])
