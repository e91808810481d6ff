"""Keep the n-gram weights that move the training rows' scores most, rounded to int8.

Dropping the weight w of a term with values x changes the rows' scores by w^2 * sum(x^2), summed
in squares. That is the weight's importance. A column's category is kept or dropped with all its
weights, and is ranked among the n-grams' weights by its importance for the bytes that it takes. An
encoder's weights and those of numbers stay whole.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_matrix

from textclf_torch.features.base import Inputs
from textclf_torch.features.ngrams.featurizer import NgramFeaturizer
from textclf_torch.model.model import Model
from textclf_torch.model.packing import LEVELS

# A term's name and IDF take about as many bytes as this many weights.
_TERM_COST = 4
# A category takes about as many bytes as this many weights for each output, and for its name.
_CATEGORY_COST, _NAME_COST = 2, 8
_PIECE = 1 << 22


class Pruner:
    """Ranks a model's `most` most important weights, by the rows of `inputs` and their weights.

    A stream's rows are gone. Its document `frequencies` then rank, and `inputs` are a sample.
    """

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        most: int,
        frequencies: np.ndarray | None = None,
        row_weights: np.ndarray | None = None,
    ) -> None:
        self.row_weights = row_weights if row_weights is not None and np.ptp(row_weights) else None
        ngrams, (weights, *self.whole) = model.featurizer("ngrams"), model.weights_by_block()
        # LSA and PCA are linear, so they fold into the terms' weights.
        self.bias = model.bias + (ngrams.reduction.offset @ weights if ngrams.reduction else 0)
        weights = ngrams.term_weights(weights)
        if model.decision.link == "softmax":
            # Only differences between labels count, so a term's usual weight may as well be zero.
            weights = weights - np.median(weights, axis=1, keepdims=True)
        settings = replace(ngrams.settings, reduce=None, n_components=None)
        self.model, self.ngrams = model, NgramFeaturizer(settings, ngrams.terms, ngrams.idf)
        matrix = self.ngrams.term_matrix(inputs)
        self.inputs, self.mean_scores = inputs, self._column_means(matrix) @ weights
        matrix.data **= 2
        energy = self._column_means(matrix) if frequencies is None else frequencies * ngrams.idf**2
        cells, importance = _most_important(weights, energy.astype(np.float32), most)
        self.terms, self.outputs = np.divmod(cells, weights.shape[1])
        self.values, self.importance = weights[self.terms, self.outputs], importance
        # The categories, the most important first, and their places in the one ranking.
        self.categories = self.category_places = np.zeros(0, np.int64)
        if columns := model.featurizer("columns"):
            block, first = columns.transform(inputs), 2 * len(columns.numeric)
            self.column_means, cost = (
                self._column_means(block),
                _CATEGORY_COST * len(self.bias) + _NAME_COST,
            )
            worth = (np.square(self.whole[-1]).sum(1) * self._column_means(block.power(2)))[
                first:
            ] / cost
            order = np.argsort(-worth, kind="stable")
            before = np.searchsorted(-importance, -worth[order]).clip(1)
            self.categories, self.category_places = first + order, before + np.arange(len(order))

    def __len__(self) -> int:
        return len(self.values) + len(self.categories)

    def keeping(self, n: int) -> Model:
        """Return the model with the first n of the ranking, less terms that do not earn a place."""
        n_categories = int(np.searchsorted(self.category_places, n))
        n = min(n - n_categories, len(self.values))
        terms, cutoff = self.terms[:n], self.importance[n] if n < len(self.values) else 0.0
        gains = np.bincount(terms, self.importance[:n] - cutoff, self.ngrams.n_features)
        keep = gains > _TERM_COST * cutoff
        keep[terms[0]] = True
        own = np.flatnonzero(keep[terms])
        terms, outputs = terms[own], self.outputs[own]
        step = np.float32(np.abs(self.values[own]).max() / LEVELS) or np.float32(1)
        values = np.rint(self.values[own] / step).astype(np.int8) * step
        weights = np.zeros((np.count_nonzero(keep), len(self.bias)), np.float32)
        weights[keep.cumsum()[terms] - 1, outputs] = values
        ngrams = replace(
            self.ngrams, terms=self.ngrams.terms.subset(keep), idf=self.ngrams.idf[keep]
        )
        # The bias makes up for the change in the average row's scores.
        lost = self.mean_scores - self._column_means(ngrams.term_matrix(self.inputs)) @ weights
        others, whole = self.model.featurizers[1:], list(self.whole)
        if len(dropped := self.categories[n_categories:]):
            lost = lost + self.column_means[dropped] @ whole[-1][dropped]
            others[-1] = self.model.featurizer("columns").without(dropped)
            whole[-1] = np.delete(whole[-1], dropped, 0)
        nonzero = sum(int(np.count_nonzero(part)) for part in (values, *whole))
        return replace(
            self.model,
            featurizers=[ngrams, *others],
            weights=np.vstack([weights, *whole]) if whole else weights,
            bias=(self.bias + lost).astype(np.float32),
            result=replace(self.model.result, nonzero_weights=nonzero),
            details=replace(self.model.details),
            layer=None,
            weight_step=float(step),
        )

    def _column_means(self, matrix: csr_matrix) -> np.ndarray:
        if self.row_weights is not None:
            return (self.row_weights @ matrix / self.row_weights.sum()).astype(np.float32)
        sums = np.bincount(matrix.indices, matrix.data, matrix.shape[1])
        return (sums / matrix.shape[0]).astype(np.float32)


def _most_important(
    weights: np.ndarray, energy: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `most` positions in weights.ravel(), best first, and their importance."""
    cells, importance, floor = np.zeros(0, np.int64), np.zeros(0, np.float32), 0.0
    width = weights.shape[1]
    rows = max(1, _PIECE // width)
    # In pieces, so that there is never a second array as large as the weights.
    for start in range(0, len(weights), rows):
        piece = (weights[start : start + rows] ** 2 * energy[start : start + rows, None]).ravel()
        found = np.flatnonzero(piece > floor)
        cells = np.concatenate([cells, found + start * width])
        importance = np.concatenate([importance, piece[found]])
        if len(cells) > most:
            best = np.argpartition(importance, -most)[-most:]
            cells, importance = cells[best], importance[best]
            floor = importance.min()
    if not len(cells):
        return np.zeros(1, np.int64), np.zeros(1, np.float32)
    order = np.argsort(-importance)
    return cells[order], importance[order]
