"""Explain a linear model exactly: a score is the bias plus one contribution for each term.

A term is a named feature, such as a word, a phrase or a column's value. Its contribution is its
feature value times its weight.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from textclf_torch._core.formatting import ResultTable
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model


@dataclass(frozen=True)
class Explanation(ResultTable):
    """Why one row gets its score for `label`: `score` is `bias` plus the terms' contributions.

    `terms` are (term, contribution) pairs, with the largest absolute contribution first. `spans`
    locate the terms in the text, as (start, end, contribution) with offsets in characters. A term
    that occurs several times has its contribution divided among its spans.
    """

    label: str
    score: float
    bias: float
    terms: list[tuple[str, float]]
    spans: list[tuple[int, int, float]]

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def records(self) -> list[dict[str, Any]]:
        return [{"term": term, "contribution": share} for term, share in self.terms]

    def _footnotes(self) -> list[str]:
        return [f"With a bias of {self.bias:+.4f}, the score of {self.label} is {self.score:+.4f}."]


class TopTerms(ResultTable, dict[str, list[tuple[str, float]]]):
    """A dictionary from each label to the (term, weight) pairs that most favour that label."""

    def to_dict(self) -> dict[str, dict[str, float]]:
        return {label: dict(terms) for label, terms in self.items()}

    def records(self) -> list[dict[str, Any]]:
        return [
            {"label": label, "term": term, "weight": weight}
            for label, terms in self.items()
            for term, weight in terms
        ]


@dataclass(frozen=True)
class ExplainedPrediction(ResultTable):
    """One row's predicted label or labels, with an `Explanation` for each label explained.

    `probabilities` and `thresholds` are keyed by label. `has_known_feature` is false if the row has
    none of the model's features, as when all its words are outside the vocabulary.
    """

    predicted: str | list[str]
    explanations: list[Explanation]
    probabilities: dict[str, float]
    thresholds: dict[str, float]
    has_known_feature: bool

    def to_dict(self) -> dict[str, Any]:
        explanations = [
            vars(explanation) | {"probability": self.probabilities[explanation.label]}
            for explanation in self.explanations
        ]
        return {"predicted": self.predicted, "explanations": explanations}

    def records(self) -> list[dict[str, Any]]:
        return [
            {"label": explanation.label, **row}
            for explanation in self.explanations
            for row in explanation.records()
        ]


def explain_prediction(
    model: Model, row: Inputs, label: Any = None, against: Any = None
) -> ExplainedPrediction:
    """Predict for one row, and explain its score for `label`, as `explain` does.

    By default every predicted label is explained. If a multilabel model predicts no label, the
    likeliest label is explained.
    """
    prediction = model.predict(row)
    probabilities = dict(zip(model.labels.names, prediction.probabilities[0].tolist(), strict=True))
    predicted = prediction.names[0]
    if label is not None:
        labels = [label]
    elif not model.labels.multilabel:
        labels = [predicted]
    else:
        labels = predicted or [max(probabilities, key=probabilities.__getitem__)]
    return ExplainedPrediction(
        predicted,
        explanations=[explain(model, row, name, against) for name in labels],
        probabilities=probabilities,
        thresholds=model.thresholds,
        has_known_feature=bool(prediction.has_known_feature[0]),
    )


def top_terms(model: Model, n_terms: int) -> TopTerms:
    """Return, for each label, the `n_terms` terms with the largest positive weights.

    Under a softmax only the differences between labels matter, so each term's mean weight over the
    labels is subtracted first.
    """
    top = TopTerms({name: [] for name in model.labels.names})
    for featurizer, block in zip(model.featurizers, model.weights_by_block(), strict=True):
        table = featurizer.term_weights(block)
        size = min(n_terms, len(table))
        if size <= 0:
            continue
        mean = table.mean(1) if model.decision.link == "softmax" else 0
        for position, label in enumerate(model.labels.names):
            weights = _label_column(model, table, position) - mean
            best = np.argpartition(-weights, size - 1)[:size]
            best = best[weights[best] > 0]
            terms = zip(featurizer.term_names(best), weights[best].tolist(), strict=True)
            top[label] = sorted([*top[label], *terms], key=lambda term: -term[1])[:n_terms]
    return top


def explain(model: Model, row: Inputs, label: Any, against: Any = None) -> Explanation:
    """Split one row's score for `label` into the bias and each term's contribution.

    With `against`, the score that is explained is that of `label` minus that of `against`.
    """
    position = model.labels.index(label, "`label`")
    row = model.with_gate(row)
    parts = [
        featurizer.explain(row, label_weights(model, weights, label, against))
        for featurizer, weights in zip(model.featurizers, model.weights_by_block(), strict=True)
    ]
    # The n-grams and an encoder may both contribute to the same word.
    shares: dict[str, float] = {}
    for part in parts:
        for term, share in part.terms:
            shares[term] = shares.get(term, 0.0) + share
    terms = sorted(shares.items(), key=lambda term: -abs(term[1]))
    model_bias = label_weights(model, model.bias[None], label, against)[0]
    bias = float(model_bias + sum(part.bias for part in parts))
    spans = [span for part in parts for span in part.spans]
    score = bias + sum(share for _, share in terms)
    return Explanation(model.labels.names[position], score, bias, terms, spans)


def label_weights(model: Model, table: np.ndarray, label: Any, against: Any) -> np.ndarray:
    """Take one label's weights from a (features, outputs) table, as a float64 vector.

    If `against` names another label, that label's weights are subtracted.
    """
    weights = _label_column(model, table, model.labels.index(label, "`label`")).astype(np.float64)
    if against is None:
        return weights
    return weights - _label_column(model, table, model.labels.index(against, "`against`"))


def _label_column(model: Model, table: np.ndarray, position: int) -> np.ndarray:
    """Return the column of a (features, outputs) table for the label at index `position`.

    A binary model has one column, for its second class. The first class gets that column negated.
    """
    if model.decision.link == "binary":
        return table[:, 0] if position else -table[:, 0]
    return table[:, position]
