"""Testing a model: predictions.csv, the scores and the worst mistakes, a batch at a time."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.cli.answers import Answers, answer, batch_rows
from textclf_torch.cli.dataset import require_task
from textclf_torch.cli.sections import Scoring
from textclf_torch.data import Corpus, write_predictions
from textclf_torch.estimator import TextClassifier
from textclf_torch.evaluation import Accumulator, Evaluation, encode, evaluate
from textclf_torch.evaluation.formatting import unseen_note
from textclf_torch.explanation import Explainer
from textclf_torch.features import Counts
from textclf_torch.phrasing import warn
from textclf_torch.report import Mistake


class _Wrong(NamedTuple):
    """`culprit` is the label that the model was most wrong about, with `confidence`.

    It is one that was wrongly `given`, if there is any: among many labels, a model is near
    certain of every rare one that it misses.
    """

    given: bool
    confidence: float
    text: str
    label: Any
    predicted: Any
    culprit: str


class Tester:
    """With `streaming`, memory does not grow with the rows, and curves come from fine bins.

    `counts`, if given, are those of a test set that comes as one batch.
    """

    def __init__(
        self, model: TextClassifier, scoring: Scoring, counts: Counts | None, *, streaming: bool
    ) -> None:
        self.model, self.names = model, model.labels_.names
        self._counts = counts
        positive = model.decision_.positive if model.decision_.link == "binary" else None
        self._options: dict[str, Any] = scoring.options | {
            "positive": None if positive is None else self.names[positive]
        }
        self._accumulator = Accumulator(self.names, **self._options) if streaming else None
        self._kept: list[tuple[Any, Any, np.ndarray]] = []
        self._n_mistakes = scoring.report.mistakes
        self._worst: list[_Wrong] = []

    def run(self, batches: Iterable[Corpus], predictions: Path) -> Evaluation:
        write_predictions(predictions, self._rows(batches))
        if self._accumulator is not None:
            evaluation = self._accumulator.result()
        else:
            gold, predicted = ([row for part in self._kept for row in part[i]] for i in (0, 1))
            probabilities = np.concatenate([part[2] for part in self._kept])
            evaluation = evaluate(
                *encode(gold, predicted, self.names), probabilities, **self._options
            )
        if unseen := evaluation.per_class[len(self.names) :]:
            warn(unseen_note([one.name for one in unseen]))
        return evaluation

    def mistakes(self, explainer: Explainer) -> list[Mistake]:
        """Return the most confident mistakes, with the words that decided them."""
        found = []
        for given, confidence, text, label, predicted, culprit in self._worst:
            against = label if label in self.names else None
            spans = explainer.explain(text, culprit, against).spans
            if not given:
                # The label was missed, so the words that spoke for it spoke against the mistake.
                spans = [(start, end, -share) for start, end, share in spans]
            about = culprit if isinstance(label, list) else None
            found.append(Mistake(text, label, predicted, confidence, spans, about))
        return found

    def _rows(self, batches: Iterable[Corpus]) -> Iterator[tuple[str, Any, Any, float]]:
        size = batch_rows(self.model)
        for whole in filter(None, batches):
            require_task(whole, self.model.labels_.multilabel, "The test set")
            for start in range(0, len(whole), size):
                texts, labels = (
                    whole.texts[start : start + size],
                    whole.labels[start : start + size],
                )
                counts = self._counts and self._counts.take(slice(start, start + size))
                answers = answer(self.model, texts, counts)
                if self._accumulator is None:
                    self._kept.append((labels, answers.predicted, answers.probabilities))
                else:
                    self._accumulator.update_labels(
                        labels, answers.predicted, answers.probabilities
                    )
                self._note_mistakes(Corpus(texts, labels), answers)
                confidence = answers.confidence.round(6).tolist()
                yield from zip(texts, labels, answers.predicted, confidence, strict=True)

    def _note_mistakes(self, batch: Corpus, answers: Answers) -> None:
        gold = encode(batch.labels, answers.predicted, self.names).gold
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
        candidates = [
            _Wrong(
                bool(given[row]),
                float(sureness[row]),
                batch.texts[row],
                batch.labels[row],
                answers.predicted[row],
                self.names[culprits[row]],
            )
            for row in np.lexsort((-sureness, ~given))[: self._n_mistakes]
            if sureness[row] >= 0
        ]
        self._worst = heapq.nlargest(self._n_mistakes, self._worst + candidates, lambda w: w[:2])
