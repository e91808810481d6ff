"""Find the most confident mistakes among the test rows, and what decided each."""

import heapq
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.evaluation import encode
from textclf_torch.explanations.terms import explain
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model
from textclf_torch.model.predictions import Predictions
from textclf_torch.report.records import Mistake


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


class WorstMistakes:
    """Keeps the `n_mistakes` most confident mistakes of the batches that it is shown."""

    def __init__(self, model: Model, n_mistakes: int) -> None:
        self.model, self.names, self._n_mistakes = model, model.labels.names, n_mistakes
        self._worst: list[_WrongRow] = []

    def update(self, corpus: Corpus, start: int, inputs: Inputs, answers: Predictions) -> None:
        """Look at the answers to `inputs`, which are the rows of `corpus` from `start` on."""
        labels = corpus.labels[start : start + len(inputs)]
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

    def explained(self) -> list[Mistake]:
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
