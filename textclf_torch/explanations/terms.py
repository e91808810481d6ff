"""Exact explanations: a score is a bias plus the contributions of a row's terms."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from textclf_torch._core.result_table import ResultTable
from textclf_torch.features.base import Inputs
from textclf_torch.model.model import Model


@dataclass(frozen=True)
class Explanation(ResultTable):
    """`score` = `bias` + the sum of `terms`, which come largest first by absolute size.

    `spans` are (start, end, contribution). A repeated term's contribution is split among its spans.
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
    """A dictionary from each label to its strongest (term, weight) pairs."""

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
    """A row's predicted labels and their explanations. The dictionaries are keyed by label."""

    predicted: str | list[str]
    explanations: list[Explanation]
    probabilities: dict[str, float]
    thresholds: dict[str, float]
    has_known_feature: bool

    def to_dict(self) -> dict[str, Any]:
        parts = [
            vars(one) | {"probability": self.probabilities[one.label]} for one in self.explanations
        ]
        return {"predicted": self.predicted, "explanations": parts}

    def records(self) -> list[dict[str, Any]]:
        return [{"label": one.label, **row} for one in self.explanations for row in one.records()]


def explain_prediction(
    model: Model, row: Inputs, label: Any = None, against: Any = None
) -> ExplainedPrediction:
    """Explain `label`. By default, explain the predicted labels, or the likeliest if none is."""
    prediction = model.predict(row)
    probabilities = dict(zip(model.labels.names, prediction.probabilities[0].tolist(), strict=True))
    predicted = prediction.names[0]
    labels = predicted if model.labels.multilabel else [predicted]
    labels = labels or [max(probabilities, key=probabilities.__getitem__)]
    parts = [explain(model, row, one, against) for one in (labels if label is None else [label])]
    known = bool(prediction.has_known_feature[0])
    return ExplainedPrediction(predicted, parts, probabilities, model.thresholds, known)


def top_terms(model: Model, n_terms: int) -> TopTerms:
    """Return the terms with the largest positive weights for each label.

    Under a softmax only differences count, so each term's mean weight is subtracted.
    """
    top = TopTerms({name: [] for name in model.labels.names})
    for featurizer, block in zip(model.featurizers, model.weights_by_block(), strict=True):
        table = featurizer.term_weights(block)
        mean = table.mean(1) if model.decision.link == "softmax" else 0
        size = min(n_terms, len(table))
        for position, terms in enumerate(top.values() if size > 0 else ()):
            weights = _label_column(model, table, position) - mean
            best = np.argpartition(-weights, size - 1)[:size]
            best = best[weights[best] > 0]
            terms += zip(featurizer.term_names(best), weights[best].tolist(), strict=True)
            terms[:] = sorted(terms, key=lambda term: -term[1])[:n_terms]
    return top


def explain(model: Model, row: Inputs, label: Any, against: Any = None) -> Explanation:
    """Explain one row's score for a label or, with `against`, its lead over that label's score."""
    position = model.labels.index(label, "`label`")
    difference = partial(label_weights, model, label=label, against=against)
    pairs = zip(model.featurizers, model.weights_by_block(), strict=True)
    parts = [featurizer.explain(row, difference(block)) for featurizer, block in pairs]
    # The n-grams and an encoder may both contribute to the same word.
    shares: dict[str, float] = {}
    for term, share in (term for part in parts for term in part.terms):
        shares[term] = shares.get(term, 0.0) + share
    terms = sorted(shares.items(), key=lambda term: -abs(term[1]))
    bias = float(difference(model.bias[None])[0] + sum(part.bias for part in parts))
    spans = [span for part in parts for span in part.spans]
    score = bias + sum(share for _, share in terms)
    return Explanation(model.labels.names[position], score, bias, terms, spans)


def label_weights(model: Model, table: np.ndarray, label: Any, against: Any) -> np.ndarray:
    """Return a label's column of a table of weights, minus that of `against` unless it is None."""
    weights = _label_column(model, table, model.labels.index(label, "`label`")).astype(np.float64)
    if against is None:
        return weights
    return weights - _label_column(model, table, model.labels.index(against, "`against`"))


def _label_column(model: Model, table: np.ndarray, position: int) -> np.ndarray:
    """Return one label's column. In a binary model, the first class has the negated column."""
    if model.decision.link == "binary":
        return table[:, 0] if position else -table[:, 0]
    return table[:, position]
