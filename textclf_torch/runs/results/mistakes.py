"""Find the most confident mistakes among the test rows, and what decided each."""

import heapq
from typing import Any, NamedTuple

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.evaluation import encode
from textclf_torch.explanations.terms import Explanation, explain
from textclf_torch.features.base import Inputs
from textclf_torch.model.card_sections import file_name
from textclf_torch.model.model import Model
from textclf_torch.model.predictions import Predictions
from textclf_torch.report.records import WORDS, Mistake
from textclf_torch.runs.results.thresholds import ThresholdCounts

# The end of the name of the file that stands for a table in memory.
IN_MEMORY = " table.arrow"
_CAUSES, _NEGLIGIBLE = 5, 0.05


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
    place: str


class WorstMistakes:
    """Keeps the `n_mistakes` most confident mistakes of the batches that it is shown.

    `thresholds` counts the mistakes that other thresholds would have made on the same batches.
    """

    def __init__(self, model: Model, n_mistakes: int) -> None:
        self.model, self.names, self._n_mistakes = model, model.labels.names, n_mistakes
        self._worst: list[_WrongRow] = []
        self._n_rows = 0
        self.thresholds = ThresholdCounts(model)

    def update(self, corpus: Corpus, start: int, inputs: Inputs, answers: Predictions) -> None:
        """Look at the answers to `inputs`, which are the rows of `corpus` from `start` on."""
        labels = corpus.labels[start : start + len(inputs)]
        gold = encode(labels, answers.names, self.names).gold
        self.thresholds.update(gold, answers)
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
                _place(corpus, start + row, self._n_rows + row),
            )
            for row in np.lexsort((-confidence, ~false_positive))[: self._n_mistakes]
            if confidence[row] >= 0
        ]
        self._n_rows += len(inputs)
        self._worst = heapq.nlargest(self._n_mistakes, self._worst + candidates, lambda w: w[:2])

    def explained(self) -> list[Mistake]:
        """Return the most confident mistakes, with what decided them."""
        mistakes = []
        for false_positive, confidence, label, predicted, wrong_label, row, place in self._worst:
            # A binary model's one score is already the lead of one class over the other.
            against = label if label in self.names and not self.model.labels.binary else None
            found = explain(self.model, row, wrong_label, against)
            # If the label was missed, whatever favours it counts against the mistake.
            sign = 1 if false_positive else -1
            spans = [(start, end, sign * share) for start, end, share in found.spans]
            causes = _causes(self.model, row, found, sign)
            about = wrong_label if isinstance(label, list) else None
            mistakes.append(
                Mistake(row.texts[0], label, predicted, confidence, spans, about, causes, place)
            )
        return mistakes


def _place(corpus: Corpus, row: int, index: int) -> str:
    """Say where the user finds a row of `corpus`. `index` counts from the first test row."""
    if not corpus.lines:
        return f"test row {index + 1}"
    name, line = file_name(corpus.files[row]), corpus.lines[row]
    return f"row {line}" if name.endswith(IN_MEMORY) else f"{name}, line {line}"


def _causes(model: Model, row: Inputs, found: Explanation, sign: int) -> list[tuple[str, float]]:
    """Split a score by its source. The part that did most for the mistake comes first.

    If the score itself is against the mistake, a threshold made up the difference.
    """
    parts = {WORDS: sum(share for _, _, share in found.spans), "the bias": found.bias}
    if block := model.column_block:
        terms = dict(found.terms)
        cells = block.explain(row, np.zeros(block.n_features)).terms
        parts |= {f"the column {name}": terms.get(name, 0.0) for name, _ in cells}
    if model.encoder_block:
        parts["the encoder"] = found.score - sum(parts.values())
    if model.thresholds and sign * found.score < 0:
        parts["the threshold"] = -found.score
    first, *rest = sorted(((k, sign * share) for k, share in parts.items()), key=lambda p: -p[1])
    rest = [part for part in rest if part[0] == WORDS or abs(part[1]) > _NEGLIGIBLE * first[1]]
    return [first, *sorted(rest, key=lambda part: -abs(part[1]))[: _CAUSES - 1]]
