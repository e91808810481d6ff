"""Collect wrong test rows for the report: the most confident ones, and those of each confusion."""

import heapq
from typing import NamedTuple

import numpy as np

from textclf_torch.data import Corpus
from textclf_torch.explanations.terms import Explanation, explain
from textclf_torch.features.base import Inputs
from textclf_torch.model.decision import Predictions
from textclf_torch.model.model import Model
from textclf_torch.model.run_result import WORDS, Example, Mistake
from textclf_torch.runs.results.source_names import row_place

_MAX_CAUSES = 5
# A cause is not listed if it contributed less than this share of what the main cause did.
_NEGLIGIBLE = 0.05
_EXAMPLES_PER_PAIR = 2
_EXAMPLE_CHARACTERS = 300
# This bounds the memory of a stream. Frequent confusions are nearly always among the first seen.
_MAX_PAIRS = 5000


class ConfusedRows:
    """Keeps the first few test rows of each pair of a true label and a wrong prediction."""

    def __init__(self, model: Model) -> None:
        self._names = model.labels.names
        self._n_rows = 0
        self.by_pair: dict[tuple[str, str], list[Example]] = {}

    def update(self, corpus: Corpus, start: int, gold: np.ndarray, answers: Predictions) -> None:
        """Add a batch, as in `WorstMistakes.update`."""
        n_labels, given = len(self._names), answers.decided
        if given.ndim == 1:
            wrong = (gold != given) & (gold < n_labels)
        else:
            # A multilabel row is filed under its first missed label and its first wrong one.
            true = gold[:, :n_labels].astype(bool)
            missed, extra = true & ~given.astype(bool), given.astype(bool) & ~true
            wrong, gold, given = missed.any(1) & extra.any(1), missed.argmax(1), extra.argmax(1)
        rows = np.flatnonzero(wrong & answers.answered)
        pairs = zip(rows.tolist(), gold[rows].tolist(), given[rows].tolist(), strict=True)
        for row, label, predicted in pairs:
            pair = self._names[label], self._names[predicted]
            examples = self.by_pair.get(pair, [])
            if len(examples) < _EXAMPLES_PER_PAIR and (examples or len(self.by_pair) < _MAX_PAIRS):
                text = corpus.texts[start + row]
                if len(text) > _EXAMPLE_CHARACTERS:
                    text = f"{text[:_EXAMPLE_CHARACTERS]}…"
                place = row_place(corpus, start + row, self._n_rows + row)
                self.by_pair[pair] = [*examples, Example(text, place)]
        self._n_rows += len(given)


class _WrongRow(NamedTuple):
    """A wrong prediction that has not been explained yet.

    `wrong_label` is the label that the model was most confidently wrong about. `false_positive`
    says that the model gave this label, and is false if a multilabel model missed the label.
    """

    false_positive: bool
    confidence: float
    label: str | list[str]
    predicted: str | list[str]
    wrong_label: str
    inputs: Inputs
    place: str

    def severity(self) -> tuple[bool, float]:
        # False positives rank first, because a model with many labels is almost certain about
        # every rare label that it misses.
        return self.false_positive, self.confidence


class WorstMistakes:
    """Keeps the `n_mistakes` most confident wrong predictions, over all batches of test rows."""

    def __init__(self, model: Model, n_mistakes: int) -> None:
        self._model, self._n_mistakes = model, n_mistakes
        self._names = model.labels.names
        self._worst: list[_WrongRow] = []
        self._n_rows = 0

    def update(
        self, corpus: Corpus, start: int, inputs: Inputs, gold: np.ndarray, answers: Predictions
    ) -> None:
        """Look for mistakes in a batch, whose rows are those of `corpus` from `start` on.

        `gold` has the true labels as class indices or, if multilabel, as an indicator matrix.
        """
        decided, probabilities = answers.decided, answers.probabilities
        # A confidence of -1 marks a row that is right, or on which the model abstained.
        if decided.ndim == 1:
            wrong_labels, false_positive = decided, gold != decided
            confidence = np.where(false_positive, answers.confidence, -1)
        else:
            wrong = gold[:, : len(self._names)] != decided
            false_positive = (wrong & decided).any(1)
            wrong &= decided | ~false_positive[:, None]
            by_label = np.where(wrong, np.where(decided, probabilities, 1 - probabilities), -1)
            wrong_labels, confidence = by_label.argmax(1), by_label.max(1)
        confidence = np.where(answers.answered, confidence, -1)
        false_positive = false_positive & answers.answered
        candidates = [
            _WrongRow(
                false_positive=bool(false_positive[row]),
                confidence=float(confidence[row]),
                label=corpus.labels[start + row],
                predicted=answers.names[row],
                wrong_label=self._names[wrong_labels[row]],
                inputs=inputs.take(np.array([row])),
                place=row_place(corpus, start + row, self._n_rows + row),
            )
            for row in np.lexsort((-confidence, ~false_positive))[: self._n_mistakes]
            if confidence[row] >= 0
        ]
        self._n_rows += len(inputs)
        self._worst = heapq.nlargest(self._n_mistakes, self._worst + candidates, _WrongRow.severity)

    def explained(self) -> list[Mistake]:
        """Return the most confident mistakes, each with the words or other causes behind it."""
        return [self._explain(row) for row in self._worst]

    def _explain(self, row: _WrongRow) -> Mistake:
        # The explanation is of the wrong label's lead over the true label. A binary model's one
        # score is that lead already.
        rival = None
        if isinstance(row.label, str) and row.label in self._names:
            rival = None if self._model.labels.binary else row.label
        explanation = explain(self._model, row.inputs, row.wrong_label, rival)
        # If the model missed the label, then evidence for the label counts against the mistake.
        sign = 1 if row.false_positive else -1
        return Mistake(
            text=row.inputs.texts[0],
            label=row.label,
            predicted=row.predicted,
            confidence=row.confidence,
            spans=[(start, end, sign * weight) for start, end, weight in explanation.spans],
            about=row.wrong_label if isinstance(row.label, list) else None,
            causes=_causes(self._model, row.inputs, explanation, sign),
            place=row.place,
        )


def _causes(
    model: Model, row: Inputs, explanation: Explanation, sign: int
) -> list[tuple[str, float]]:
    """Split the score behind a mistake into contributions: words, bias, each column and so on.

    A positive contribution favours the mistake, and the largest comes first. If the total score
    favoured the right answer, the model's threshold caused the mistake and is listed as a cause.
    `sign` is 1 if the model gave a wrong label, and -1 if it missed a true one.
    """
    parts = {WORDS: sum(weight for _, _, weight in explanation.spans), "the bias": explanation.bias}
    if block := model.column_block:
        terms = dict(explanation.terms)
        cells = block.explain(row, np.zeros(block.n_features)).terms
        parts |= {f"the column {name}": terms.get(name, 0.0) for name, _ in cells}
    if model.pair_block:
        parts["the comparison of the two texts"] = explanation.score - sum(parts.values())
    elif model.encoder_block:
        parts["the encoder"] = explanation.score - sum(parts.values())
    if model.thresholds and sign * explanation.score < 0:
        parts["the threshold"] = -explanation.score

    causes = {name: sign * contribution for name, contribution in parts.items()}
    main, *others = sorted(causes, key=lambda name: -causes[name])
    others = [
        name for name in others if name == WORDS or abs(causes[name]) > _NEGLIGIBLE * causes[main]
    ]
    others.sort(key=lambda name: -abs(causes[name]))
    return [(name, causes[name]) for name in [main, *others][:_MAX_CAUSES]]
