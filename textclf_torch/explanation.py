"""Why a model says what it says. Every score is exactly a bias plus its terms' contributions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.utils.validation import check_is_fitted

from textclf_torch.errors import InputError
from textclf_torch.estimator import TextClassifier


@dataclass(frozen=True)
class Explanation:
    """`score` = `bias` + the sum of `terms`, which come largest first by absolute size.

    `spans` are (start, end, contribution) in the text; a term's share is split between its places.
    """

    label: str
    score: float
    bias: float
    terms: list[tuple[str, float]]
    spans: list[tuple[int, int, float]]


class Explainer:
    """Weights by term, through any selection and reduction, for each of a model's labels."""

    def __init__(self, model: TextClassifier) -> None:
        if not isinstance(model, TextClassifier):
            raise InputError("Only a TextClassifier has terms to explain by. Read coef_ instead.")
        check_is_fitted(model)
        self.vectorizer, self.labels = model.vectorizer_, model.labels_
        weight, bias = self.vectorizer.term_weights(model.coef_, model.intercept_)
        if model.decision_.link == "binary":
            weight, bias = np.concatenate([-weight, weight]), np.concatenate([-bias, bias])
        self.weight, self.bias = weight, bias
        self.relative = model.decision_.link == "softmax"

    def top_terms(self, n_terms: int = 10) -> dict[str, list[tuple[str, float]]]:
        """Return the terms that speak most for each label.

        Under a softmax only differences count, so a weight is then given less its term's mean.
        """
        mean = self.weight.mean(0) if self.relative else 0
        top = {}
        for name, row in zip(self.labels.names, self.weight, strict=True):
            weights = row - mean
            size = min(n_terms, len(weights))
            best = np.argpartition(-weights, size - 1)[:size]
            best = best[np.argsort(-weights[best], kind="stable")]
            best = best[weights[best] > 0]
            top[name] = _named(self.vectorizer.term_names(best), weights[best])
        return top

    def explain(self, text: str, label: str, against: str | None = None) -> Explanation:
        """Explain a label's score or, with `against`, how far it lies above that label's."""
        row = self.vectorizer.term_matrix([text])
        index = self.labels.index(label, "label")
        weights, bias = self.weight[index, row.indices].astype(np.float64), float(self.bias[index])
        if against is not None:
            other = self.labels.index(against, "against")
            weights, bias = weights - self.weight[other, row.indices], bias - self.bias[other]
        contributions = weights * row.data
        order = np.argsort(-np.abs(contributions), kind="stable")
        terms = _named(self.vectorizer.term_names(row.indices[order]), contributions[order])

        places = self.vectorizer.term_spans(text)
        columns, repeats = np.unique([column for column, _, _ in places], return_counts=True)
        times = dict(zip(columns.tolist(), repeats.tolist(), strict=True))
        whole = dict(zip(row.indices.tolist(), contributions.tolist(), strict=True))
        spans = [(start, end, whole.get(c, 0.0) / times[c]) for c, start, end in places]
        return Explanation(str(label), float(bias + contributions.sum()), float(bias), terms, spans)


def _named(names: Sequence[str] | np.ndarray, values: np.ndarray) -> list[tuple[str, float]]:
    return list(zip(map(str, names), values.tolist(), strict=True))
